"""Windows from a sensor topic as its payloads arrive. The caller owns the socket and the clock."""

import copy
import itertools
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from covey.data.columns import ColumnNames
from covey.data.cutter import WindowBatch, WindowCutter
from covey.data.payload_rows import PayloadRows
from covey.data.presence import ChannelPresence
from covey.data.republished import ReadingHistory
from covey.data.store import Payload
from covey.faults import Code, Fault
from covey.job.data import Aliases, Data

MAX_BACKLOG_BYTES = 8 << 20
_CHECKPOINT_BYTES = 1 << 18
_PAYLOADS_AT_ONCE = 1000
_FIRST_PAYLOADS = 500


class _Earlier(Payload):
    """A payload from before the feed began. It may start a window, but ends none."""


@dataclass
class _Checkpoint:
    """The feed's state at one moment, and the payloads that it read next."""

    reader: bytes
    history: ReadingHistory
    cutter: WindowCutter
    payloads: list[Payload]
    size: int = 0


class SensorFeed:
    """Gives each window once, when the payload that completes it arrives.

    It goes on from the `earlier` payloads, as if it had been there for those.

    It remembers the payloads since every channel last had a reading. If one was renamed, they are
    read again when `use_aliases` gives the new name, so their windows come late but do come.
    """

    def __init__(self, data: Data, earlier: Iterable[Payload] = ()) -> None:
        self._data = data
        self._aliases: Aliases = {}
        self._history, self._cutter = ReadingHistory(), WindowCutter()
        self._reader = PayloadRows(ColumnNames(data), "none", history=self._history)
        self._presence = ChannelPresence(data.channels)
        self._backlog: deque[_Checkpoint] = deque()
        self._unheard = np.ones(len(data.channels), bool)
        self._unread: deque[Payload] = deque(
            _Earlier(p.topic, p.content, p.arrived) for p in earlier
        )
        self._given = self._given_before = 0
        self._arrived, self._pause = -math.inf, 0.0

    @property
    def notes(self) -> tuple[str, ...]:
        """Payloads that were dropped, counted by reason."""
        return self._reader.notes

    @property
    def reasons(self) -> list[str]:
        """The `notes` without their counts and examples."""
        return self._reader.reasons

    @property
    def behind(self) -> bool:
        """Whether `push` has more to give, even with no new payload."""
        return bool(self._unread)

    def use_aliases(self, aliases: Aliases) -> None:
        """Further names for the columns, which are tried after those in `data`."""
        if aliases != self._aliases:
            self._aliases = aliases
            self._rewind()

    def _rewind(self) -> None:
        saved = self._reader.save()
        if self._backlog:
            start = self._backlog[0]
            saved, self._history, self._cutter = start.reader, start.history, start.cutter
            earlier = [payload for point in self._backlog for payload in point.payloads]
            self._unread, self._backlog = deque([*earlier, *self._unread]), deque()
        names = ColumnNames(self._data, self._aliases)
        self._reader = PayloadRows(names, "none", saved, self._history)
        self._given_before = self._given

    def push(self, messages: Iterable[tuple[str, bytes]], now: float) -> list[WindowBatch]:
        """The windows that these (topic, payload) pairs complete. Bad ones go to `notes`.

        `now` is seconds since 1970. It times the payloads that carry no time of their own.
        """
        payloads = [Payload(topic, content, now) for topic, content in messages]
        if payloads and now > self._arrived:
            self._pause = now - self._arrived if self._arrived > -math.inf else 0
            self._arrived = now
        self._unread += payloads
        gap, most = self._first_gap, _PAYLOADS_AT_ONCE + len(payloads)
        batches = self._read_on(most, now)
        if gap and self._first_gap not in (None, gap):
            # A log's first rows are cut by what all of them show of its pace, so these are too.
            self._rewind()
            batches = self._read_on(most, now)
        self._given = max([self._given, *(int(batch.rows[-1]) for batch in batches)])
        return batches

    def absent(self) -> tuple[str, ...]:
        """The channels that have gone silent while others go on."""
        return self._presence.absent_when_last_heard()

    def idle(self, now: float) -> bool:
        """Whether nothing at all arrives, as from a machine that is switched off."""
        silent = len(self._presence.absent(now)) == len(self._data.channels)
        return silent and not self._arriving(now)

    def stopped(self, now: float) -> Fault | None:
        """Why the payloads that arrive give no window. None if they do, or none arrive."""
        if self.behind or not self._arriving(now):
            return None
        resampler = self._reader.progress.resampler
        if resampler and resampler.rate and resampler.rate.is_too_slow:
            return Fault(Code.TOO_SLOW)
        if not (absent := self._presence.absent(now)):
            return self._cutter.fault(self._data)
        if self._reader.untimed:
            return Fault(Code.UNREADABLE_TIME)
        return Fault(Code.ONLY_HISTORY) if self._reader.old else Fault(Code.LACKS_COLUMN, absent)

    @property
    def _first_gap(self) -> float | None:
        progress = self._reader.progress
        young = progress.payloads <= _FIRST_PAYLOADS
        return progress.resampler.gap if progress.resampler and young else None

    def _read_on(self, most: int, now: float) -> list[WindowBatch]:
        payloads = [self._unread.popleft() for _ in range(min(most, len(self._unread)))]
        runs = itertools.groupby(payloads, type)
        return [batch for kind, run in runs for batch in self._read([*run], kind is Payload, now)]

    def _arriving(self, now: float) -> bool:
        return now - self._arrived <= max(self._presence.usual_silence, 5 * self._pause)

    def _read(self, payloads: list[Payload], live: bool, now: float) -> list[WindowBatch]:
        reader, backlog = self._reader, self._backlog
        if not backlog or backlog[-1].size >= _CHECKPOINT_BYTES:
            states = reader.save(), self._history.copy(), copy.deepcopy(self._cutter)
            backlog.append(_Checkpoint(*states, []))
        backlog[-1].payloads += payloads
        backlog[-1].size += sum(payload.memory_bytes for payload in payloads)
        batches: list[WindowBatch] = []
        after = self._given_before if live else math.inf
        for rows in reader.read(payloads):
            topic = reader.topics[int(rows["group"][0])]
            batches += self._cutter.cut(rows, reader.names, topic, reader.clock, after_row=after)
        if live and reader.reported.any() and (resampler := reader.progress.resampler):
            self._presence.hear(reader.reported, resampler, True, now)
        self._unheard &= ~reader.reported
        if not self._unheard.any():
            self._unheard[:], self._backlog = True, deque([backlog[-1]])
        while sum(each.size for each in self._backlog) > MAX_BACKLOG_BYTES:
            self._backlog.popleft()
        return batches
