"""Where live windows come from: a sensor topic, or the logs as they grow."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from covey.data import Payload, SensorFeed, WindowBatch
from covey.data.losses import Losses
from covey.errors import CoveyError
from covey.faults import Code, Fault
from covey.job.data import Aliases, Data
from covey.logs.limits import MAX_LINE_BYTES
from covey.sources import source_of
from covey.sources.source import Follower
from edge_agent.serving.connection import Connection, Message
from edge_agent.serving.kept_file import KeptFile
from edge_agent.serving.program import PushedReadings
from edge_agent.serving.recording import Recording

_GATHER_SECONDS = 0.02  # Reading many payloads at once costs little more than reading one.
_GATHER_BYTES = 1 << 20
_POLL_SECONDS = 0.2
_MARK_SECONDS, _DURABLE_MARK_SECONDS = 2.0, 60.0
_EARLIER_BYTES = 6 << 20
"""How much of the newest stored payloads is read again at a start, as `Payload.memory_bytes`."""


class LiveSource(Protocol):
    """What the serving thread needs of a source of one job's windows."""

    fault: str
    """For the agent's log: it may name files and quote readings."""

    @property
    def wake_at(self) -> float: ...

    def read_as(self, data: Data) -> bool:
        """Go on from the same place, with a release's settings. False if it must finish a read."""

    def use_aliases(self, aliases: Aliases) -> None:
        """Go on from the same place, with these further names for the columns."""

    def poll(self, now: float, hold_back: bool) -> Sequence[WindowBatch]: ...

    def absent(self) -> Sequence[str]: ...

    def idle(self, now: float) -> Fault | None:
        """That no readings arrive at all, which is no fault of a sensor."""

    def stopped(self, now: float) -> Fault | None:
        """Why the readings that arrive give no window."""

    def mark(self, now: float) -> None:
        """Every window so far has been delivered."""


class Subscription:
    """The sensor topic, which all jobs share. Its live payloads are also put in the `recording`."""

    def __init__(
        self,
        connection: Connection | PushedReadings,
        recording: Recording,
        is_own: Callable[[str], bool] = lambda topic: False,
    ) -> None:
        """Topics that `is_own` carry results, which a wide subscription would bring back."""
        self._connection, self.recording, self._is_own = connection, recording, is_own
        self._gathered: list[Message] = []
        self._read_at = 0.0
        self._retained = self._live = False
        """Whether a message of each kind has come."""
        self.messages: list[tuple[str, bytes]] = []
        """Those of the last `poll`."""

    @property
    def fault(self) -> str:
        return self._connection.fault

    @property
    def only_retained(self) -> bool:
        return self._retained and not self._live

    @property
    def wake_at(self) -> float:
        return self._read_at if self._gathered else math.inf

    def poll(self, now: float, faulty: bool) -> None:
        """While a sensor is stuck or out of range, what is stored says that it is `faulty`."""
        for event in self._connection.poll():
            if isinstance(event, Message) and self._is_a_reading(event):
                self._retained |= event.retained
                self._live |= not event.retained
                self._gathered += [] if event.retained else [event]
        self.messages = []
        full = sum(len(each.payload) for each in self._gathered) >= _GATHER_BYTES
        if self._gathered and (full or not now < self._read_at <= now + _GATHER_SECONDS):
            self.messages = [(each.topic, each.payload) for each in self._gathered]
            self._read_at, self._gathered = now + _GATHER_SECONDS, []
            self.recording.inbox.put([Payload(*each, now, faulty) for each in self.messages])

    def _is_a_reading(self, message: Message) -> bool:
        """It also notes what was lost on the way."""
        losses = self.recording.losses
        if message.dropped:
            losses.add("the sensor topic", Code.READINGS_DROPPED, count=message.dropped)
        if message.flooded:
            losses.add("the sensor topic's pace", Code.FLOODED)
        if too_large := len(message.payload) > MAX_LINE_BYTES:
            losses.add("the sensor topic's payloads", Code.PAYLOADS_TOO_LARGE, count=1)
        return not too_large and not self._is_own(message.topic)

    def close(self, now: float, faulty: bool) -> None:
        self._read_at = now
        self.poll(now, faulty)
        self._connection.close()


class TopicSource:
    """One job's windows from the subscription."""

    def __init__(self, subscription: Subscription) -> None:
        self._subscription = subscription
        self._feed: SensorFeed | None = None
        self.fault = ""

    @property
    def wake_at(self) -> float:
        return 0.0 if self._feed and self._feed.behind else math.inf

    def read_as(self, data: Data) -> bool:
        self._feed = SensorFeed(data, self._subscription.recording.newest(_EARLIER_BYTES))
        return True

    def use_aliases(self, aliases: Aliases) -> None:
        if self._feed:
            self._feed.use_aliases(aliases)

    def poll(self, now: float, hold_back: bool) -> Sequence[WindowBatch]:
        feed, messages = self._feed, self._subscription.messages
        # Without the counts, which would make each bad payload a new line in the log.
        dropped = feed.reasons if feed else []
        self.fault = f"some payloads were dropped: {'; '.join(dropped)}" if dropped else ""
        return feed.push(messages, now) if feed and (messages or feed.behind) else ()

    def absent(self) -> Sequence[str]:
        return self._feed.absent() if self._feed else ()

    def idle(self, now: float) -> Fault | None:
        if not (self._feed and self._feed.idle(now)):
            return None
        only_retained = self._subscription.only_retained
        return Fault(Code.ONLY_RETAINED if only_retained else Code.NO_LIVE_READINGS)

    def stopped(self, now: float) -> Fault | None:
        if self._subscription.fault:
            return Fault(Code.SENSORS_UNREACHABLE)
        return self._feed.stopped(now) if self._feed else None

    def mark(self, now: float) -> None:
        pass  # A broker keeps nothing for an agent that is away.


class FileSource:
    """Windows from logs as they grow.

    After a restart it goes on from its mark, so a window may come twice but is never missed.
    """

    def __init__(self, logs: Path, mark: Path, clock: Callable[[], float], losses: Losses) -> None:
        cost = "what was logged while the agent was stopped is not scored"
        self._logs, self._mark, self._clock = logs, KeptFile(mark, losses, cost), clock
        self._follower: Follower | None = None
        self._reading: Iterator[WindowBatch] | None = None
        self._poll_at = self._mark_at = self._durable_at = 0.0
        self._marked = self._mark.read()
        self._stopped: Fault | None = None
        self.fault = ""

    @property
    def wake_at(self) -> float:
        return self._poll_at if self._follower else math.inf

    def read_as(self, data: Data) -> bool:
        if self._reading:
            return False
        place = self._follower.save() if self._follower else self._marked
        self._follower, self._stopped = source_of(data).follow(self._logs, data, place), None
        self._poll_at = self._mark_at = 0.0
        return True

    def use_aliases(self, aliases: Aliases) -> None:
        if self._follower:
            self._follower.use_aliases(aliases)

    def poll(self, now: float, hold_back: bool) -> Sequence[WindowBatch]:
        if self._follower is None or (now < self._poll_at and not self._reading):
            return ()
        if hold_back:
            self._poll_at = now + _GATHER_SECONDS
            return ()
        self._reading = self._reading or self._follower.poll(now)
        try:
            if batch := next(self._reading, None):
                return [batch]
            self.fault = next(iter(self._follower.notes), "")
            self._stopped = self._follower.stopped(now)
        except (CoveyError, OSError) as error:
            self.fault = error.one_line if isinstance(error, CoveyError) else str(error)
            self._stopped = Fault(Code.UNREADABLE_LOG)
        # A folder of many files is slow to look through, and must not take the whole CPU.
        self._reading, self._poll_at = None, now + max(_POLL_SECONDS, 4 * (self._clock() - now))
        return ()

    def absent(self) -> Sequence[str]:
        return self._follower.absent() if self._follower and not self._reading else ()

    def idle(self, now: float) -> Fault | None:
        return None  # A logger may write once a day.

    def stopped(self, now: float) -> Fault | None:
        return self._stopped

    def mark(self, now: float) -> None:
        if self._follower is None or self._reading or now < self._mark_at:
            return
        self._mark_at, position = now + _MARK_SECONDS, self._follower.save()
        if position != self._marked or self._mark.unsaved:
            # Seldom with an fsync, which waits behind training's writes.
            if durable := now >= self._durable_at or self._mark.unsaved:
                self._durable_at = now + _DURABLE_MARK_SECONDS
            self._mark.write(position, durable=durable)
            self._marked = position
