"""Windows from log files as they grow and rotate. The caller owns the clock."""

import copy
import json
import math
from collections.abc import Iterator
from pathlib import Path

import msgspec

from covey.data.cutter import Cutter, WindowBatch
from covey.data.labels import sort_files
from covey.data.presence import Presence
from covey.data.sources import NOTHING_YET, Change, Source, agreed_order, find_changes
from covey.data.stream import Stream
from covey.errors import InputError
from covey.job.data import Data
from covey.logs.files import Stamp, folder_of, list_files
from covey.logs.reader import SAMPLE_ROWS

FORMAT = 1


class _State(msgspec.Struct):
    format: int
    settings: str
    sources: dict[int, Source] = {}
    cutters: dict[int, Cutter] = {}
    started: bool = False


class FileFollower:
    """Gives each window once, when the line that completes it is written.

    What the files hold at the first `poll` is history, and gives no window.
    Pass what `save` returned to go on after a restart.
    """

    def __init__(self, path: Path, data: Data, saved: bytes | None = None) -> None:
        self._path, self._data = path, data
        self._state = _State(FORMAT, repr((str(path.absolute()), data)))
        try:
            state = msgspec.convert(json.loads(saved or b""), _State, str_keys=True)
            if (state.format, state.settings) == (FORMAT, self._state.settings):
                self._state = state
        except (ValueError, msgspec.DecodeError):
            pass  # Nothing saved, or nothing usable: the files are history again.
        self._presence = Presence(data.channels)

    @property
    def notes(self) -> tuple[str, ...]:
        """Why any file is not being followed. A logger's new file has no rows for a moment."""
        errors = (InputError(*each.error) for each in self._state.sources.values() if each.error)
        return tuple(each.one_line for each in errors if not each.cause.endswith(NOTHING_YET))

    def poll(self, now: float) -> Iterator[WindowBatch]:
        """The windows completed since the last poll. Run it to its end before the next call."""
        state = self._state
        # Between a rotation's two steps, a followed file is not there.
        logs = sort_files(self._path, self._data)[0] if self._path.exists() else {}
        if not self._path.is_dir() and self._path.parent.is_dir():
            logs = self._rotated_copies() | logs
        changes, gone = find_changes(folder_of(self._path), logs, state.sources.values())
        for change in changes:
            yield from self._follow(change, now)
        for source in gone:
            state.sources.pop(source.id)
            state.cutters.pop(source.id, None)
        state.started = True

    def absent(self) -> tuple[str, ...]:
        """The channels that the newest rows lack. A logger that rests is no broken sensor."""
        return self._presence.absent_when_last_heard()

    def save(self) -> bytes:
        return json.dumps(msgspec.to_builtins(self._state)).encode()

    def _rotated_copies(self) -> dict[str, Stamp]:
        """A lone file's last lines may have been written just before it was renamed."""
        inodes = {source.stamp.inode for source in self._state.sources.values() if source.stamp}
        beside = list_files(self._path.parent, deep=False)
        return {name: stamp for name, stamp in beside.items() if stamp.inode in inodes}

    def _follow(self, change: Change, now: float) -> Iterator[WindowBatch]:
        state, path = self._state, folder_of(self._path) / change.name
        source = change.continues or Source(max(state.sources, default=0) + 1, change.name)
        state.sources[source.id], source.name = source, change.name
        if source.stamp == change.stamp:
            return
        source.stamp, source.error = change.stamp, None
        old = None if change.continues else change.replaces
        cutter = copy.copy(state.cutters.get(source.id, Cutter()))
        if source.saved is None:
            cutter = Cutter(quiet=max(cutter.quiet, cutter.rows))
        try:
            # A file saved again holds rows already given. Its dates say which; else all are.
            after = old.end if old and old.end is not None else -math.inf
            rewritten = old and old.end is None and old.fingerprint and old.fingerprint.starts(path)
            history = not state.started or bool(rewritten)
            stream = self._open(path, source, history)
            for rows in stream.read(to_end=False):
                if stream.clock and stream.clock.dated:
                    source.end = float(rows["time"].max())
                until = math.inf if history else after
                yield from cutter.cut(rows, self._data, str(path), stream.clock, until)
        except (InputError, OSError) as error:
            source.refuse(error, path)
            state.cutters.setdefault(source.id, Cutter()).quiet = max(cutter.quiet, cutter.rows)
            return
        # A few rows are too few to trust for a log's layout, so a young file is read afresh.
        rows_read = stream.log.place.rows
        source.saved = stream.saved if rows_read >= SAMPLE_ROWS else None
        source.fingerprint = stream.fingerprint if rows_read else None
        source.date_order = stream.clock.order if stream.clock else None
        state.cutters[source.id] = cutter
        if (resampler := stream.progress.resampler) and rows_read > source.readings:
            reported = stream.last_reported > source.readings
            self._presence.hear(reported, resampler, stream.clock is not None, now)
        source.readings = rows_read

    def _open(self, path: Path, source: Source, history: bool) -> Stream:
        stream = Stream(path, self._data, "none", source.saved)
        stream.log.order_hint = agreed_order(self._state.sources.values())
        if history:
            stream.log.skip_to_last_block()
        return stream
