"""Stores the sensor topic's payloads, from a thread of its own, and opens the device's datasets.

The serving thread only hands payloads over, so a slow, full or damaged disk never delays a
prediction. They are stored whether or not there is a job or a model yet.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

from covey.data import Dataset, Payload, ReadingStore, Windows, open_store
from covey.data.losses import Losses
from covey.datasets import example_spec
from covey.errors import CoveyError
from covey.faults import Code
from covey.job import Job
from covey.job.data import Data
from covey.sources import source_of
from covey.state.files import make_folder
from covey.wire.labels import LabelRange, pack_labels, unpack_labels
from edge_agent.serving.kept_file import KeptFile

SAVE_SECONDS = 5.0
MAX_WAITING_BYTES = 8 << 20
_LABEL_FILE, _MOST_LABELS = ".labels", 100_000


class PayloadQueue:
    """Payloads that wait for the disk. If it fails for long, the oldest are lost."""

    def __init__(self) -> None:
        self.losses = Losses()
        self._waiting: deque[Payload] = deque()
        self._bytes, self._lock = 0, threading.Lock()
        self.filling = threading.Event()
        """Set once it is a quarter full."""

    def put(self, payloads: Sequence[Payload], first: bool = False) -> None:
        """`first` is for payloads that were taken, and could not be stored."""
        with self._lock:
            if first:
                self._waiting.extendleft(reversed(payloads))
            else:
                self._waiting += payloads
            self._bytes += sum(payload.memory_bytes for payload in payloads)
            count = len(self._waiting)
            while self._bytes > MAX_WAITING_BYTES:
                self._bytes -= self._waiting.popleft().memory_bytes
            if unkept := count - len(self._waiting):
                self.losses.add("keeping live readings", Code.PAYLOADS_UNKEPT, count=unkept)
            if 4 * self._bytes > MAX_WAITING_BYTES:
                self.filling.set()

    def peek(self) -> list[Payload]:
        with self._lock:
            return list(self._waiting)

    def take(self) -> list[Payload]:
        with self._lock:
            waiting, self._waiting, self._bytes = self._waiting, deque(), 0
            self.filling.clear()
        return list(waiting)


class Recording:
    """A serving device's readings: its `logs`, and the payloads put in its `inbox`."""

    def __init__(
        self, logs: Path | None, folder: Path, before_refresh: Callable[[Data, Windows], None]
    ) -> None:
        """`before_refresh` is shown a dataset's training windows before any new ones come in."""
        self.logs, self.folder, self.before_refresh = logs, folder, before_refresh
        self.inbox = PayloadQueue()
        self.losses = self.inbox.losses
        self._store: ReadingStore | None = None
        self._saving, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="recording", daemon=True)
        self._label_file = KeptFile(
            folder / _LABEL_FILE, self.losses, "its program's labels are lost"
        )
        self._labels = unpack_labels(content) if (content := self._label_file.read()) else {}
        self._labelling, self._saved = threading.Lock(), True

    def add_label(self, job: str, added: LabelRange) -> None:
        """For the job of that name, or with none for all. It replaces one with the same start."""
        with self._labelling:
            others = (each for each in self._labels.get(job, ()) if each.start != added.start)
            self._labels = self._labels | {job: (*others, added)[-_MOST_LABELS:]}
            make_folder(self.folder)
            self._label_file.write(pack_labels(self._labels))
            if self._label_file.unsaved:
                raise CoveyError(f"can't store the label in {self.folder}", "Check the disk.")

    @property
    def is_behind(self) -> bool:
        """It can store payloads, and many wait."""
        return self.inbox.filling.is_set() and self._saved

    def labels_for(self, job: str) -> tuple[LabelRange, ...]:
        return (*self._labels.get("", ()), *self._labels.get(job, ()))

    def start(self) -> None:
        self._thread.start()

    def open(self, job: Job) -> Dataset:
        """A new dataset, which leaves the others open. It is empty until it is refreshed."""
        dataset = source_of(job.data).open(self.logs, example_spec(job), self.folder)
        return cast(Dataset, _LiveDataset(self, dataset, job))

    def save(self) -> None:
        """Store the payloads that wait. If that fails, they wait on."""
        with self._saving:
            self._store = self._store or open_store(self.folder)
            if payloads := self.inbox.take():
                try:
                    self._store.add_payloads(payloads)
                except CoveyError:
                    self.inbox.put(payloads, first=True)
                    raise

    def newest(self, size: int) -> list[Payload]:
        """The last payloads, stored or waiting, up to about `size` bytes of memory."""
        stored = []
        with self._saving:
            with contextlib.suppress(CoveyError):  # Serving goes on while the disk fails.
                self._store = self._store or open_store(self.folder)
                stored = self._store.newest_payloads(size)
            return stored + self.inbox.peek()

    def close(self) -> None:
        """Store the last payloads."""
        self._closing.set()
        self.inbox.filling.set()
        if self._thread.is_alive():
            self._thread.join(5)
        else:
            self._try_to_save()
        self._store = None

    def _run(self) -> None:
        last = False
        while not last:
            if not self._closing.is_set():
                (self.inbox.filling if self._saved else self._closing).wait(SAVE_SECONDS)
            last = self._closing.is_set()
            self._saved = self._try_to_save()

    def _try_to_save(self) -> bool:
        try:
            self.save()
        except CoveyError as error:
            self.losses.add("storing live readings", Code.DISK, error.one_line)
            return False
        self.losses.end("storing live readings")
        return True


class _LiveDataset:
    """A dataset whose `refresh` also takes in the payloads that have not been stored yet."""

    def __init__(self, recording: Recording, dataset: Dataset, job: Job) -> None:
        self._recording, self._dataset, self._job = recording, dataset, job
        self._central: tuple[LabelRange, ...] = ()

    def give_labels(self, ranges: tuple[LabelRange, ...]) -> None:
        self._central = ranges

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def refresh(self) -> bool:
        self._dataset.give_labels(self._recording.labels_for(self._job.name) + self._central)
        self._recording.before_refresh(self._job.data, self._dataset.train)
        try:
            self._recording.save()
        except CoveyError:
            self._recording.save()  # Damage that the first try met has been mended.
        changed = self._dataset.refresh()
        self._dataset.check()
        return changed
