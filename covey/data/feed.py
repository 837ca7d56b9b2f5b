"""Windows from a sensor topic as its payloads arrive. The caller owns the socket and the clock."""

import copy
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from covey.data.columns import ColumnNames
from covey.data.payload_rows import PayloadRows
from covey.data.presence import UNREADABLE_TIME, ChannelPresence, lacks
from covey.data.store import Payload
from covey.data.view import WindowBatch, WindowCutter
from covey.job.data import Aliases, Data

MAX_BACKLOG_BYTES = 8 << 20
_CHECKPOINT_BYTES = 1 << 18
_PAYLOADS_AT_ONCE = 1000


@dataclass
class _Checkpoint:
    """The feed's state at one moment, and the payloads that it read next."""

    reader: bytes
    cutter: WindowCutter
    payloads: list[Payload]
    size: int


class SensorFeed:
    """Gives each window once, when the payload that completes it arrives.

    It remembers the payloads since every channel last had a reading. If one was renamed, they are
    read again when `use_aliases` gives the new name, so their windows come late but do come.
    """

    def __init__(self, data: Data) -> None:
        self._data = data
        self._aliases: Aliases = {}
        self._reader, self._cutter = PayloadRows(ColumnNames(data), "none"), WindowCutter()
        self._presence = ChannelPresence(data.channels)
        self._backlog: deque[_Checkpoint] = deque()
        self._unheard = np.ones(len(data.channels), bool)
        self._unread: deque[Payload] = deque()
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
        if aliases == self._aliases:
            return
        saved = self._reader.save()
        if self._backlog:
            saved, self._cutter = self._backlog[0].reader, self._backlog[0].cutter
            earlier = [payload for point in self._backlog for payload in point.payloads]
            self._unread, self._backlog = deque([*earlier, *self._unread]), deque()
        self._reader = PayloadRows(ColumnNames(self._data, aliases), "none", saved)
        self._aliases, self._given_before = aliases, self._given

    def push(self, messages: Iterable[tuple[str, bytes]], now: float) -> list[WindowBatch]:
        """The windows that these (topic, payload) pairs complete. Bad ones go to `notes`.

        `now` is seconds since 1970. It times the payloads that carry no time of their own.
        """
        payloads = [Payload(topic, content, now) for topic, content in messages]
        if payloads and now > self._arrived:
            self._pause = now - self._arrived if self._arrived > -math.inf else 0
            self._arrived = now
        if self._unread:
            self._unread += payloads
            count = min(len(self._unread), _PAYLOADS_AT_ONCE + len(payloads))
            payloads = [self._unread.popleft() for _ in range(count)]
        return self._read(payloads, now) if payloads else []

    def absent(self, now: float) -> tuple[str, ...]:
        """The channels that have had no reading for too long."""
        return self._presence.absent(now)

    def stopped(self, now: float) -> str:
        """Why the payloads that arrive give no window, or "" if they do, or none arrive."""
        arriving = now - self._arrived <= max(self._presence.usual_silence, 5 * self._pause)
        if not (arriving and (absent := self.absent(now))):
            return ""
        return UNREADABLE_TIME if self._reader.untimed else lacks("its payloads", absent)

    def _read(self, payloads: list[Payload], now: float) -> list[WindowBatch]:
        reader = self._reader
        batches: list[WindowBatch] = []
        size = sum(payload.memory_bytes for payload in payloads)
        before = _Checkpoint(reader.save(), copy.copy(self._cutter), payloads, size)
        for rows in reader.read(payloads):
            batches += self._cutter.cut(
                rows, self._data, payloads[-1].topic, reader.clock, after_row=self._given_before
            )
        self._given = int(batches[-1].rows[-1]) if batches else self._given
        if reader.reported.any() and (resampler := reader.progress.resampler):
            self._presence.hear(reader.reported, resampler, True, now)
        self._remember(before)
        return batches

    def _remember(self, point: _Checkpoint) -> None:
        backlog = self._backlog
        self._unheard &= ~self._reader.reported
        if not self._unheard.any():
            self._unheard[:] = True
            backlog.clear()
        if backlog and backlog[-1].size < _CHECKPOINT_BYTES:
            backlog[-1].payloads += point.payloads
            backlog[-1].size += point.size
        else:
            backlog.append(point)
        while sum(each.size for each in backlog) > MAX_BACKLOG_BYTES:
            backlog.popleft()
