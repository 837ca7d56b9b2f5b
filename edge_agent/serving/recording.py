"""Hands the sensor topic's payloads to the training thread, which alone writes to the store.

So they are parsed twice, and in return a slow, full or damaged disk never delays a prediction.
"""

import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

from covey.data import Dataset, SensorFeed, Windows
from covey.errors import CoveyError, InputError
from covey.job import Job

Messages = list[tuple[str, bytes]]

MAX_WAITING_BYTES = 8 << 20
_OVERHEAD = 200  # What Python takes to hold one message.


class Inbox:
    """Bounded: if training keeps its thread for long, the oldest payloads are lost to it."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Messages, float, int]] = deque()
        self._bytes, self._lock = 0, threading.Lock()

    def put(self, messages: Messages, now: float) -> None:
        size = sum(len(topic) + len(payload) + _OVERHEAD for topic, payload in messages)
        with self._lock:
            self._waiting.append((messages, now, size))
            self._bytes += size
            while self._bytes > MAX_WAITING_BYTES:
                self._bytes -= self._waiting.popleft()[2]

    def take(self) -> list[tuple[Messages, float]]:
        with self._lock:
            waiting, self._waiting, self._bytes = self._waiting, deque(), 0
        return [(messages, now) for messages, now, _ in waiting]


class _LiveDataset(Dataset):
    def __init__(self, recording: "Recording", job: Job) -> None:
        super().__init__(recording.logs, job, recording.cache)
        self.job, self._recording, self._feed = job, recording, SensorFeed(job.data, self)

    def refresh(self) -> bool:
        with self._recording.lock:
            # Before anything new comes in: these are the windows that the release knows.
            self._recording.before_refresh(self.train)
            self.record()
            changed = super().refresh()
        if self._feed.notes and not len(self.train) and self._recording.logs is None:
            raise InputError(
                f"the sensor topic gives no window: {self._feed.notes[0].partition(' (')[0]}",
                "Publish JSON objects whose keys are the job's channels.",
            )
        self.check()
        return changed

    def record(self) -> None:
        with self._disk():
            for messages, now in self._recording.inbox.take():
                self._feed.push(messages, now)


class Recording:
    """The device's one dataset. It is kept while it is still empty, as the topic fills it."""

    def __init__(
        self, logs: Path | None, cache: Path, before_refresh: Callable[[Windows], None]
    ) -> None:
        self.logs, self.cache, self.before_refresh = logs, cache, before_refresh
        self.inbox, self.lock = Inbox(), threading.Lock()
        self._dataset: _LiveDataset | None = None

    def open(self, job: Job) -> Dataset:
        dataset = self._dataset
        if dataset is None or (dataset.job.data, dataset.job.model) != (job.data, job.model):
            self.close()
            dataset = self._dataset = _LiveDataset(self, job)
        dataset.refresh()
        return dataset

    def close(self) -> None:
        """Stores the last payloads, unless the training thread is busy with the store."""
        if self._dataset is not None and self.lock.acquire(timeout=2):
            try:
                self._dataset.record()
            except CoveyError:
                pass  # The disk is at fault, which each survey reports.
            finally:
                self._dataset.close()
                self._dataset = None
                self.lock.release()
