"""A device's windows, split into those to train on and those held out."""

import contextlib
import dataclasses
import math
import sqlite3
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from covey.conventions import Conventions, agree
from covey.data.archive import DeviceLogs, LogArchive
from covey.data.cache import RowCache, cached_row_type
from covey.data.chunk_classes import classes_of_chunks
from covey.data.disk import READ_ERRORS, DroppedRows, disk_error, is_damage
from covey.data.index import build_index, read_parts, split
from covey.data.intake import RowIntake
from covey.data.labels import DeviceFiles, sort_files
from covey.data.life_events import TopicEvents, read_events
from covey.data.lives import lives_of
from covey.data.losses import Losses
from covey.data.places import RowPlaces, places_of
from covey.data.rows import OPTIONAL, ExampleSpec, window_ends
from covey.data.side_labels import DeviceLabels
from covey.data.sources import STRAY, TOPIC, most_telling
from covey.data.splice import Part, Splicer
from covey.data.store import open_store
from covey.data.view import Windows
from covey.errors import CoveyError, InputError
from covey.faults import Code, Fault
from covey.job.data import Data, aliases_of
from covey.logs.files import natural_order
from covey.logs.names import listed
from covey.profile import Summary
from covey.wire.labels import LabelRange

_MEMORY_BYTES = 2 << 20
"""A cache with no more values than this also keeps them in memory."""
_INDEX_BYTES = 12 << 20
_MAX_NOTES = 100
_FAULTY = "rows from a faulty sensor are stored, but are trained on only if they have labels"


class FileUse(NamedTuple):
    """What one file on disk gave."""

    name: str
    windows: int
    error: InputError | None


class Dataset:
    """One revision's view of a device's readings, as windows. It is empty until a `refresh`.

    `path` is None on a device that has only a sensor topic. Several datasets may be open on one
    `cache` folder, if one thread refreshes them all; none disturbs another's windows.
    """

    train: Windows
    held_out: Windows
    notes: tuple[str, ...] = ()
    """Files and lines that were left out, and why."""
    events: Mapping[str, Counter[int]] = {}
    """For each class in the logs, how many of its events have each number of rows."""
    windowless: tuple[str, ...] = ()
    """The classes whose events are all shorter than a window."""
    conventions = Conventions()
    dropped = DroppedRows()
    notices: tuple[Fault, ...] = ()
    """What the fleet is told of `notes`."""
    _summary: Summary | None = None
    _given: tuple[LabelRange, ...] = ()

    def __init__(
        self,
        path: Path | None,
        spec: ExampleSpec,
        cache: Path | None = None,
        held_out: float | None = None,
    ) -> None:
        self._path, self._spec, self._cache, data = path, spec, cache, spec.data
        self._share = data.held_out if held_out is None else held_out
        self._labels = DeviceLabels(path or Path(), data, read_events if spec.life else None)
        self._logs, self._losses = DeviceLogs(), Losses()
        if cache:
            self._logs = LogArchive(store := open_store(cache), data.store_mb * 1e6)
            if data.target:
                store.expect_labels([data.target, *aliases_of(data.aliases, data.target)])
        self._events = TopicEvents(self._logs.store if spec.life else None, data)
        self._open_view()

    def _open_view(self) -> None:
        spec, data, cache = self._spec, self._spec.data, self._cache
        views, settings = (cache / "views", _settings(data, spec)) if cache else (None, "")
        try:
            self._rows = RowCache(views, settings, len(data.channels), spec.span)
        except (sqlite3.Error, OSError) as error:
            raise disk_error(cache, error) from None
        if path := self._rows.started_afresh:
            text = f"{path} was damaged. It is only a cache, and is built again from the readings."
            self._losses.add("view", Code.FILE_REBUILT, text)
        bound = _bound(spec) if cache else math.inf
        self._intake = RowIntake(self._rows, data, spec.target, self._labels, bound)
        self._splicer = Splicer(self._rows, self._labels, data)
        self._adopt([])
        self._listed = -1, -1, -1
        """The versions of the rows and of the labels that the windows were listed from."""

    def refresh(self) -> bool:
        """Take in whatever is new. Returns whether the windows changed."""
        data, digest = self._spec.data, self._digest
        files = (
            sort_files(self._path, data, self._cache) if self._path else DeviceFiles({}, {}, [], {})
        )
        if self._logs.store:
            self._logs.store.verify()
        losses = self.losses
        try:
            self._catch_up(files)
        except CoveyError:
            if not self._rows.damaged and self.losses == losses:
                raise
            self._catch_up(files)  # With a new view, or with the store that was salvaged.
        removed = self._logs.store.dropped if self._logs.store else DroppedRows()
        unused = sum(source.dropped for source in self._rows.sources.values())
        self.dropped = msgspec.structs.replace(removed, unused=unused)
        self.notes, self.notices = self._collect_notes(files.others), self._collect_notices()
        sources = [source for source in self._rows.sources.values() if source.rows]
        self.conventions = agree([s.conventions for s in sources], [s.rows for s in sources])
        return self._digest != digest

    @property
    def losses(self) -> tuple[Fault, ...]:
        """What damage to the store or a cache has cost, even if there is nothing to train on."""
        return (self._logs.store.losses.faults if self._logs.store else ()) + self._losses.faults

    def give_labels(self, ranges: tuple[LabelRange, ...]) -> None:
        """Those from the centre, which count from the next `refresh`."""
        if ranges != self._given:
            self._given = ranges
            self._labels.given.give(ranges)

    def check(self) -> None:
        """Raise `InputError` if its labels are ambiguous, or there is nothing to train on."""
        self._labels.on_disk.check(self._rows.sources.values())
        for error in self._labels.on_disk.errors.values() if self._spec.life else ():
            raise error  # Without its events, every unit would seem not to have failed.
        if len(self.train):
            return
        self._labels.given.check(self._rows.sources.values())
        spec, data, place = self._spec, self._spec.data, self._path or "the sensor topic"
        sources = self._rows.sources.values()
        dropped = next((s.notes for s in reversed(sources) if s.name == TOPIC), [])
        if self._path is None and (dropped or not self._longest):
            why = dropped[0] if dropped else "it has not yet had readings for every channel"
            raise InputError(
                f"the sensor topic gives no window: {why}",
                "Publish JSON objects whose keys are the job's channels.",
            )
        # A log that has gone is still in the store, and may be all that the device has.
        blamed = [source for source in sources if source.error and source.present] or sources
        errors = [InputError(*source.error) for source in blamed if source.error]
        if not self._longest:
            if errors:
                raise most_telling(errors)
            notes = f" {self.notes[0]}." if self.notes else ""
            raise InputError(
                f"{place} has no logs with readings for every channel",
                f"Check that it is where this device's logs are written.{notes}",
            )
        if self._absurd and self._longest < spec.span:
            raise InputError(
                f'{place} has absurd readings of "{self._absurd.names[0]}" in every window',
                "Check the sensor, or list its error code in data.missing.",
            )
        if not self._labelled and spec.target in ("class", "number"):
            for error in self._labels.on_disk.errors.values():
                raise error
            key, value = ("labels", data.labels) if data.labels else ("target", data.target)
            raise InputError(
                f'{place} has no labelled rows (data.{key} = "{value or ""}")',
                'Add labels, or learn without them: model.task = "anomaly" or "forecast".',
            )
        if self._longest >= spec.span:
            raise InputError(
                f"{place} has no window whose last row has a value for "
                f'"{data.target or data.labels}"',
                "Set data.stride = 1, so that every such row ends a window.",
            )
        ends = "a gap in time, a missing channel, or a change of " + (
            "label or group" if spec.target == "class" else "group"
        )
        lost = [note for s in sources for note in s.notes if note.startswith("dropped")]
        raise InputError(
            f"{place} has no usable window: its longest recording has {self._longest:,} rows, "
            f"and a window needs {spec.span:,}",
            f"A recording ends at {ends}. Lower data.window, or raise data.gap."
            + "".join(f" It {note}." for note in lost[:1]),
        )

    def summary(self) -> Summary:
        if self._summary is None:
            self._summary = summarise(self.train, len(self.held_out), self._spec)
        return self._summary

    def files(self) -> list[FileUse]:
        """Each log on disk that is not just a copy, and each side file that could not be read."""
        owners = [part.stretch.piece.source for part in self._parts]
        ends = np.cumsum([part.stretch.rows for part in self._parts])
        homes = ends.searchsorted(
            np.concatenate([self.train.starts, self.held_out.starts]), "right"
        )
        counts, sizes = Counter(owners[at] for at in homes.tolist()), Counter[int]()
        for part in self._parts:
            sizes[part.stretch.piece.source] += part.stretch.rows
        logs = [
            FileUse(source.name, counts[source.id], source.error and InputError(*source.error))
            for source in self._rows.sources.values()
            if source.present and source.name != TOPIC
            if source.error or counts[source.id] or sizes[source.id] == source.rows
        ]
        return logs + [FileUse(name, 0, each) for name, each in self._labels.on_disk.errors.items()]

    def rows(self) -> Iterator[np.ndarray]:
        """Every row once, labelled or not, in batches of records with a `time` and `values`."""
        return (self._rows.read(*part.stretch) for part in self._parts)

    def times(self, positions: np.ndarray) -> np.ndarray:
        """The times of rows, by their positions in the windows' table."""
        times, base = np.zeros(positions.shape), 0
        for rows in self.rows():
            inside = (base <= positions) & (positions < base + len(rows))
            times[inside], base = rows["time"][positions[inside] - base], base + len(rows)
        return times

    def unlabelled(self) -> Windows:
        """Windows that share no row with each other, or with any that has a target."""
        size, starts, base, run = self._spec.data.window, [np.zeros(0, np.int64)], 0, 0
        for _, rows in read_parts(self._rows, self._parts):
            ends, counts = window_ends(rows["first"], run, size, size)
            starts.append(base + ends - (size - 1))
            base, run = base + len(rows), int(counts[-1])
        every = Windows(self.train.table, np.concatenate(starts), size, (), None)
        taken = np.r_[np.sort(np.r_[self.train.starts, self.held_out.starts]), np.inf]
        following = taken[np.searchsorted(taken, every.starts - size, "right")]
        return every.subset(following >= every.starts + size)

    def close(self) -> None:
        """Release its cache and its hold on the store. Other datasets stay open."""
        self._rows.close()
        self._logs = DeviceLogs()

    def _catch_up(self, files: DeviceFiles) -> None:
        if self._rows.damaged:
            self._rows.close()
            self._open_view()
        try:
            self._take_in(files)
        except (sqlite3.Error, OSError, CoveyError) as error:
            self._rows.damaged |= isinstance(error, sqlite3.Error) and is_damage(error)
            # Rows may have moved, so the windows are listed again from those that were committed.
            with contextlib.suppress(*READ_ERRORS, CoveyError):
                self._rows.reload()
                self._list_windows()
            raise (
                error if isinstance(error, CoveyError) else disk_error(self._cache, error)
            ) from None
        self._list_windows()

    def _take_in(self, files: DeviceFiles) -> None:
        logs, intake, labels = self._logs, self._intake, self._labels
        if self._path:
            logs.track(self._path, files.logs | files.sides)
        labels.load(files.sides, logs, intake.date_order)
        intake.catch_up(logs)
        labels.load(files.sides, logs, intake.date_order)  # A new log may have shown the order.
        self._events.catch_up()
        # Logs are copied after they are read, so that a full store knows its rare classes.
        logs.keep(classes_of_chunks(self._rows, labels, logs.sources(), self._spec.data))

    def _list_windows(self) -> None:
        if self._listed != (
            versions := (self._rows.version, self._labels.version, len(self._events.found))
        ):
            self._adopt(self._splicer.parts())
            self._listed = versions

    def _adopt(self, parts: list[Part]) -> None:
        memory = _MEMORY_BYTES if self._cache else math.inf
        index = build_index(self._rows, parts, self._labels, self._spec, memory)
        self._parts, spec, windows, sources = parts, self._spec, index.windows, index.sources
        self._life_notes, self._events_left_out, digest = list[str](), 0, index.digest
        if spec.calendar:
            windows = dataclasses.replace(windows, times=self._places(windows).times)
        if spec.life:
            given = [*self._labels.ranges, *self._events.found]
            shared = bool(self._path and self._path.is_file())
            lives = lives_of(windows, self._places(windows), given, spec.data, spec.life, shared)
            windows, sources = lives.windows.subset(lives.kept), sources[lives.kept]
            self._life_notes, self._events_left_out = lives.notes, lives.left_out
            digest = zlib.crc32(np.asarray(windows.targets).tobytes(), digest)
        self.train, self.held_out = split(windows, sources, spec, self._share)
        self._longest, self._labelled, self._digest = index.longest, index.labelled, digest
        self._summary = None
        self.events, self._faulty, self._absurd = index.events, index.faulty, index.absurd
        self.windowless = tuple(sorted(set(index.events) - set(index.windows.classes)))

    def _places(self, windows: Windows) -> RowPlaces:
        ends = windows.starts + windows.window - 1
        return places_of(ends, self._rows, self._parts, self._spec.data)

    def groups(self) -> dict[str, Windows]:
        """The training windows of each value of `data.group`, or of each life, in their order."""
        windows, names = self.train, self._intake.group_names
        codes = self._places(windows).units if windows.groups is None else windows.groups
        found, firsts = np.unique(codes, return_index=True)
        ordered = enumerate(found[np.argsort(firsts)].tolist(), 1)
        return {names.get(x) or str(at): windows.subset(codes == x) for at, x in ordered}

    def _windowless_note(self) -> str:
        longest = max(max(self.events[name]) for name in self.windowless)
        return (
            f"no window is labelled {listed(self.windowless)}, so that is neither learned nor "
            f"scored: it lasts {longest:,} row(s) at most, and data.window is {self._spec.span:,}"
        )

    def _collect_notices(self) -> tuple[Fault, ...]:
        sources = self._rows.sources.values()
        topic = [s for s in sources if s.name == TOPIC and not s.part_of]
        current = [s for s in sources if s.present and s.name != TOPIC] + topic[-1:]
        counts = {
            Code.STORE_FULL: self.dropped.removed,
            Code.LABELS_DROPPED: self.dropped.labelled,
            Code.ROWS_UNUSED: self.dropped.unused,
            Code.FILES_SKIPPED: sum(
                not s.error[0].endswith(STRAY) for s in sources if s.error and s.present
            ),
            Code.EVENTS_LEFT_OUT: self._events_left_out,
            Code.LINES_SKIPPED: sum(source.skipped for source in current),
        }
        notices = [Fault(code, count=count) for code, count in counts.items() if count]
        notices += filter(None, [self._absurd])
        try:
            self._labels.given.check(sources)
        except InputError:  # A mistake at the centre must not end the device's training.
            notices.append(Fault(Code.LABELS_UNPLACED))
        return tuple(notices)

    def _collect_notes(self, others: list[str]) -> tuple[str, ...]:
        noted = (source for source in self._rows.sources.values() if source.error or source.notes)
        present = [source for source in noted if source.present and source.name != TOPIC]
        present.sort(key=lambda source: natural_order(source.name))
        notes = [self._windowless_note()] if self.windowless else []
        notes += filter(None, [*self._life_notes, self.dropped.text])
        notes += [_FAULTY] * bool(self._faulty) + [str(self._absurd)] * bool(self._absurd)
        notes += [
            *(each.detail for each in self.losses if each.detail),
            *self._logs.notes,
            *(error.one_line for error in self._labels.on_disk.errors.values()),
        ]
        notes += [InputError(*source.error).one_line for source in present if source.error]
        notes += [f"{source.name}: {note}" for source in present for note in source.notes]
        topic = (s for s in self._rows.sources.values() if s.name == TOPIC)
        notes += dict.fromkeys(f"the sensor topic: {note}" for each in topic for note in each.notes)
        notes += [f"{name} is not a log" for name in others]
        return tuple(note.encode(errors="replace").decode() for note in notes[:_MAX_NOTES])


def _settings(data: Data, spec: ExampleSpec) -> str:
    """Everything that cached rows depend on. The rest is applied when windows are listed."""
    later = ("window", "stride", "horizon", "held_out", "store_mb", "labels")
    keys = {key: getattr(data, key) for key in Data.__struct_fields__ if key not in later}
    # A cache never takes back the rows that it had no room for, so its bound is a setting too.
    return msgspec.json.encode([spec.target, bool(data.labels), keys, _bound(spec)]).decode()


def _bound(spec: ExampleSpec) -> float:
    """`data.store_mb`, or less where a short stride would list too many windows for memory."""
    data = spec.data
    every_channel = spec.target == "none" and not data.target
    windows = _INDEX_BYTES // (20 + 4 * spec.steps * (len(data.channels) if every_channel else 1))
    row_bytes = cached_row_type(len(data.channels)).itemsize
    return min(data.store_mb * 1e6, windows * data.step * row_bytes)


def summarise(
    train: Windows, held_out: int, spec: ExampleSpec, moments: Iterable[np.ndarray] | None = None
) -> Summary:
    usual = train
    if spec.target == "flag" and train.targets is not None:  # A fault must not widen normal.
        marked = np.nan_to_num(train.targets[:, 0]) != 0
        usual = train.subset(~marked | marked.all())
    mean, std = (tuple(moment.tolist()) for moment in moments or usual.row_moments())
    if train.targets is None or not len(train) or spec.target in OPTIONAL:
        return Summary(len(train), held_out, mean, std)
    if train.classes:
        counts = np.bincount(train.targets, minlength=len(train.classes)).tolist()
        return Summary(
            len(train), held_out, mean, std, dict(zip(train.classes, counts, strict=True))
        )
    means = tuple(float(column.mean(dtype=np.float64)) for column in train.targets.T)
    spreads = tuple(float(column.astype(np.float64).std()) for column in train.targets.T)
    return Summary(len(train), held_out, mean, std, {}, means, spreads)
