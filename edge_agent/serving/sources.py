"""Where live windows come from: a sensor topic, or the logs as they grow."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from covey.data import FileFollower, SensorFeed, WindowBatch
from covey.data.presence import UNREADABLE_LOG
from covey.errors import CoveyError
from covey.events import Received
from covey.job.data import Aliases, Data
from covey.reactor import Reactor
from covey.wire.link import Dial, Link
from edge_agent.serving.places import Topic
from edge_agent.serving.sinks import KEEPALIVE

_GATHER_SECONDS = 0.02  # Reading many payloads at once costs little more than reading one.
_POLL_SECONDS = 0.2
_MARK_SECONDS = 2.0

Messages = list[tuple[str, bytes]]
"""Each one's topic and payload."""


class LiveSource(Protocol):
    """What the serving thread needs of a source of windows."""

    fault: str
    """For the agent's log: it may name files and quote readings."""

    @property
    def wake_at(self) -> float: ...

    def read_as(self, data: Data | None) -> None:
        """Start afresh with a release's settings, or with None while there is no model."""

    def use_aliases(self, aliases: Aliases) -> None:
        """Go on from the same place, with these further names for the columns."""

    def poll(self, now: float, hold_back: bool) -> Sequence[WindowBatch]: ...

    def absent(self, now: float) -> Sequence[str]: ...

    def stopped(self, now: float) -> str:
        """Why the readings that arrive give no window, in the job's own names, or ""."""

    def mark(self, now: float) -> None:
        """Every window so far has been delivered."""

    def close(self) -> None: ...


class TopicSource:
    """Windows from a subscription. Every payload is also given to `record`."""

    def __init__(
        self,
        topic: Topic,
        reactor: Reactor,
        record: Callable[[Messages, float], None],
        own_topic: str | None,
    ) -> None:
        """`own_topic` carries the predictions, which a wide subscription would bring back."""
        self._link, self._record, self._own_topic = Link(reactor), record, own_topic
        self._link.want(Dial(topic.endpoint, (topic.name,), KEEPALIVE))
        self._feed: SensorFeed | None = None
        self._gathered: Messages = []
        self._read_at = 0.0
        self.fault = ""

    @property
    def wake_at(self) -> float:
        return min(self._link.wake_at, self._read_at if self._has_work else math.inf)

    @property
    def _has_work(self) -> bool:
        return bool(self._gathered or (self._feed and self._feed.behind))

    def read_as(self, data: Data | None) -> None:
        self._feed = SensorFeed(data) if data else None

    def use_aliases(self, aliases: Aliases) -> None:
        if self._feed:
            self._feed.use_aliases(aliases)

    def poll(self, now: float, hold_back: bool) -> Sequence[WindowBatch]:
        link, feed = self._link, self._feed
        self._gathered += [
            (event.topic, event.payload)
            for event in link.poll()
            if isinstance(event, Received) and event.topic != self._own_topic
        ]
        # Without the counts, which would make each bad payload a new line in the log.
        dropped = feed.reasons if feed else []
        self.fault = f"some payloads were dropped: {'; '.join(dropped)}" if dropped else ""
        if link.fault and link.failures > 1:
            self.fault = link.fault.cause
        if not self._has_work or now < self._read_at:
            return ()
        messages, self._gathered, self._read_at = self._gathered, [], now + _GATHER_SECONDS
        self._record(messages, now)
        return feed.push(messages, now) if feed else ()

    def absent(self, now: float) -> Sequence[str]:
        return self._feed.absent(now) if self._feed else ()

    def stopped(self, now: float) -> str:
        return self._feed.stopped(now) if self._feed else ""

    def mark(self, now: float) -> None:
        pass  # A broker keeps nothing for an agent that is away.

    def close(self) -> None:
        self._record(self._gathered, self._read_at)
        self._link.close()


class FileSource:
    """Windows from logs as they grow.

    After a restart it goes on from its mark, so a window may come twice but is never missed.
    """

    def __init__(self, logs: Path, mark: Path, clock: Callable[[], float]) -> None:
        self._logs, self._mark, self._clock = logs, mark, clock
        self._follower: FileFollower | None = None
        self._reading: Iterator[WindowBatch] | None = None
        self._poll_at = self._mark_at = 0.0
        self._marked: bytes | None = None
        with contextlib.suppress(OSError):
            self._marked = mark.read_bytes()
        self.fault = self._stopped = ""

    @property
    def wake_at(self) -> float:
        return self._poll_at if self._follower else math.inf

    def read_as(self, data: Data | None) -> None:
        self._follower = FileFollower(self._logs, data, self._marked) if data else None
        self._reading, self._stopped = None, ""

    def use_aliases(self, aliases: Aliases) -> None:
        if self._follower:
            self._follower.use_aliases(aliases)

    def poll(self, now: float, hold_back: bool) -> Sequence[WindowBatch]:
        if self._follower is None or now < self._poll_at:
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
            self._stopped = UNREADABLE_LOG
        # A folder of many files is slow to look through, and must not take the whole CPU.
        self._reading, self._poll_at = None, now + max(_POLL_SECONDS, 4 * (self._clock() - now))
        return ()

    def absent(self, now: float) -> Sequence[str]:
        return self._follower.absent() if self._follower and not self._reading else ()

    def stopped(self, now: float) -> str:
        return self._stopped

    def mark(self, now: float) -> None:
        if self._follower is None or self._reading or now < self._mark_at:
            return
        self._mark_at, position = now + _MARK_SECONDS, self._follower.save()
        if position != self._marked:
            # No fsync, which would wait behind training's writes. A torn mark is ignored.
            with contextlib.suppress(OSError):
                part = self._mark.with_name(f"{self._mark.name}.part")
                part.write_bytes(position)
                part.replace(self._mark)
            self._marked = position

    def close(self) -> None:
        pass
