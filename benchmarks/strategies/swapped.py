"""Swapped labels, and sound fleets whose classes are uneven, under the default screening.

For accuracy, three training subjects are drawn, and the first has two classes swapped. To count who
is left out, fleets are drawn from the subjects that are otherwise only scored, and from the demo's
wearers, and run for one round.
"""

import dataclasses
import tomllib
from collections.abc import Iterator

import numpy as np

from benchmarks.hapt import HAPT_JOB, WATCH_JOB
from benchmarks.strategies.harness import Harness, ResultRow, VirtualFleet, _opened, with_windows
from benchmarks.strategies.skew import _keeping, _wearers
from covey.data import Dataset
from covey.job_file import parse_job

OFF = "train.screen=false"
DRAWS = 5
Devices = dict[str, Dataset]


def _draw(pool: list[Dataset], count: int, random: np.random.Generator) -> Devices:
    return {str(n): pool[at] for n, at in enumerate(random.permutation(len(pool))[:count])}


def _one_swapped(pool: list[Dataset], random: np.random.Generator) -> Devices:
    devices = _draw(pool, 3, random)
    names = np.arange(len(devices["0"].train.classes))
    pair = random.choice(names, 2, replace=False)
    names[pair] = pair[::-1]
    parts = devices["0"].train, devices["0"].held_out
    swapped = (dataclasses.replace(each, targets=names[each.targets]) for each in parts)
    return devices | {"0": with_windows(devices["0"], *swapped)}


def _uneven(pool: list[Dataset], random: np.random.Generator) -> Iterator[Devices]:
    """Three whole subjects; some classes of each; and each as three devices that share none."""
    classes = len(pool[0].train.classes)
    yield _draw(pool, 3, random)
    for count, kept in ((5, 4), (8, 2)):
        drawn = _draw(pool, count, random).items()
        yield {n: _keeping(d, random.permutation(classes)[:kept]) for n, d in drawn}
    yield {
        f"{n}-{at}": _keeping(d, own)
        for n, d in enumerate(pool)
        for at, own in enumerate(np.array_split(random.permutation(classes), 3))
    }


def accuracy(harness: Harness, seed: int, *settings: str) -> float:
    pool, randoms = [*harness.devices(seed).values()], np.random.default_rng(seed).spawn(DRAWS)
    return float(
        np.mean([harness.trained(seed, _one_swapped(pool, x), *settings) for x in randoms])
    )


def left_out(harness: Harness, seed: int, model: str) -> tuple[float, int, int]:
    """The share of swaps that were found; the sound devices left out; and how many there were."""

    def named(text: str, devices: Devices) -> set[str]:
        settings = model, "train.rounds=1", f"train.min_devices={len(devices)}"
        fleet = VirtualFleet(parse_job(tomllib.loads(text), settings), devices)
        fleet.until(lambda: fleet.core.run.rounds.progress.round)
        return {each.name for each in fleet.core.run.participants.left_out()}

    random, found, wrong, sound = np.random.default_rng(seed), [], 0, 0
    subjects = [_opened(each, None) for each in harness.logs(seed)[1]]
    for text, pool in [(HAPT_JOB, subjects), (WATCH_JOB, _wearers()[0])] * DRAWS:
        for _ in range(2):
            names = named(text, _one_swapped(pool, random))
            found.append("0" in names)
            wrong, sound = wrong + len(names - {"0"}), sound + 2
        for devices in _uneven(pool, random):
            wrong, sound = wrong + len(named(text, devices)), sound + len(devices)
    return float(np.mean(found)), wrong, sound


def EXPERIMENT(harness: Harness) -> Iterator[ResultRow]:
    for name in ("features", "cnn"):
        model = f"model.architecture={name}"
        found, wrong, sound = zip(*harness.each_seed(left_out, model), strict=True)
        yield ResultRow(f"`{name}`", "swaps found", found, "{:.0%}")
        yield ResultRow("", f"sound devices left out, of {sound[0]}", wrong, "{:.2g}")
        yield ResultRow("", "accuracy with a swap", harness.each_seed(accuracy, model))
        yield ResultRow("", f"the same with `{OFF}`", harness.each_seed(accuracy, model, OFF))
