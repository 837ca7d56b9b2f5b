"""Some of a cache's rows as one long table, which is read as it is needed."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from covey.data.cache import Piece, RowCache
from covey.data.rows import join


class Stretch(NamedTuple):
    """A piece's rows from `start` to `stop`."""

    piece: Piece
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


class CachedTable:
    """Stretches of a cache, end to end. A row's position counts from the first one's start."""

    def __init__(self, cache: RowCache, stretches: Iterable[Stretch]) -> None:
        self.cache, self.stretches = cache, list(stretches)
        self.firsts = np.cumsum([0, *(each.rows for each in self.stretches)])
        """The position of each stretch, and then of the table's end."""

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def piece_at(self, position: int) -> Piece:
        return self.stretches[self.firsts.searchsorted(position, "right") - 1].piece

    def between(self, start: int, stop: int) -> Iterator[Stretch]:
        home = int(self.firsts.searchsorted(start, "right")) - 1
        while start < stop:
            whole, offset = self.stretches[home], start - int(self.firsts[home])
            rows = min(whole.rows - offset, stop - start)
            yield Stretch(whole.piece, whole.start + offset, whole.start + offset + rows)
            start, home = start + rows, home + 1

    def read(self, start: int, stop: int, field: str | None = None) -> np.ndarray:
        """At least one row: whole records, or one of their fields."""
        parts = (self.cache.read(*each) for each in self.between(start, stop))
        return np.concatenate([part[field].copy() for part in parts]) if field else join(*parts)

    def gather(self, starts: np.ndarray, length: int) -> np.ndarray:
        out = np.empty((len(starts), length, *self.cache.dtype["values"].shape), np.float32)
        for window, start in zip(out, starts.tolist(), strict=True):
            filled = 0
            for each in self.between(start, start + length):
                window[filled : filled + each.rows] = self.cache.read(*each)["values"]
                filled += each.rows
        return out
