import msgspec
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from aggregator.jobs.history import History
from covey.codec import Codec, apply_steps, from_bytes
from covey.codec.kernels import Kernels
from covey.state.records import MemoryStore, Records

CODEC = Codec(200, kernels=(Kernels(0, 150, 5),))
SNAPSHOT = CODEC.lossless_bytes
FIRST = np.linspace(-1, 1, 200, dtype=np.float32)


def grow(history, head, sizes, seed=0):
    """A round for each step size; the ids of the weights, from `head` on."""
    random, heads = np.random.default_rng(seed), [head]
    for size in sizes:
        step = CODEC.encode(random.standard_normal(200, np.float32), size)
        weights = apply_steps(CODEC, history.weights(heads[-1]), [step])
        heads.append(history.extend(heads[-1], step, weights))
    return heads


def history_of(sizes, seeded=True):
    history = History(Records(MemoryStore()))
    return history, grow(history, history.begin(FIRST, seeded=seeded), sizes)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from([0, 32, 60, 200, SNAPSHOT]), min_size=1, max_size=25),
    st.sets(st.integers(0, 25)),
    st.booleans(),
)
def test_a_device_that_missed_any_rounds_ends_bit_for_bit_equal(sizes, missed, seeded):
    history = History(Records(MemoryStore()))
    head, held = history.begin(FIRST, seeded=seeded), {}

    for number, size in enumerate(sizes, 1):
        head = grow(history, head, [size], number)[-1]
        history.keep_only([head])
        if number in missed and number < len(sizes):
            continue
        route = history.route(head, held, SNAPSHOT)
        content = history.content(route)
        if route.base is None:
            weights = from_bytes(content)
        else:
            start = held[route.base] if route.base else FIRST
            weights = apply_steps(CODEC, start, msgspec.msgpack.decode(content))
        held = {head: weights}

        assert len(content) <= SNAPSHOT + 3
        assert weights.tobytes() == history.weights(head).tobytes()


def test_catch_up_is_by_steps_until_a_snapshot_is_smaller():
    history, heads = history_of([200] * 6)

    near, far = (history.route(heads[-1], [heads[held]], SNAPSHOT) for held in (3, 1))

    assert (near.base, near.through) == (heads[3], tuple(heads[4:]))
    assert abs(near.size - len(history.content(near))) < 5
    assert (far.base, far.size) == (None, SNAPSHOT)


def test_a_new_device_starts_from_the_seed_only_if_there_is_one():
    routes = [
        history.route(heads[-1], [], SNAPSHOT)
        for history, heads in (history_of([60], seeded) for seeded in (True, False))
    ]

    assert [route.base for route in routes] == [b"", None]


def test_a_device_on_an_abandoned_branch_starts_from_weights_that_it_shares():
    history, heads = history_of([60] * 4, seeded=False)
    branch = grow(history, heads[1], [60], seed=1)

    assert history.route(branch[-1], [heads[1], heads[4]], SNAPSHOT).base == heads[1]
    assert history.route(branch[-1], [heads[4]], SNAPSHOT).base is None


def test_the_store_stays_bounded():
    records = Records(MemoryStore())
    history = History(records)

    history.keep_only(grow(history, history.begin(FIRST, seeded=True), [100] * 60)[-1:])

    assert sum(len(records.need_bytes(key)) for key in records.names("step/")) <= 2 * SNAPSHOT
    assert len(records.names("weights/")) == 1
