"""Lays out a view's rows with each reading once.

Of two copies, one keeps its rows and takes any label that only the other has. What is left of the
other is joined on to it, so exports that overlap give the windows of the log that they came from.
"""

import itertools
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from covey.data.cache import CachedSource, RowCache
from covey.data.repeats import Repeat, RepeatFinder
from covey.data.seeds import SeedIndex
from covey.data.side_labels import DeviceLabels
from covey.data.sources import TOPIC
from covey.data.table import CachedTable, Stretch
from covey.job.data import Data
from covey.logs.files import natural_order

_BACKUP = re.compile(r"(?<![a-z])(?:backups?|bak|copy|old|archives?)(?![a-z])", re.IGNORECASE)


class Part(NamedTuple):
    """A stretch in its place in the view."""

    stretch: Stretch
    continues: bool
    """Whether its first row is in one recording with the row before."""
    log: int
    """The number of the source that it is, or is joined on to. The topic is one source."""
    copies: list[tuple[int, Stretch]]
    """Rows that may label its own, each with the first of its own that they repeat."""


class Splicer:
    """Lays out one cache's rows again after each change."""

    def __init__(self, cache: RowCache, labels: DeviceLabels, data: Data) -> None:
        self._cache, self._labels, self._data, self._seeds = cache, labels, data, SeedIndex()

    def parts(self) -> list[Part]:
        cache = self._cache
        ranked = sorted(cache.sources.values(), key=self._rank)
        pieces = [piece for source in ranked for piece in cache.pieces[source.id]]
        self._table = table = CachedTable(cache, (Stretch(p, 0, p.rows) for p in pieces))
        self._seeds.update(table)
        sizes = [sum(piece.rows for piece in cache.pieces[source.id]) for source in ranked]
        bounds = list(itertools.pairwise(np.cumsum([0, *sizes]).tolist()))
        spans = dict(zip(ranked, bounds, strict=True))
        found = RepeatFinder(table, self._seeds, self._data).repeats(self._identical(spans))
        repeats = _resolved([each for each in found if not self._is_only_alike(each)])
        edited = [
            span for source in ranked for span in self._edited(source, spans[source], repeats)
        ]
        cuts = {*itertools.chain(*bounds, *edited)}
        cuts.update(
            *((r.start, r.stop, r.original, r.original + r.stop - r.start) for r in repeats)
        )
        chains = _chains(sorted(cuts), self._seeds.recordings, repeats, edited)
        return list(self._in_order(chains, repeats))

    def _rank(self, source: CachedSource) -> tuple[bool, bool, bool, int, int]:
        """The first of two copies keeps its labels: the one saved last, or first put in a path."""
        modified = source.stamp.modified if source.stamp else 0
        age = modified if self._data.labels and not self._data.target else -modified
        backup = bool(_BACKUP.search(source.name))
        return source.name == TOPIC, not source.present, backup, age, source.id

    def _source_at(self, position: int) -> CachedSource:
        return self._cache.sources[self._table.piece_at(position).source]

    def _identical(self, spans: dict[CachedSource, tuple[int, int]]) -> list[Repeat]:
        """Sources with all the rows and times of another, however plain their readings are."""
        firsts: dict[tuple[object, ...], int] = {}
        found = []
        for source, (start, stop) in spans.items():
            pieces = self._cache.pieces[source.id]
            original = firsts.setdefault(tuple((p.rows, p.checksum) for p in pieces), start)
            if original < start < stop and not self._contradicts(Repeat(start, stop, original)):
                found.append(Repeat(start, stop, original))
        return found

    def _is_only_alike(self, repeat: Repeat) -> bool:
        """A label in a column may have been corrected since a copy. One in a path was chosen."""
        by_path = self._data.labels and not self._data.target
        filed_apart = by_path and not _BACKUP.search(self._source_at(repeat.start).name)
        return bool(filed_apart or not repeat.sure) and self._contradicts(repeat)

    def _contradicts(self, repeat: Repeat) -> bool:
        """Whether its two sides have no label in common, and are not versions of one file."""
        sides = []
        for start in (repeat.start, repeat.original):
            stretches = self._table.between(start, start + repeat.stop - repeat.start)
            source = self._source_at(start)
            sides.append({c for s in stretches for c in self._labels.classes_in(source, s.piece)})
        return all(sides) and not sides[0] & sides[1] and not self._is_revised(repeat)

    def _is_revised(self, repeat: Repeat) -> bool:
        old, new = self._source_at(repeat.start), self._source_at(repeat.original)
        return old.name == new.name and old is not new and not old.present

    def _edited(
        self, source: CachedSource, span: tuple[int, int], repeats: list[Repeat]
    ) -> Iterator[tuple[int, int]]:
        """The rows of an overwritten file that lie among those that its new content has."""
        if source.present:
            return
        own = repeats[bisect_left(repeats, span[:1]) : bisect_left(repeats, span[1:])]
        if revised := [each for each in own if self._is_revised(each)]:
            yield revised[0].start, revised[-1].stop
        base, (since, until) = span[0], source.revised or (np.inf, -np.inf)
        for piece in self._cache.pieces[source.id]:
            if since <= piece.start and piece.end <= until:
                yield base, base + piece.rows
            elif since <= piece.end and piece.start <= until:
                times = self._cache.read(piece)["time"]
                inside = np.r_[False, (since <= times) & (times <= until), False]
                for start, stop in np.flatnonzero(np.diff(inside)).reshape(-1, 2).tolist():
                    yield base + start, base + stop
            base += piece.rows

    def _in_order(
        self, chains: list[list[tuple[int, int]]], repeats: list[Repeat]
    ) -> Iterator[Part]:
        # Where no dates say otherwise, the sensor topic has the newest rows.
        order = sorted(
            self._cache.sources.values(),
            key=lambda s: (s.start or 0, s.name == TOPIC, natural_order(s.name), s.id),
        )
        places = {source: place for place, source in enumerate(order)}
        starts = self._seeds.recordings
        lenders = _lenders(chains, [each for each in repeats if not self._is_revised(each)])
        for chain in sorted(chains, key=lambda c: (places[self._source_at(c[0][0])], c[0][0])):
            source = self._source_at(chain[0][0])
            log = -1 if source.name == TOPIC else places[source]
            for link, (start, stop) in enumerate(chain):
                at = start
                for stretch in self._table.between(start, stop):
                    continues = link > 0 if at == start else starts[starts.searchsorted(at)] != at
                    copies = self._copies(at, stretch.rows, lenders[start])
                    yield Part(stretch, bool(continues), log, list(copies))
                    at += stretch.rows

    def _copies(self, at: int, rows: int, shifts: list[int]) -> Iterator[tuple[int, Stretch]]:
        for shift in shifts:
            offset = 0
            for stretch in self._table.between(at + shift, at + shift + rows):
                yield offset, stretch
                offset += stretch.rows


def _resolved(repeats: list[Repeat]) -> list[Repeat]:
    """The same rows, each as a repeat of one that is kept."""
    done: list[Repeat] = []
    for start, stop, original, _ in repeats:
        while start < stop:
            at = bisect_right(done, original, key=lambda each: each.stop)
            target, rows = original, stop - start
            if at < len(done) and done[at].start <= original:
                target += done[at].original - done[at].start
                rows = min(rows, done[at].stop - original)
            elif at < len(done):
                rows = min(rows, done[at].start - original)
            done.append(Repeat(start, start + rows, target))
            start, original = start + rows, original + rows
    return done


def _chains(
    cuts: list[int], recordings: np.ndarray, repeats: list[Repeat], edited: list[tuple[int, int]]
) -> list[list[tuple[int, int]]]:
    """The spans between cuts that are kept, in runs in which each continues the one before."""
    gone = [*edited, *((each.start, each.stop) for each in repeats)]
    opened, closed = (sorted(span[end] for span in gone) for end in (0, 1))
    stops = {
        start: stop
        for start, stop in itertools.pairwise(cuts)
        if bisect_right(opened, start) == bisect_right(closed, start)
    }
    starts = {stop: start for start, stop in stops.items()}

    def kept(row: int) -> int:
        at = bisect_right(repeats, row, key=lambda each: each.stop)
        repeated = at < len(repeats) and repeats[at].start <= row
        return row + repeats[at].original - repeats[at].start if repeated else row

    following: dict[int, int] = {}
    followers: set[int] = set()
    inside = np.setdiff1d(cuts, recordings).tolist()
    for cut in sorted(inside, key=lambda cut: not (cut in starts and cut in stops)):
        before, after = starts.get(kept(cut - 1) + 1), kept(cut)
        if (
            before is not None
            and after in stops
            and not (before in following or after in followers)
        ):
            following[before] = after
            followers.add(after)
    chains = []
    for head in sorted(stops, key=followers.__contains__):
        chain, start = [], head
        while start in stops:
            chain.append((start, stops.pop(start)))
            start = following.get(start, -1)
        chains += [chain] if chain else []
    return chains


def _lenders(chains: list[list[tuple[int, int]]], repeats: list[Repeat]) -> dict[int, list[int]]:
    """For the start of each span, how far on its copies lie."""
    starts, shifts = sorted(start for chain in chains for start, _ in chain), defaultdict(list)
    for start, stop, original, _ in repeats:
        first, last = (bisect_left(starts, at) for at in (original, original + stop - start))
        for each in starts[first:last]:
            shifts[each].append(start - original)
    return shifts
