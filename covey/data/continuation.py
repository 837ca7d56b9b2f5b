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


def goes_on(end: LogEnd, name: str, times: np.ndarray, data: Data) -> bool:
    """Whether the log `name`, which starts with these `times`, follows in one folder with no gap.

    Files with labels in their paths stay apart.
    """
    if end.name == name or data.group or is_path_rule(data.labels or ""):
        return False
    step = data.period or data.sampling_period or (times[1:].size and np.median(np.diff(times)))
    near = 0 < times[0] - end.time <= (data.gap or (PATIENCE + 0.5) * step)
    return bool(near) and PurePath(end.name).parent == PurePath(name).parent
