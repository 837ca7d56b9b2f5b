"""Where predictions go. A sink never waits: what it can't deliver is kept, up to a bound."""

import math
import os
import stat
from collections import deque
from pathlib import Path

from covey.events import Publish
from covey.reactor import Reactor
from covey.wire.link import Dial, Link
from edge_agent.serving.places import Topic

MAX_WAITING = 10_000
MAX_FILE_BYTES = 32 << 20
KEEPALIVE = 30
_RETRY_SECONDS = 1.0


class Sink:
    """Where predictions go. The newest wait in memory while they can't be delivered."""

    def __init__(self) -> None:
        self.waiting: deque[bytes] = deque(maxlen=MAX_WAITING)
        self.fault = ""

    @property
    def wake_at(self) -> float:
        return math.inf

    @property
    def behind(self) -> bool:
        """It works, but has enough to do: a source that can wait should.

        One that does not work holds nothing back, or the sensors would go unwatched.
        """
        return False

    def send(self, predictions: list[bytes], now: float) -> None:
        """Call it often, with or without new predictions."""
        raise NotImplementedError

    def close(self) -> bool:
        """Returns whether every prediction was delivered."""
        raise NotImplementedError


class TopicSink(Sink):
    """Publishes each prediction to one topic."""

    def __init__(self, topic: Topic, reactor: Reactor) -> None:
        super().__init__()
        self._name, self._link = topic.name, Link(reactor)
        self._link.want(Dial(topic.endpoint, (), KEEPALIVE))

    @property
    def wake_at(self) -> float:
        return self._link.wake_at

    @property
    def behind(self) -> bool:
        return self._link.queued > 0

    def send(self, predictions: list[bytes], now: float) -> None:
        link = self._link
        link.poll()
        self.fault = link.fault.cause if link.fault and link.failures > 1 else ""
        if not link.connected:
            self.waiting.extend(predictions)
        elif self.waiting or predictions:
            for payload in (*self.waiting, *predictions):
                link.publish(Publish(self._name, payload))
            self.waiting.clear()
            link.poll()

    def close(self) -> bool:
        return self._link.close() and not self.waiting


class FileSink(Sink):
    """JSON Lines. The file is opened for each write, so anything may rotate or remove it."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._retry_at = 0.0
        self._unfinished = b""
        """The rest of a line that a full disk or pipe cut short."""

    def send(self, predictions: list[bytes], now: float) -> None:
        if now < self._retry_at:
            self.waiting.extend(predictions)
        elif self._unfinished or self.waiting or predictions:
            lines = b"".join(line + b"\n" for line in (*self.waiting, *predictions))
            self.waiting.clear()
            if rest := self._append(self._unfinished + lines):
                first, *others = rest.splitlines()
                self._unfinished, self._retry_at = first + b"\n", now + _RETRY_SECONDS
                self.waiting.extend(others)
            else:
                self._unfinished, self.fault = b"", ""

    def close(self) -> bool:
        return not self._unfinished

    def _append(self, content: bytes) -> bytes:
        """Returns what could not be written."""
        try:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
            descriptor = os.open(self._path, flags, 0o644)
            try:
                while content:
                    content = content[os.write(descriptor, content) :]
            finally:
                os.close(descriptor)
            status = self._path.lstat()
            if stat.S_ISREG(status.st_mode) and status.st_size >= MAX_FILE_BYTES:
                self._path.replace(self._path.with_name(f"{self._path.name}.1"))
        except OSError as error:
            self.fault = f"can't write to {self._path}: {error.strerror}"
        return content
