"""A device's windows, split into those to train on and those held out."""

import contextlib
import math
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from covey.data.index import Index, build_index, span_of, split
from covey.data.intake import Intake
from covey.data.labels import Labels, sort_files
from covey.data.recorder import Recorder
from covey.data.rows import OPTIONAL, target_of, window_ends
from covey.data.sources import agreed_order, most_telling
from covey.data.store import Store
from covey.data.view import Windows
from covey.errors import CoveyError, InputError
from covey.job import Job
from covey.job.data import Data
from covey.logs.files import folder_of, natural_order
from covey.profile import Summary

_MEMORY_BYTES = 2 << 20
"""A store with no more values than this also keeps them in memory."""
_INDEX_BYTES = 12 << 20
_MAX_NOTES = 100


def open_dataset(
    path: Path,
    job: Job,
    cache: Path | None = None,
    held_out: float | None = None,
    *,
    needs_windows: bool = True,
) -> "Dataset":
    """The windows in a device's file or folder. Raises `InputError` if there are none.

    With `cache`, rows are kept on disk there, within `data.store_mb`. Without, all are in memory.
    An agent can answer queries from rows alone, so for it `needs_windows` is false.
    """
    dataset = Dataset(path, job, cache, held_out)
    try:
        dataset.refresh()
        if needs_windows or next(dataset.rows(), None) is None:
            dataset.check()
    except BaseException:
        dataset.close()
        raise
    return dataset


class Dataset:
    """Empty until its first `refresh`. `path` is None on a device that has only a sensor topic."""

    train: Windows
    held_out: Windows
    notes: tuple[str, ...] = ()
    """Files and lines that were left out, and why."""
    _summary: Summary | None = None

    def __init__(
        self, path: Path | None, job: Job, cache: Path | None = None, held_out: float | None = None
    ) -> None:
        self._path, self._job, self._cache = path, job, cache
        self._share = job.data.held_out if held_out is None else held_out
        self._labels = Labels(path or Path(), job.data)
        with self._disk():
            channels = len(job.data.channels)
            self._store = Store(cache, _settings(path, job), channels, span_of(job))
        bound = _bound(job, self._store) if cache else math.inf
        self._intake = Intake(self._store, job, self._labels, bound)
        self.recorder = Recorder(self._store, self._intake, target_of(job))
        self._adopt(build_index(self._store, [], self._labels, job, 0))
        self._version, self._names = -1, {0: ""}

    def refresh(self) -> bool:
        """Take in whatever is new. Returns whether the windows changed."""
        store, data = self._store, self._job.data
        logs, sides, others = (
            sort_files(self._path, data, self._cache) if self._path else ({}, {}, [])
        )
        with store.lock, self._disk():
            relabelled = self._labels.load(sides, agreed_order(store.sources.values()))
            self.recorder.save()
            if self._path and self._intake.sync(folder_of(self._path), logs):
                relabelled |= self._labels.load(sides, agreed_order(store.sources.values()))
            self._intake.keep_within()
            store.commit()
            self.notes = self._collect_notes(others)
            names = {source.id: source.name for source in store.sources.values()}
            if not relabelled and (store.version, names) == (self._version, self._names):
                return False
            before = self._digest
            memory = _MEMORY_BYTES if self._cache else math.inf
            self._adopt(build_index(store, store.sources.values(), self._labels, self._job, memory))
            self._version, self._names = store.version, names
            return self._digest != before

    def check(self) -> None:
        """Raise `InputError`, with the likeliest cause, if there is nothing to train on."""
        if len(self.train):
            return
        job, data, place = self._job, self._job.data, self._path or "the sensor topic"
        errors = [
            InputError(*s.error) for s in self._store.sources.values() if s.error and s.present
        ]
        if not self._longest:
            if errors:
                raise most_telling(errors)
            notes = f" {self.notes[0]}." if self.notes else ""
            raise InputError(
                f"{place} has no logs with readings for every channel",
                f"Check that it is where this device's logs are written.{notes}",
            )
        if not self._labelled and target_of(job) in ("class", "number"):
            for error in self._labels.errors.values():
                raise error
            key, value = ("labels", data.labels) if data.labels else ("target", data.target)
            raise InputError(
                f'{place} has no labelled rows (data.{key} = "{value or ""}")',
                'Add labels, or learn without them: model.task = "anomaly" or "forecast".',
            )
        if self._longest >= span_of(job):
            raise InputError(
                f"{place} has no window whose last row has a value for "
                f'"{data.target or data.labels}"',
                "Set data.stride = 1, so that every such row ends a window.",
            )
        ends = "a gap in time, a missing channel, or a change of " + (
            "label or group" if job.model.task == "classify" else "group"
        )
        raise InputError(
            f"{place} has no usable window: its longest recording has {self._longest:,} rows, "
            f"and a window needs {span_of(job):,}",
            f"A recording ends at {ends}. Lower data.window, or raise data.gap.",
        )

    def summary(self) -> Summary:
        if self._summary is None:
            self._summary = _summarise(self.train, len(self.held_out), self._job)
        return self._summary

    def rows(self) -> Iterator[np.ndarray]:
        """Every row, labelled or not, in batches of the store's records."""
        for piece in self._pieces:
            with self._store.lock, self._disk():
                rows = self._store.read(piece)
            yield rows

    def times(self, positions: np.ndarray) -> np.ndarray:
        """The times of rows, by their positions in the windows' table."""
        times, base = np.zeros(positions.shape), 0
        for rows in self.rows():
            inside = (base <= positions) & (positions < base + len(rows))
            times[inside], base = rows["time"][positions[inside] - base], base + len(rows)
        return times

    def unlabelled(self) -> Windows:
        """Windows that share no row with each other, or with any that has a target."""
        size, starts, base, run = self._job.data.window, [np.zeros(0, np.int64)], 0, 0
        follows = (-1, -1)
        for piece, rows in zip(self._pieces, self.rows(), strict=True):
            first = rows["first"].copy()
            first[0] |= follows != (piece.source, piece.first)
            ends, counts = window_ends(first, run, size, size)
            starts.append(base + ends - (size - 1))
            base, run = base + piece.rows, int(counts[-1])
            follows = piece.source, piece.first + piece.rows
        every = Windows(self.train.table, np.concatenate(starts), size, (), None)
        taken = np.r_[np.sort(np.r_[self.train.starts, self.held_out.starts]), np.inf]
        following = taken[np.searchsorted(taken, every.starts - size, "right")]
        return every.subset(following >= every.starts + size)

    def close(self) -> None:
        """Save the sensor topic's last rows, and release the store."""
        with self._store.lock, contextlib.suppress(sqlite3.Error):
            self.recorder.save()
        self._store.close()

    def _adopt(self, index: Index) -> None:
        self.train, self.held_out = split(index, self._job, self._share)
        self._longest, self._labelled, self._digest = index.longest, index.labelled, index.digest
        self._summary, self._pieces = None, index.pieces

    def _collect_notes(self, others: list[str]) -> tuple[str, ...]:
        present = [s for s in self._store.sources.values() if s.present and (s.error or s.notes)]
        present.sort(key=lambda source: natural_order(source.name))
        notes = [error.one_line for error in self._labels.errors.values()]
        notes += [InputError(*source.error).one_line for source in present if source.error]
        notes += [f"{source.name}: {note}" for source in present for note in source.notes]
        notes += [f"{name} is not a log" for name in others]
        return tuple(note.encode(errors="replace").decode() for note in notes[:_MAX_NOTES])

    @contextlib.contextmanager
    def _disk(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise CoveyError(
                f"can't keep parsed rows in {self._cache or 'memory'}: {error}",
                "Check the free disk space and permissions, then open the data again.",
            ) from None


def _settings(path: Path | None, job: Job) -> str:
    """Everything that stored rows depend on. If it changes, the store starts afresh."""
    later = ("window", "stride", "horizon", "held_out", "store_mb", "labels")
    keys = {key: getattr(job.data, key) for key in Data.__struct_fields__ if key not in later}
    root = ascii(str(path.absolute())) if path else None
    return msgspec.json.encode([root, target_of(job), bool(job.data.labels), keys]).decode()


def _bound(job: Job, store: Store) -> float:
    """`data.store_mb`, or less where a short stride would list too many windows for memory."""
    every_channel = target_of(job) == "none" and not job.data.target
    windows = _INDEX_BYTES // (20 + 4 * (len(job.data.channels) if every_channel else 1))
    return min(job.data.store_mb * 1e6, windows * job.data.step * store.dtype.itemsize)


def _summarise(train: Windows, held_out: int, job: Job) -> Summary:
    mean, std = (tuple(moment.tolist()) for moment in train.row_moments())
    if train.targets is None or not len(train) or target_of(job) in OPTIONAL:
        return Summary(len(train), held_out, mean, std)
    if train.classes:
        counts = np.bincount(train.targets, minlength=len(train.classes)).tolist()
        return Summary(
            len(train), held_out, mean, std, dict(zip(train.classes, counts, strict=True))
        )
    means = tuple(float(column.mean(dtype=np.float64)) for column in train.targets.T)
    spreads = tuple(float(column.astype(np.float64).std()) for column in train.targets.T)
    return Summary(len(train), held_out, mean, std, {}, means, spreads)
