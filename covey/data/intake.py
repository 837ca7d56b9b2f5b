"""Brings one view up to date: reads each new log line, payload or migrated row into its cache."""

import functools
import itertools
import math
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Collection
from pathlib import Path

import msgspec
import numpy as np

from covey.data.archive import DeviceLogs, LogPart
from covey.data.cache import CachedSource, LineRange, RowCache
from covey.data.columns import ColumnChoice, ColumnNames
from covey.data.labels import Labels, holds_ranges, is_side_file
from covey.data.log_rows import LogRows
from covey.data.payload_rows import PayloadRows
from covey.data.resample import Resampler
from covey.data.rows import Target
from covey.data.sources import only_order, unreadable
from covey.data.store import ClassesOf, ReadingStore, StoredChunk, StoredSource
from covey.errors import InputError
from covey.job.data import Data
from covey.logs.clock import AmbiguousDates
from covey.logs.frame import Frame, text_column
from covey.state.migrate_rows import ParsedRows

_SMALL_FILE = 1 << 16
_COMMIT_BYTES = 2 << 20


class RowIntake:
    """Fills a view's cache from a device's sources, and keeps it within `bound` bytes."""

    def __init__(
        self, cache: RowCache, data: Data, target: Target, labels: Labels, bound: float
    ) -> None:
        self._cache, self._labels, self._bound = cache, labels, bound
        self._data, self._names, self._target = data, ColumnNames(data), target

    @property
    def date_order(self) -> str | None:
        """The order of day and month, if the logs agree on one."""
        return only_order(source.date_order for source in self._cache.sources.values())

    def catch_up(self, logs: DeviceLogs) -> None:
        """Read what is new."""
        cache, read = self._cache, []
        every = {s.id: s for s in logs.sources() if not is_side_file(s.name, self._data)}
        for source in [source for source in cache.sources.values() if source.id not in every]:
            cache.forget(source)
        for stored in every.values():
            source = self._cached(stored, logs.is_present(stored))
            if logs.store and stored.kind == "payloads":
                self._read_payloads(logs.store, stored, source)
            elif logs.store and stored.kind == "rows":
                self._read_migrated(logs.store, stored, source)
            elif (source.stamp, source.edition) != (stored.stamp, stored.edition):
                self._read_log(logs, stored, source, None)
                self._hide_edited(stored, every)  # At once, to make room for the next file.
                read.append(stored)
        # One day's file is often ambiguous where the next day's is not.
        if read and (order := self.date_order):
            for source in [source for source in cache.sources.values() if source.ambiguous]:
                self._read_log(logs, every[source.id], source, order)
                read.append(every[source.id])
        for stored in read:  # Again, as an earlier version may only now have been read.
            self._hide_edited(stored, every)
        self._keep_within()
        cache.commit()

    def classes_of_chunks(self, logs: DeviceLogs) -> ClassesOf:
        """Tells the store which of its chunks hold which classes, and which it can best spare."""
        cache = self._cache
        rewritten = {stored.replaces for stored in logs.sources() if stored.as_long}

        @functools.cache
        def classes(id: int, first: int, stop: int) -> Collection[str]:
            source, pieces = cache.sources[id], cache.pieces[id][first:stop]
            return {name for piece in pieces for name in self._labels.classes_in(source, piece)}

        def classes_of(chunk: StoredChunk) -> Collection[str] | None:
            if (source := cache.sources.get(chunk.source)) is None:
                return ()
            pieces = cache.pieces[source.id]
            first = bisect_left(pieces, chunk.line, key=lambda piece: piece.lines.until)
            stop = bisect_right(pieces, chunk.line + chunk.lines, key=lambda p: p.lines.since)
            if first < stop:
                return classes(source.id, first, stop)
            outdated = source.superseded or (source.id in rewritten and not source.rows)
            return None if outdated or chunk.line < source.dropped_until else ()

        return classes_of

    def _cached(self, stored: StoredSource, present: bool) -> CachedSource:
        source = self._cache.sources.setdefault(stored.id, CachedSource(stored.id, ""))
        place = stored.name, stored.folder, present
        if place != (source.name, source.folder, source.present):
            if present and (source.superseded or source.restored):
                source.superseded, source.stamp = False, None
            self._cache.move(source, *place)
        return source

    def _read_log(
        self, logs: DeviceLogs, stored: StoredSource, source: CachedSource, order: str | None
    ) -> None:
        cache, path, on_disk = self._cache, Path(stored.folder, stored.name), logs.on_disk(stored)
        # A small file's first lines were too few to trust for its layout.
        small = source.stamp and source.stamp.size < _SMALL_FILE
        if small or not on_disk or source.edition != stored.edition:
            source.saved = None
        source.error, source.ambiguous, source.stamp, source.notes = None, False, None, []
        source.edition, stamp, reader, kept = stored.edition, stored.stamp, None, 0
        for part in [LogPart(on_disk)] if on_disk else logs.restore(stored):
            try:
                if reader is None:
                    reader = LogRows(part.path, self._names, self._target, source.saved)
                    reader.log.order_hint, kept = order, reader.progress.rows
                    self._rewind(source, kept, reader.progress.selection.labels)
                else:
                    reader.skip_to_line(part.line)
                self._add_log_rows(source, reader, part.last)
                source.notes, source.conventions = reader.notes[:10], reader.conventions
            except (InputError, OSError) as error:
                if reader:
                    cache.truncate(source, kept)
                # Mending a file's permissions does not change its stamp, so keep none.
                stamp = None if isinstance(error, OSError) else stamp
                self._refuse(source, error, part.path, path)
                break
        else:
            source.saved = reader.saved if reader and on_disk else None
        source.stamp, source.restored = stamp, not on_disk
        cache.save(source)

    def _refuse(
        self, source: CachedSource, error: InputError | OSError, read: Path, shown: Path
    ) -> None:
        if isinstance(error, OSError):
            error = unreadable(shown, error)
        elif holds_ranges(read, self._data):
            source.notes = ["it holds labels, which are used only if data.labels names it"]
            return
        source.error = error.cause.replace(str(read), str(shown)), error.fix
        source.ambiguous = isinstance(error, AmbiguousDates)

    def _add_log_rows(self, source: CachedSource, reader: LogRows, to_end: bool) -> None:
        place, unsaved = reader.log.place, 0
        lines = LineRange(place.line, place.line)
        for rows in reader.read(to_end):
            if not reader.line_by_line:
                lines = LineRange(0, sys.maxsize)
            elif place.line > lines.until:
                lines = LineRange(lines.until, place.line)
            if clock := reader.clock:
                source.zoned, source.date_order = clock.offset is not None, clock.order
            self._add(source, rows, lines, dated=bool(clock and clock.dated))
            if (unsaved := unsaved + rows.nbytes) > _COMMIT_BYTES:
                self._cache.save(source)
                self._cache.commit()
                unsaved = 0

    def _read_payloads(
        self, store: ReadingStore, stored: StoredSource, source: CachedSource
    ) -> None:
        chunks = store.chunks(stored)
        if not chunks or chunks[-1].line + chunks[-1].lines <= source.line:
            return
        reader = PayloadRows(self._names, self._target, source.saved)
        if not reader.resumed:
            source.line = source.rows = 0
        self._rewind(source, source.rows, reader.labels)
        for chunk in chunks:
            if chunk.line + chunk.lines <= source.line:
                continue
            if chunk.line > source.line:
                reader.interrupt()
            since = max(source.line, chunk.line)
            payloads = store.payloads(chunk)[since - chunk.line :]
            lines = LineRange(since, since + len(payloads))
            for faulty, run in itertools.groupby(payloads, lambda payload: payload.faulty):
                if faulty:
                    reader.interrupt()
                for rows in () if faulty else reader.read(list(run)):
                    source.zoned = reader.clock.offset is not None
                    self._add(source, rows, lines, reader.clock.dated)
            source.line, source.saved, source.notes = lines.until, reader.save(), reader.reasons
            source.conventions = reader.conventions
            self._cache.save(source)
            self._cache.commit()

    def _read_migrated(
        self, store: ReadingStore, stored: StoredSource, source: CachedSource
    ) -> None:
        if source.line:
            return
        choice, resampler, until, recordings = ColumnChoice(self._target), None, 0, 0
        self._rewind(source, 0, choice.labels)
        chunks = store.chunks(stored)
        try:
            for chunk in chunks:
                if not (content := store.read(chunk)):
                    continue
                parsed = msgspec.msgpack.decode(content, type=ParsedRows)
                readings = self._migrated_readings(parsed, choice, stored.name)
                # Their recordings are known, whatever the gaps in time. Each becomes a group.
                starts = np.frombuffer(parsed.starts, bool)
                readings["group"] = recordings + (chunk.line != until) + np.cumsum(starts)
                until, recordings = chunk.line + chunk.lines, int(readings["group"][-1])
                if resampler is None:
                    resampler = Resampler.start(self._data, parsed.timed, by_arrival=True)
                    resampler.stated_gap = resampler.stated_gap or sys.float_info.max
                source.zoned, source.date_order = parsed.zoned, parsed.date_order
                for rows in resampler.push(readings, stored.name, final=chunk == chunks[-1]):
                    self._add(source, rows, LineRange(chunk.line, until), parsed.dated)
        except InputError as error:
            source.error = error.cause, error.fix
        source.line = max(until, 1)
        self._cache.save(source)

    def _migrated_readings(
        self, parsed: ParsedRows, choice: ColumnChoice, place: str
    ) -> np.ndarray:
        columns = {name: np.frombuffer(raw, np.float32) for name, raw in parsed.numbers.items()}
        columns |= {name: text_column(texts) for name, texts in parsed.texts.items()}
        frame = Frame(columns, np.arange(len(parsed)), missing=self._data.missing)
        frame.times = np.frombuffer(parsed.times)
        readings = choice.readings(frame, self._names, 0, place, keys_vary=False)
        tag = self._data.target if self._target == "tag" else None
        if tag and (name := self._names.find(tag, list(parsed.tags), place)):
            readings["target"] = np.frombuffer(parsed.tags[name], np.float32)
        return readings

    def _rewind(self, source: CachedSource, rows: int, labels: list[str]) -> None:
        if not rows:
            source.start, source.end, source.dropped_until = None, None, 0
        self._cache.truncate(source, rows)
        source.labels = labels

    def _add(self, source: CachedSource, rows: np.ndarray, lines: LineRange, dated: bool) -> None:
        if dated:
            start, end = float(rows["time"].min()), float(rows["time"].max())
            source.start = min(start, math.inf if source.start is None else source.start)
            source.end = max(end, -math.inf if source.end is None else source.end)
        self._cache.append(source, rows, lines)
        self._keep_within()

    def _keep_within(self) -> None:
        cache = self._cache
        if cache.size > self._bound:
            cache.evict(
                0.95 * self._bound,
                lambda piece: self._labels.classes_in(cache.sources[piece.source], piece),
            )

    def _hide_edited(self, stored: StoredSource, every: dict[int, StoredSource]) -> None:
        """Leave out a file's old content if its new content revises it, and does not follow it."""
        cached = self._cache.sources
        new, earlier = cached[stored.id], every.get(stored.replaces or 0)
        while new.rows and earlier and earlier.id in cached and not cached[earlier.id].rows:
            earlier = every.get(earlier.replaces or 0)  # That version could not be read.
        old = cached.get(earlier.id) if earlier else None
        if not (old and new.rows) or old.present or old.superseded:
            return
        revises = stored.as_long
        if old.start is not None and old.end is not None and new.start is not None:
            revises = new.start < old.end or new.start == old.start
        if revises:
            rows = old.rows
            self._cache.truncate(old, 0)
            old.superseded, old.rows, old.saved = True, rows, None
            self._cache.save(old)
