"""When a log goes on from another, as a meter's daily files do, so that windows span the two."""

from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from covey.data.labels import is_path_rule
from covey.data.pace import PATIENCE
from covey.job.data import Data


class LogEnd(NamedTuple):
    """The last row of a log with dates."""

    name: str
    time: float


class LogStart(NamedTuple):
    """The first row of a log with dates."""

    name: str
    time: float
    gap: float
    """The longest silence over which it goes on from another."""

    @classmethod
    def of(cls, name: str, times: np.ndarray, data: Data) -> "LogStart":
        """Groups, and files with labels in their paths, stay apart."""
        if data.group or is_path_rule(data.labels or ""):
            return cls(name, float(times[0]), 0)
        step = data.period or data.sampling_period or (times[1:].size and np.median(np.diff(times)))
        return cls(name, float(times[0]), data.gap or float((PATIENCE + 0.5) * step))

    def follows(self, name: str, end: float) -> bool:
        """Whether it goes on from the log that ends then, in one folder and with no gap."""
        if not 0 < self.time - end <= self.gap or name == self.name:
            return False
        return PurePath(name).parent == PurePath(self.name).parent
