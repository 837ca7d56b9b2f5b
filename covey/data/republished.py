"""Knows a reading that is published again, by its time and its values together.

Its time alone would not do: a clock that is set back gives new readings old times.
"""

import numpy as np

from covey.data.marks import hash_rows
from covey.data.rows import MOST_GROUPS

_BLOCK_BYTES, _BLOCKS = 1 << 15, 32


class RowHistory:
    """The marks and times of the last 130,000 rows or so of some logs with dates."""

    def __init__(self) -> None:
        self._blocks = [b""]
        self._newest = -np.inf

    def has(self, rows: np.ndarray) -> np.ndarray:
        """Which rows have come before, in any of the logs. The others are remembered."""
        times = np.rint(rows["time"] * 1e3)
        hashes = hash_rows(rows["mark"].astype(np.float32)[:, None], times.astype(np.int64))
        known = (rows["mark"] != 0) & (times <= self._newest)
        if known.any():
            known[known] = np.isin(hashes[known], np.frombuffer(b"".join(self._blocks), np.uint64))
        self._blocks, self._newest = (
            _with(self._blocks, hashes[~known]),
            times.max(initial=self._newest),
        )
        return known


def _with(blocks: list[bytes], hashes: np.ndarray) -> list[bytes]:
    if len(blocks[-1]) >= _BLOCK_BYTES:
        blocks = [*blocks[1 - _BLOCKS :], b""]
    return [*blocks[:-1], blocks[-1] + hashes.tobytes()]


class ReadingHistory:
    """A hash of each of a topic's last 130,000 readings or so, and each group's newest time."""

    def __init__(self) -> None:
        self._blocks = [b""]
        self._newest: dict[int, tuple[float, bool]] = {}
        """With whether its last reading was new though it was late."""

    def copy(self) -> "ReadingHistory":
        other = ReadingHistory()
        other._blocks, other._newest = list(self._blocks), dict(self._newest)
        return other

    def only_new(self, readings: np.ndarray, dated: bool) -> np.ndarray:
        """Those that have not come before."""
        known = np.zeros(len(readings), bool)
        for group in np.unique(readings["group"]):
            own = readings["group"] == group
            known[own] = self._known(readings.compress(own), dated)
        return readings.compress(~known)

    def _known(self, readings: np.ndarray, dated: bool) -> np.ndarray:
        group, times = int(readings["group"][0]), np.ascontiguousarray(readings["time"])
        hashes = hash_rows(readings["values"], times.view(np.uint64) + np.uint64(group))
        latest, set_back = self._newest.pop(group, (-np.inf, False))
        newest = np.maximum.accumulate(np.r_[latest, times])
        late = times < newest[:-1]
        self._blocks = _with(self._blocks, hashes[~late])
        known = late.copy()
        if late.any():
            known[late] = np.isin(hashes[late], np.frombuffer(b"".join(self._blocks), np.uint64))
        # After a clock is set back, a new reading may equal an old one by chance.
        behind = late & ~known
        known &= ~np.r_[set_back, behind[:-1]]
        if not dated and behind.any():  # Its time counts from 0 again.
            known[behind.argmax() :], newest = False, times
        self._blocks = _with(self._blocks, hashes[behind])
        self._newest[group] = float(newest[-1]), bool(behind[-1])
        if len(self._newest) > MOST_GROUPS:
            del self._newest[next(iter(self._newest))]
        return known
