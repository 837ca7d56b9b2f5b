"""Writes the sensor topic's rows to the store in batches, without waiting on a busy store."""

import math
from collections import deque

import numpy as np

from covey.data.intake import TOPIC, Intake, widen_span
from covey.data.rows import Target, join
from covey.data.sources import Source
from covey.data.store import Store
from covey.logs.clock import Clock

SAVE_SECONDS = 5.0
_BATCH_ROWS = 4096
_MAX_WAITING_ROWS = 1 << 16


class Recorder:
    def __init__(self, store: Store, intake: Intake, target: Target) -> None:
        self._store, self._intake = store, intake
        self.target = target
        known = (source for source in store.sources.values() if source.name == TOPIC)
        self.source: Source = next(known, None) or store.new_source(TOPIC)
        self._stored = max((p.first + p.rows for p in store.pieces[self.source.id]), default=0)
        self._waiting: deque[np.ndarray] = deque()
        self._count = 0
        self._saved_at = -math.inf
        self._dated = False

    def add(self, rows: np.ndarray, clock: Clock, now: float) -> None:
        self._waiting.append(rows)
        self._count += len(rows)
        self._dated, self.source.zoned = clock.dated, clock.offset is not None
        due = self._count >= _BATCH_ROWS or abs(now - self._saved_at) >= SAVE_SECONDS
        if due and self._store.lock.acquire(blocking=self._count > _MAX_WAITING_ROWS):
            try:
                self._saved_at, self._count = now, 0
                self.save()
                # Eviction is for `refresh`, as windows in use may need the oldest rows. This is
                # the backstop for a dataset that is never refreshed.
                self._intake.keep_within(slack=1.25)
            finally:
                self._store.lock.release()

    def save(self) -> None:
        """Call with the store's lock held."""
        if batches := [self._waiting.popleft() for _ in range(len(self._waiting))]:
            rows, source = join(*batches), self.source
            if self._dated:
                widen_span(source, rows["time"])
            self._store.append(source, self._stored, rows)
            self._stored += len(rows)
            self._store.save(source)
            self._store.commit()
