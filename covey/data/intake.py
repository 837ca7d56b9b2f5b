"""Keeps the store level with a device's files, and within its bound."""

import math
from pathlib import Path

import numpy as np

from covey.data.labels import Labels
from covey.data.rows import target_of
from covey.data.sources import Change, Source, agreed_order, find_changes
from covey.data.store import Store
from covey.data.stream import Stream
from covey.errors import InputError
from covey.job import Job
from covey.logs.clock import AmbiguousDates
from covey.logs.files import Stamp

TOPIC = "/sensor topic"
"""The name of the source that payloads go to. No file's relative path starts with a slash."""

_SMALL_FILE = 1 << 16
_COMMIT_BYTES = 2 << 20


class Intake:
    def __init__(self, store: Store, job: Job, labels: Labels, bound: float) -> None:
        self._store, self._labels, self._bound = store, labels, bound
        self._data, self._target = job.data, target_of(job)

    def sync(self, folder: Path, files: dict[str, Stamp]) -> bool:
        """Read what is new. Returns whether any file had changed."""
        store = self._store
        sources = [source for source in store.sources.values() if source.name != TOPIC]
        changes, gone = find_changes(folder, files, sources)
        for source in gone:
            source.present = False
            store.save(source)
        for change in changes:
            self._take(folder / change.name, change)
        # One day's file is often ambiguous where the next day's is not.
        if changes and (order := agreed_order(store.sources.values())):
            for source in [s for s in store.sources.values() if s.ambiguous and s.present]:
                self._read(folder / source.name, source, files[source.name], order)
        for source in [s for s in store.sources.values() if not s.present]:
            if not store.pieces[source.id]:
                store.forget(source)
        store.commit()
        return bool(changes or gone)

    def keep_within(self, slack: float = 1) -> None:
        store = self._store
        if store.size > self._bound * slack:
            store.evict(
                0.95 * self._bound,
                lambda piece: self._labels.classes_in(store.sources[piece.source], piece),
            )

    def _take(self, path: Path, change: Change) -> None:
        source = change.continues or self._store.new_source(change.name)
        source.name, source.present = change.name, True
        if source.stamp == change.stamp:
            self._store.save(source)
            return
        if source.stamp and source.stamp.size < _SMALL_FILE:
            source.saved = None  # Its first lines were too few to trust for its layout.
        self._read(path, source, change.stamp, None)
        if (old := change.replaces) and not change.continues and _is_edit(old, source):
            self._store.forget(old)

    def _read(self, path: Path, source: Source, stamp: Stamp, order: str | None) -> None:
        store = self._store
        source.error, source.ambiguous, source.stamp = None, False, None
        kept = None
        try:
            stream = Stream(path, self._data, self._target, source.saved)
            stream.log.order_hint = order
            kept = stream.progress.rows
            if not kept:
                source.start = source.end = None
            store.truncate(source, kept)
            source.labels = stream.progress.selection.labels
            self._store_rows(source, stream)
            source.saved, source.fingerprint = stream.saved, stream.fingerprint
            source.notes, source.stamp = stream.notes[:10], stamp
        except (InputError, OSError) as error:
            if kept is not None:
                store.truncate(source, kept)
            source.stamp, source.ambiguous = stamp, isinstance(error, AmbiguousDates)
            source.refuse(error, path)
        store.save(source)

    def _store_rows(self, source: Source, stream: Stream) -> None:
        store, at, unsaved = self._store, stream.progress.rows, 0
        for rows in stream.read(to_end=True):
            if clock := stream.clock:
                source.zoned, source.date_order = clock.offset is not None, clock.order
                if clock.dated:
                    widen_span(source, rows["time"])
            store.append(source, at, rows)
            at, unsaved = at + len(rows), unsaved + rows.nbytes
            self.keep_within()
            if unsaved > _COMMIT_BYTES:
                store.save(source)
                store.commit()
                unsaved = 0


def widen_span(source: Source, times: np.ndarray) -> None:
    source.start = min(float(times.min()), math.inf if source.start is None else source.start)
    source.end = max(float(times.max()), -math.inf if source.end is None else source.end)


def _is_edit(old: Source, new: Source) -> bool:
    """Whether a file's new content revises its old one, rather than following it by rotation."""
    if old.stamp is None or new.stamp is None:
        return old.stamp is None
    if old.start is not None and old.end is not None and new.start is not None:
        return new.start < old.end or new.start == old.start
    return 2 * new.stamp.size >= old.stamp.size
