"""Keeps apart the groups that take turns in a live source, such as two engines on one topic."""

from collections.abc import Iterator

import msgspec
import numpy as np

from covey.data.resample import Resampler
from covey.data.rows import MOST_GROUPS


class GroupTurns(msgspec.Struct):
    """The resampler of each group but the one heard last. It can be saved between two batches."""

    waiting: dict[int, Resampler] = {}

    def take(self, last: Resampler, readings: np.ndarray) -> Iterator[tuple[Resampler, np.ndarray]]:
        """Each group's readings, with its own resampler. The caller keeps the last of those."""
        groups = readings["group"]
        order = np.argsort(groups, kind="stable")
        parts = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if len(order) else []
        for part in sorted(parts, key=lambda part: part[-1]):
            if last.pace.readings and last.group != (group := int(groups[part[0]])):
                self.waiting[last.group] = last
                last = (
                    self.waiting.pop(group) if group in self.waiting else last.for_another_group()
                )
                if len(self.waiting) >= MOST_GROUPS:
                    del self.waiting[next(iter(self.waiting))]
            yield last, readings.take(part)
