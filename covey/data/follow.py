"""Windows from log files as they grow and rotate. The caller owns the clock."""

import contextlib
import copy
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from covey.data.columns import ColumnNames
from covey.data.continuation import LogStart
from covey.data.cutter import WindowBatch, WindowCutter
from covey.data.disk import from_json, to_json
from covey.data.joining import Neighbours
from covey.data.labels import holds_ranges, sort_files
from covey.data.log_rows import LogRows
from covey.data.presence import ChannelPresence
from covey.data.republished import RowHistory
from covey.data.sources import (
    NOTHING_YET,
    FileChange,
    TrackedFile,
    find_changes,
    only_order,
    unreadable,
)
from covey.errors import InputError
from covey.faults import Code, Fault
from covey.job.data import Aliases, Data
from covey.logs.files import Fingerprint, Stamp, folder_of, is_copy
from covey.logs.reader import SAMPLE_ROWS
from covey.logs.rotation import rotated_since, series_of

FORMAT = 3
_LACKING_ROWS = 16
"""A log lacks a channel once this many of its newest rows do."""
_HEADINGS_KEPT = 64
_HISTORY = -1
"""As an `after_row`: all that the file holds when it is next read."""


class FollowedLog(TrackedFile):
    """How far a log has been followed, and which of its windows have been given."""

    saved: bytes | None = None
    """The reader's progress."""
    readings: int = 0
    end: float | None = None
    """The newest time, in a log with dates."""
    date_order: str | None = None
    header_bytes: int = 0
    given: int = 0
    """The last row whose window, if it ends one, has been given or is history."""
    after_row: int = 0
    after_time: float | None = None
    """With `after_row`: where the windows start that are new, in a file that is read again."""
    error: tuple[str, str] | None = None
    trouble: Fault | None = None
    """Why its newest rows give no window."""
    has_channels: bool = False
    incomplete: bool = False
    """Whether its newest row lacks a channel, which a new alias may find."""
    retry: bool = False
    partners: list[str] = []
    """The logs that are joined to it."""
    joined: bool = False
    """Whether it is another's partner, and so gives no window of its own."""


class _FollowerState(msgspec.Struct):
    """What a follower saves."""

    format: int
    settings: str
    sources: dict[int, FollowedLog] = {}
    cutters: dict[int, WindowCutter] = {}
    started: bool = False
    aliases: dict[str, str | tuple[str, ...]] = {}
    headings: dict[str, str] = {}
    """The last of each log, which goes on with none after `copytruncate`. The newest is last."""
    path: str = ""

    def under(self, settings: str) -> "_FollowerState":
        """The same place in each log, which is read again from its start when it next grows."""
        for source in self.sources.values():
            source.saved, source.after_row = None, source.given
            source.retry |= bool(source.trouble)
        return msgspec.structs.replace(self, settings=settings, cutters={})


class FileFollower:
    """Gives each window once, when the line that completes it is written.

    What the files hold at the first `poll` is history, and gives no window.
    Pass what `save` returned to go on after a restart, or with other settings.
    """

    def __init__(self, path: Path, data: Data, saved: bytes | None = None) -> None:
        self._path, self._data = path, data
        settings = repr((str(path.absolute()), msgspec.structs.replace(data, aliases={})))
        self._state = _FollowerState(FORMAT, settings, path=str(path.absolute()))
        # With nothing saved, or nothing usable, the files are history again.
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            state = from_json(saved or b"", _FollowerState)
            self._state.headings = state.headings
            if (state.format, state.settings) == (FORMAT, settings):
                self._state = msgspec.structs.replace(state, path=self._state.path)
            elif (state.format, state.path) == (FORMAT, self._state.path):
                self._state = state.under(settings)
        self._aliases, self._history = self._state.aliases, RowHistory()
        self._presence, self._rows_at = ChannelPresence(data.channels), -math.inf

    @property
    def notes(self) -> tuple[str, ...]:
        """Why any file is not being followed."""
        sources = self._state.sources.values()
        return tuple(InputError(*each.error).one_line for each in sources if each.error)

    def use_aliases(self, aliases: Aliases) -> None:
        """Further names for the columns, tried after those in `data` from the next `poll` on."""
        self._aliases = dict(aliases)

    def poll(self, now: float) -> Iterator[WindowBatch]:
        """The windows completed since the last poll. Run it to its end before the next call."""
        state = self._state
        if state.aliases != self._aliases:
            state.aliases = self._aliases
            for source in state.sources.values():
                source.retry |= bool(source.trouble) or source.incomplete
        # Between a rotation's two steps, a followed file is not there.
        logs = sort_files(self._path, self._data).logs if self._path.exists() else {}
        if not self._path.is_dir() and self._path.parent.is_dir():
            logs = self._rotated_copies() | logs
        found = find_changes(folder_of(self._path), logs, state.sources.values())
        due = list(filter(None, map(self._match, found.changed)))
        for source in found.gone:
            state.sources.pop(source.id)
            state.cutters.pop(source.id, None)
        changed = {each.name for each in due}
        # The channels that a log lacks may be in one that has just had its first rows.
        young = any(not each.readings and not each.error for each in due)
        waiting = [
            each
            for each in state.sources.values()
            if each.retry or changed.intersection(each.partners) or (young and _is_partial(each))
            if each not in due
        ]
        beside = Neighbours.on_disk(folder_of(self._path), "", logs)
        for source in (*waiting, *due):
            yield from self._follow(source, replace(beside, own=source.name), now)
        state.started = True

    def absent(self) -> tuple[str, ...]:
        """The channels that the newest rows lack. A logger that rests is no broken sensor."""
        return self._presence.absent_when_last_heard()

    def stopped(self, now: float) -> Fault | None:
        """Why the log that was written last gives no window, unless another still gives them."""
        sources = [source for source in self._state.sources.values() if not source.joined]
        sound = {_series(s.name): s for s in sources if s.readings and not s.trouble}
        # Beside logs that can be read, a file with another name and none of the channels is no log.
        logs = [
            source
            for source in sources
            if source.trouble or source.readings
            if not sound or source.has_channels or _series(source.name) in sound
        ]
        if not logs:
            return None
        *older, newest = sorted(
            logs, key=lambda s: (s.stamp.modified if s.stamp else math.inf, s.id)
        )
        if newest.trouble:
            others_go_on = sound and now - self._rows_at < self._presence.usual_silence
            return None if others_go_on else newest.trouble
        cutters, earlier = self._state.cutters, 0
        cutter = own = cutters.get(newest.id, WindowCutter())
        while older and not cutter.windows:
            cutter = cutters.get(older.pop().id, WindowCutter())
            earlier += cutter.since_window
        return own.fault(self._data, earlier)

    def save(self) -> bytes:
        return to_json(self._state).encode()

    def _rotated_copies(self) -> dict[str, Stamp]:
        """A lone file's last lines may have been written just before it was rotated."""
        seen = [source.stamp for source in self._state.sources.values() if source.stamp]
        return rotated_since(self._path, seen)

    def _match(self, change: FileChange[FollowedLog]) -> FollowedLog | None:
        """The file's source, or None if only its name has changed."""
        state, path = self._state, folder_of(self._path) / change.name
        source = change.continues or FollowedLog(max(state.sources, default=0) + 1, change.name)
        state.sources[source.id], source.name = source, change.name
        if source.stamp == change.stamp:
            return None
        source.stamp = change.stamp
        if state.started and not change.continues and self._is_copy(source):
            source.after_row = _HISTORY
            return source
        # A file saved again holds rows already given. Its dates say which, or else its content.
        if (old := change.replaces) and not change.continues:
            source.after_time = old.after_time if old.end is None else old.end
            with contextlib.suppress(OSError):
                if old.end is None and old.fingerprint and old.fingerprint.starts(path):
                    source.after_row = _HISTORY if old.readings else old.given
                elif old.end is None and _has_new_header(old, path):
                    source.after_row = old.given
        return source

    def _is_copy(self, new: FollowedLog) -> bool:
        """Whether a followed file holds all of it, as one does before `copytruncate` empties it."""
        folder = folder_of(self._path)
        others = (each for each in self._state.sources.values() if each.name != new.name)
        return any(is_copy(folder / new.name, folder / each.name) for each in others)

    def _follow(self, source: FollowedLog, beside: Neighbours, now: float) -> Iterator[WindowBatch]:
        state, path = self._state, folder_of(self._path) / source.name
        history = not state.started or source.after_row == _HISTORY
        if source.retry:
            source.saved, source.after_row, source.readings = None, source.given, 0
            state.cutters.pop(source.id, None)
        source.error, source.trouble, source.retry, reader = None, None, False, None
        cutter = copy.deepcopy(state.cutters.get(source.id, WindowCutter()))
        after = math.inf if history else source.after_time or -math.inf
        try:
            names, series = ColumnNames(self._data, state.aliases), series_of(source.name)
            heading = state.headings.get(series, "")
            reader = LogRows(path, names, "none", source.saved, heading, beside)
            if heading := reader.progress.heading:
                others = [item for item in state.headings.items() if item[0] != series]
                state.headings = dict([*others, (series, heading)][-_HEADINGS_KEPT:])
            reader.log.order_hint = only_order(each.date_order for each in state.sources.values())
            if not reader.resumed:
                cutter = WindowCutter().skip_past(cutter)
                source.after_row = source.readings if source.saved else source.after_row
            if history:
                reader.skip_to_last_block()
            starting = not reader.resumed
            for rows in reader.read(to_end=False):
                clock, last = reader.clock, int(rows["row"].max())
                if starting and clock and clock.dated:
                    self._go_on(source.name, cutter, rows)
                starting = False
                if last > source.given and not history:
                    self._rows_at = now
                source.end = float(rows["time"].max()) if clock and clock.dated else None
                source.given = max(source.given, last)
                known = self._history.has(rows) if clock and clock.dated else None
                yield from cutter.cut(rows, names, str(path), clock, after, source.after_row, known)
            self._advance(source, reader, now)
            state.cutters[source.id] = cutter
        except (InputError, OSError) as error:
            self._refuse(source, error, reader)
            state.cutters.setdefault(source.id, WindowCutter()).skip_past(cutter)
        if history:
            source.given = source.after_row = reader.log.place.rows if reader else 0
        source.given = max(source.given, source.after_row)
        source.has_channels = bool(reader and reader.progress.selection.found)
        if source.trouble and holds_ranges(path, self._data):
            source.error, source.trouble, source.readings = None, None, 0

    def _go_on(self, name: str, cutter: WindowCutter, rows: np.ndarray) -> None:
        start, cutters = LogStart.of(name, rows["time"], self._data), self._state.cutters
        for other in self._state.sources.values():
            if start.follows(other.name, other.end or 0) and (before := cutters.get(other.id)):
                cutter.go_on_from(before, rows)

    def _advance(self, source: FollowedLog, reader: LogRows, now: float) -> None:
        progress, place, path = reader.progress, reader.log.place, reader.log.path
        # A few rows are too few to trust for a log's layout, so a young file is read afresh.
        source.saved = reader.saved if place.rows >= SAMPLE_ROWS else None
        size = source.stamp.size if source.stamp else 0
        offset = place.offset or min(4096, max(1, size - 16))
        source.fingerprint = Fingerprint.of(path, offset) if place.rows else None
        source.header_bytes = source.header_bytes or _header_bytes(path) if place.rows else 0
        source.partners, source.joined = reader.partners, bool(progress.lead)
        source.date_order = reader.clock.order if reader.clock else None
        if (resampler := progress.resampler) and progress.last_reported:
            last = np.array(progress.last_reported)
            silent = place.rows - last >= _LACKING_ROWS
            lacking = silent & (np.isnan(resampler.held) | silent.all())
            names = [name for name, lost in zip(self._data.channels, lacking, strict=True) if lost]
            source.trouble = Fault(Code.LACKS_COLUMN, tuple(names)) if names else None
            if resampler.rate and resampler.rate.is_too_slow:
                source.trouble = Fault(Code.TOO_SLOW)
            source.incomplete = not progress.selection.long and bool((last < place.rows).any())
            if place.rows > source.readings and progress.selection.found:
                self._presence.hear(last > source.readings, resampler, bool(reader.clock), now)
        source.readings = place.rows
        if source.end is not None and source.end > (source.after_time or math.inf):
            source.after_time, source.after_row = None, 0

    def _refuse(
        self, source: FollowedLog, error: InputError | OSError, reader: LogRows | None
    ) -> None:
        path = folder_of(self._path) / source.name
        if isinstance(error, OSError):
            # Mending a file's permissions does not change its stamp, so keep none.
            source.stamp, error = None, unreadable(path, error)
        elif error.cause.endswith(NOTHING_YET):
            return  # A logger's new file has no rows for a moment.
        elif source.stamp and not source.fingerprint:
            with contextlib.suppress(OSError):
                source.fingerprint = Fingerprint.of(path, source.stamp.size)
                source.header_bytes = _header_bytes(path)
        choice = reader.progress.selection if reader else None
        lacking = tuple(choice.lacking(self._data)) if choice and choice.offered else ()
        source.error = error.cause, error.fix
        source.trouble = Fault(Code.LACKS_COLUMN if lacking else Code.UNREADABLE_LOG, lacking)


def _is_partial(source: FollowedLog) -> bool:
    return source.has_channels and source.error is not None


def _series(name: str) -> str:
    """What the names of one logger's files share: "pump-" of pump-07.csv and pump-08.csv.1."""
    return re.sub(r"\d+", "", name.rpartition("/")[2].partition(".")[0])


def _header_bytes(path: Path) -> int:
    with path.open("rb") as file:
        return len(file.readline(1 << 16))


def _has_new_header(old: FollowedLog, path: Path) -> bool:
    """Whether the file holds the old one's last rows, in their place under another first line."""
    if old.fingerprint is None:
        return False
    offset = old.fingerprint.offset + _header_bytes(path) - old.header_bytes
    return offset > 0 and Fingerprint.of(path, offset).end == old.fingerprint.end
