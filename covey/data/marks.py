"""Marks readings with a rolling hash, by which a stretch of them is known wherever it turns up.

Marks are made before resampling, and a row that stands for several readings takes their largest.
So two exports of one log share marks even if their rows are averaged from different starts.
"""

import msgspec
import numpy as np

SPAN = 16
"""How many changes of reading a mark stands for."""
_ODD = 0x9E3779B97F4A7C15


def _mix(words: np.ndarray) -> np.ndarray:
    words = words * np.uint64(_ODD)
    return np.asarray(words ^ (words >> np.uint64(29)))


def hash_rows(values: np.ndarray, salt: np.ndarray | int = 0) -> np.ndarray:
    """uint64 [rows], from float32 [rows, channels]."""
    bits = (values + np.float32(0)).view(np.uint32)  # The sum makes -0.0 and 0.0 one value.
    weights = _mix(_mix(np.arange(1, values.shape[1] + 1, dtype=np.uint64))) | np.uint64(1)
    return _mix(bits @ weights + np.asarray(salt).astype(np.uint64))


def rolling_hash(words: np.ndarray, span: int) -> np.ndarray:
    """A hash of each run of `span` words, which is a power of two."""
    for step in (1 << power for power in range(span.bit_length() - 1)):
        words = _mix(words[:-step]) + words[step:]
    return _mix(words)


class Marker(msgspec.Struct):
    """Gives a mark to each reading that differs from the one before, and 0 to the others."""

    last: int = 0
    held: int = 0
    """For how many rows the last reading has stood."""
    recent: bytes = bytes(8 * (SPAN - 1))

    def mark(self, rows: np.ndarray) -> None:
        if not len(rows):
            return
        readings = hash_rows(rows["values"], rows["group"])
        changes = np.flatnonzero(readings != np.r_[np.uint64(self.last), readings[:-1]])
        # A coarse sensor's readings say little, but how long each one stood says more.
        stood = np.diff(changes, prepend=-self.held).astype(np.uint64)
        words = np.r_[np.frombuffer(self.recent, np.uint64), readings[changes] + stood]
        rows["mark"] = 0
        rows["mark"][changes] = rolling_hash(words, SPAN) >> np.uint64(32)
        self.last, self.recent = int(readings[-1]), words[1 - SPAN :].tobytes()
        self.held = len(rows) - (int(changes[-1]) if len(changes) else -self.held)
