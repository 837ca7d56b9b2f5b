"""How often a window is called unfamiliar, of a class that the model has or lacks."""

from collections.abc import Iterator

import numpy as np

from benchmarks.strategies.harness import Harness, ResultRow
from covey.profile import Profile
from edge_agent.serving.novelty import familiar_in


def unfamiliar(harness: Harness) -> Iterator[ResultRow]:
    devices = [*harness.devices(0).values()]
    classes = devices[0].train.classes
    rows = np.concatenate([x.train.take(np.arange(len(x.train))) for x in devices])
    mean, scale = (tuple(each((0, 1)).tolist()) for each in (rows.mean, rows.std))
    for at, lacked in enumerate(classes):
        others = tuple(each for each in classes if each != lacked)
        profile, known, new = Profile(mean, scale, others, (1,) * len(others)), [], []
        for device in devices:
            held_out, familiar = device.held_out, familiar_in(device.train, profile)
            misses = familiar.misses(profile, held_out.take(np.arange(len(held_out))))
            known += [*misses[held_out.targets != at]]
            new += [*misses[held_out.targets == at]]
        yield ResultRow(f"without {lacked}", "other classes' held-out windows", [np.mean(known)])
        yield ResultRow(f"without {lacked}", "its own", [np.mean(new)])


EXPERIMENT = unfamiliar
