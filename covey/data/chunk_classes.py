"""Tells the store which classes a view has found in each chunk, and so which it can best spare."""

import functools
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection

from covey.data.cache import CachedSource, RowCache
from covey.data.labels import is_side_file
from covey.data.side_labels import DeviceLabels
from covey.data.sources import StoredChunk, StoredSource
from covey.data.store import ClassesOf
from covey.job.data import Data

_SIDE_FILES = "\0side files"
"""A class of their own, and as a rule the rarest."""


def classes_of_chunks(
    cache: RowCache, labels: DeviceLabels, stored: list[StoredSource], data: Data
) -> ClassesOf:
    by_id = {source.id: source for source in stored}

    @functools.cache
    def classes(id: int, first: int, stop: int) -> Collection[str]:
        source, pieces = cache.sources[id], cache.pieces[id][first:stop]
        return {name for piece in pieces for name in labels.classes_in(source, piece)}

    def classes_from(source: CachedSource, chunk: StoredChunk) -> Collection[str]:
        pieces, until = cache.pieces[source.id], chunk.line + chunk.lines
        first = bisect_right(pieces, chunk.line, key=lambda piece: piece.lines.until)
        stop = bisect_left(pieces, until, key=lambda piece: piece.lines.since)
        if first < stop:
            return classes(source.id, first, stop)
        dropped = source.dropped_classes.items()
        return [name for name, lines in dropped if lines[0] < until and chunk.line < lines[1]]

    groups = defaultdict(list)
    for source in cache.sources.values():
        groups[source.part_of or source.id].append(source)

    def classes_of(chunk: StoredChunk) -> Collection[str] | None:
        if chunk.source in by_id and is_side_file(by_id[chunk.source].name, data):
            return (_SIDE_FILES,)
        readers = [source for source in sharers(chunk.source) if not source.superseded]
        if groups[chunk.source] and not readers:
            return None
        return {name for source in readers for name in classes_from(source, chunk)}

    def sharers(id: int) -> list[CachedSource]:
        copies = (each.id for each in stored if each.copy_of == id) if data.labels else ()
        return [source for each in (id, *copies) for source in groups[each]]

    return classes_of
