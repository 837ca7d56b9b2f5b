"""Decides which rows of a table are readings that it already has, and which are only alike.

From each seed, a match is extended both ways. An export overlaps another end to end: the match
starts where a recording does, and ends where one does. Such a match needs little more evidence.
One that stops short, as in an edited copy, must be long and noisy. Logs with dates must also agree
on the time but for its zone, so a signal that repeats on another day is new.
"""

import math
from typing import NamedTuple

import numpy as np

from covey.data.cache import CachedSource
from covey.data.likeness import has_fewer_digits, is_noisy, is_rounded
from covey.data.marks import hash_rows
from covey.data.seeds import EDGE_ROWS, SeedIndex
from covey.data.table import CachedTable
from covey.job.data import Data

_SURE_MARKS = 32
_BRIDGED_ROWS = 32
"""An edit, or the start of a file, spoils the marks of about half as many rows."""
_CONTEXT_ROWS = 256
_JUDGED_ROWS = 1 << 17
_BLOCK_BYTES = 1 << 19
_ZONE_STEP, _FURTHEST_ZONE = 1800, 14 * 3600 + 60


class Repeat(NamedTuple):
    """Rows of a table that are the same readings as some earlier ones."""

    start: int
    stop: int
    original: int
    """The position of the first of the earlier ones."""
    sure: bool = True
    """False for a short or plain match, which different labels would outweigh."""


class _Room(NamedTuple):
    """How many rows before a seed, and from it on."""

    back: int
    on: int


class RepeatFinder:
    """Finds the repeats in one table."""

    def __init__(self, table: CachedTable, seeds: SeedIndex, data: Data) -> None:
        self._table, self._seeds, self._data = table, seeds, data
        self._block = max(_CONTEXT_ROWS, _BLOCK_BYTES // table.cache.dtype.itemsize)

    def repeats(self, certain: list[Repeat]) -> list[Repeat]:
        """In order, with no row in two. Those that are `certain` are among them."""
        pairs, at = self._seeds.pairs(), 0
        found: list[Repeat] = []
        for repeat in certain:
            pairs = pairs[(pairs[:, 0] < repeat.start) | (pairs[:, 0] >= repeat.stop)]
        copies = pairs[:, 0].copy()
        tried: dict[int, int] = {}  # By the distance between its rows: where a failed match ended.
        while at < len(pairs):
            copy, original = pairs[at].tolist()
            at += 1
            if copy < tried.get(copy - original, 0):
                continue
            match, tried[copy - original] = self._match(copy, original)
            if match:
                taken = max(0, (found[-1].stop if found else 0) - match.start)
                found.append(
                    match._replace(start=match.start + taken, original=match.original + taken)
                )
                at = int(copies.searchsorted(match.stop))
        return sorted([*found, *certain])

    def _match(self, copy: int, original: int) -> tuple[Repeat | None, int]:
        """The repeat that a seed is in, if any, and where its rows stop being alike."""
        table, bounds = self._table, self._seeds.recordings
        homes = bounds.searchsorted([copy, original], "right")
        (begins, began), (ends, ended) = bounds[homes - 1].tolist(), bounds[homes].tolist()
        room = _Room(min(copy - begins, original - began), min(ends - copy, ended - original))
        one, other = self._source_at(copy), self._source_at(original)
        dated = one.dated and other.dated and one.zoned == other.zoned
        if dated and not self._at_one_time(copy, original):
            if not self._at_one_time(copy, original, any_zone=True):
                return None, copy + room.on
            dated = False
        exact = self._extend(copy, original, room, loosely=False)
        reach = exact if exact == room else self._extend(copy, original, room, loosely=True)
        whole = Repeat(copy - room.back, copy + room.on, original - room.back)
        match = Repeat(copy - reach.back, copy + reach.on, original - reach.back)
        if begins == began:
            match = match._replace(stop=min(match.stop, match.start + copy - original))
        marks = self._shared_marks(match, copy) if match.start <= copy < match.stop else 0
        if marks >= _SURE_MARKS and match == whole and begins != began:
            return match, match.stop
        if marks >= 2 * _SURE_MARKS and is_noisy(self._around(copy, match)):
            return match, match.stop
        # A recording's first mark is its group.
        groups = [table.read(at, at + 1, "mark")[0] for at in (begins, began) if self._data.group]
        if begins == began or len(set(groups)) > 1:
            return None, match.stop
        if exact == room and (dated or self._is_varied(whole, Repeat(began, ended, 0))):
            return whole._replace(sure=dated), whole.stop
        sides = self._around(copy, whole), self._around(copy, whole, original)
        if is_rounded(*sides) and (dated or has_fewer_digits(*sides)):
            return whole, whole.stop
        return None, match.stop

    def _source_at(self, position: int) -> CachedSource:
        return self._table.cache.sources[self._table.piece_at(position).source]

    def _at_one_time(self, copy: int, original: int, any_zone: bool = False) -> bool:
        """An export may cut times to whole seconds, and resampling may shift them."""
        one, other = (float(self._table.read(at, at + 1, "time")[0]) for at in (copy, original))
        apart = abs(one - other)
        if any_zone and apart <= _FURTHEST_ZONE:
            apart = abs(math.remainder(apart, _ZONE_STEP))
        return apart <= max(1, self._data.period or self._data.sampling_period or 0)

    def _extend(self, copy: int, original: int, room: _Room, loosely: bool) -> _Room:
        reaches = []
        for way, most in ((-1, room.back), (1, room.on)):
            reach, before = 0, -1
            while before < reach < most:
                before = reach
                for by_marks in (False, True)[: 1 + loosely]:
                    at = way * reach
                    reach += self._agreeing(copy + at, original + at, way, most - reach, by_marks)
            reaches.append(reach)
        return _Room(*reaches)

    def _agreeing(self, copy: int, original: int, way: int, most: int, by_marks: bool) -> int:
        """How many rows agree, going this `way`: up to one block's worth."""
        if not most:
            return 0
        for size in (min(most, _CONTEXT_ROWS), min(most, self._block)):
            starts = (at - size * (way < 0) for at in (copy, original))
            one, other = (self._table.read(at, at + size)[::way] for at in starts)
            if by_marks:
                shared = np.flatnonzero((one["mark"] != 0) & np.isin(one["mark"], other["mark"]))
                stops = np.r_[0, shared + 1, np.full(int(size == most), size)]
                gaps = np.flatnonzero(np.diff(stops) > _BRIDGED_ROWS)
                count = int(stops[gaps[0] if len(gaps) else -1])
            else:
                count = int(np.r_[(one["values"] != other["values"]).any(1), True].argmax())
            if count + _BRIDGED_ROWS < size or size == most:
                break
        return count

    def _shared_marks(self, match: Repeat, seed: int) -> int:
        """How many marks both sides have, once each."""
        start, stop = max(match.start, seed - _JUDGED_ROWS), min(match.stop, seed + _JUDGED_ROWS)
        sides = []
        for shift in (0, match.original - match.start):
            marks = self._table.read(start + shift, stop + shift, "mark")
            marks, counts = np.unique(marks[marks != np.r_[0, marks[:-1]]], return_counts=True)
            sides.append(marks[(counts == 1) & (marks != 0)])
        return len(np.intersect1d(sides[0], sides[1], assume_unique=True))

    def _around(self, seed: int, match: Repeat, original: int | None = None) -> np.ndarray:
        """Values near a seed within a match, or those that they stand against at `original`."""
        start, stop = max(match.start, seed - self._block), min(match.stop, seed + self._block)
        shift = 0 if original is None else original - seed
        return self._table.read(start + shift, stop + shift, "values")

    def _is_varied(self, match: Repeat, recording: Repeat) -> bool:
        """Whether readings differ so much from row to row that a few can't agree by chance."""
        start = max(recording.start, match.original - _CONTEXT_ROWS)
        stop = min(recording.stop, match.original + _CONTEXT_ROWS)
        readings = hash_rows(self._table.read(start, stop, "values"))
        return match.stop - match.start >= EDGE_ROWS and len(np.unique(readings)) >= 0.9 * len(
            readings
        )
