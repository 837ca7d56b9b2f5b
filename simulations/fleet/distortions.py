"""What drift and faults do to a device's windows and to its updates."""

import dataclasses

import numpy as np

from covey.algorithms.algorithm import Change
from covey.data import Windows
from covey.data.view import Table
from edge_agent.jobs.work import Outcome
from simulations.fleet.corpus import with_classes

_FACTORS = {"flip_signs": -1.0, "scale": 100.0}


class _Shifted:
    def __init__(self, table: Table, offsets: np.ndarray) -> None:
        self._table, self._offsets = table, offsets.astype(np.float32)

    def gather(self, starts: np.ndarray, length: int) -> np.ndarray:
        return self._table.gather(starts, length) + self._offsets


def drifted(windows: Windows, offsets: np.ndarray) -> Windows:
    return dataclasses.replace(windows, table=_Shifted(windows.table, offsets))


def mislabelled(windows: Windows, classes: tuple[str, ...]) -> Windows:
    """Each class becomes the fleet's next, and a number is mirrored about the mean."""
    if windows.targets is None or not len(windows):
        return windows
    if not windows.classes:
        return dataclasses.replace(windows, targets=2 * windows.targets.mean(0) - windows.targets)
    windows = with_classes(windows, classes or windows.classes)
    labels = (np.asarray(windows.targets) + 1) % len(windows.classes)
    return dataclasses.replace(windows, targets=labels)


def corrupted(outcome: Outcome, fault: str) -> Outcome:
    if fault in _FACTORS and isinstance(outcome, Change):
        return dataclasses.replace(outcome, delta=outcome.delta * np.float32(_FACTORS[fault]))
    return outcome
