import pickle
import random
from dataclasses import dataclass

import numpy as np
from support.logs import make_job

from simulations.engine.pickling import ReplayedRandom, SwapPickler


@dataclass
class State:
    job: object
    disk: object
    settings: bytes
    counts: dict


def test_a_replayed_generator_draws_as_the_plain_one_however_often_it_is_pickled():
    ours, oracle, chance = ReplayedRandom("7 pump"), random.Random("7 pump"), random.Random(0)
    draws = (
        lambda x: x.uniform(0, 3),
        lambda x: x.randbytes(5),
        lambda x: x.randrange(1000),
        lambda x: x.getrandbits(0),
    )
    for _ in range(500):
        draw = chance.choice(draws)
        assert draw(ours) == draw(oracle)
        ours = pickle.loads(pickle.dumps(ours)) if chance.random() < 0.3 else ours
    assert len(pickle.dumps(ours)) < 100


def test_what_devices_share_is_left_out_of_each_pickle_and_earlier_ones_still_load():
    disk, job, settings = object(), make_job(), random.Random(0).randbytes(5000)
    pickler = SwapPickler(disk)
    packed = [pickler.pack(State(job, disk, settings, {"sent": at})) for at in range(4)]

    for at, state in enumerate(map(pickler.unpack, packed)):
        assert state == State(job, disk, settings, {"sent": at})
        assert state.job is job
    assert len(packed[0]) > 5000
    assert len(packed[-1]) < 60


def test_what_can_change_is_never_shared():
    pickler, counts, weights = SwapPickler(), {"sent": 1}, np.zeros(3, np.float32)
    packed = [pickler.pack((counts, weights)) for _ in range(4)]
    counts["sent"], weights[0] = 2, 5

    stored_counts, stored_weights = pickler.unpack(packed[-1])

    assert (stored_counts, stored_weights.tolist()) == ({"sent": 1}, [0, 0, 0])
