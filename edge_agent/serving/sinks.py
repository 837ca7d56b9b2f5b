"""Where predictions go. A sink never waits: what it can't deliver is kept, up to a bound."""

import contextlib
import math
import os
import stat
import time
from collections import deque
from pathlib import Path

from paho.mqtt import client as mqtt

from covey.errors import InputError
from covey.faults import Code, Fault
from covey.reactor import Reactor
from edge_agent.serving.connection import Acknowledgement, Down, Message, Up, connect_to_publish
from edge_agent.serving.places import Topic, check_predictions_file

MAX_WAITING = 10_000
MAX_FILE_BYTES = 32 << 20
_BURST = 10
"""How many times as many may wait for a sink that works."""
_RETRY_SECONDS = 1.0
_PATIENCE_SECONDS = 3.0
_CLOSING_SECONDS = 2.0
_LOSS_SHOWN_SECONDS = 3600.0


class Sink:
    """Where predictions go. The newest wait in memory while they can't be delivered."""

    def __init__(self) -> None:
        self.waiting: deque[bytes] = deque()
        self.fault = ""
        """Why the last attempt failed, for the agent's log."""
        self._code = Code.PREDICTIONS_UNDELIVERED
        self._dropped, self._dropped_at, self._worked_at = 0, -math.inf, math.inf

    @property
    def delivered(self) -> bool:
        """Whether every prediction that it was given has arrived, or was dropped."""
        return not self.waiting

    @property
    def behind(self) -> bool:
        """It works, but has enough to do: a source that can wait should.

        One that does not work holds nothing back, or the sensors would go unwatched.
        """
        return False

    def send(self, predictions: list[bytes], now: float) -> None:
        """Call it often, with or without new predictions."""
        self.waiting += predictions
        self._deliver(now)
        self._worked_at = min(self._worked_at, now) if self.fault else now
        if now > self._dropped_at + _LOSS_SHOWN_SECONDS:
            self._dropped = 0
        while len(self.waiting) > MAX_WAITING * (_BURST if self.behind else 1):
            self.waiting.popleft()
            self._dropped, self._dropped_at = self._dropped + 1, now

    def trouble(self, now: float) -> Fault | None:
        """Why predictions don't arrive, once that has lasted: a pipe is often full for a moment."""
        lasts = self.fault and now > self._worked_at + _PATIENCE_SECONDS
        return Fault(self._code, detail=self.fault) if lasts else None

    def notices(self, now: float) -> tuple[Fault, ...]:
        # While it grows the count is left out, as each change is reported.
        count = 0 if self.fault else self._dropped
        return (Fault(Code.PREDICTIONS_DROPPED, count=count),) if self._dropped else ()

    def close(self) -> bool:
        """Returns whether every prediction was delivered."""
        return self.delivered

    def _deliver(self, now: float) -> None:
        raise NotImplementedError


class TopicSink(Sink):
    """Publishes each prediction to one topic, and keeps it until the broker has accepted it."""

    def __init__(self, topic: Topic, reactor: Reactor) -> None:
        super().__init__()
        self._topic, self._reactor = topic, reactor
        self._connection = connect_to_publish(topic, reactor.wake)
        self._up: Up | None = None
        self._in_flight: dict[int, bytes] = {}
        self._returned: list[bytes] = []
        """Denied, or in flight when the connection ended."""
        self._denial = ""
        self._retry_at = self._answered_at = 0.0
        self._unheard_since = math.inf
        """With MQTT 3.1.1: since when predictions have been sent, and none has come back."""

    @property
    def delivered(self) -> bool:
        return not (self.waiting or self._in_flight or self._returned)

    @property
    def behind(self) -> bool:
        return bool(self.waiting and self._up and not self.fault)

    def notices(self, now: float) -> tuple[Fault, ...]:
        unheard = now > self._unheard_since + _PATIENCE_SECONDS and not self.fault
        return super().notices(now) + (Fault(Code.PREDICTIONS_UNCONFIRMED),) * unheard

    def close(self) -> bool:
        reactor, give_up = self._reactor, self._reactor.now() + _CLOSING_SECONDS
        while self._up and not (self.delivered or self.fault) and reactor.now() < give_up:
            reactor.wait(give_up)
            self._deliver(time.monotonic())
        self._connection.close()
        return self.delivered

    def _deliver(self, now: float) -> None:
        self._take_events(now)
        if not self._in_flight:
            self._answered_at = now
            self.waiting.extendleft(reversed(self._returned))
            self._returned = []
        if (up := self._up) and now >= self._retry_at:
            # After a denial the oldest is tried alone, so that they arrive in order.
            while self.waiting and len(self._in_flight) < (1 if self._denial else up.room):
                payload = self.waiting.popleft()
                self._in_flight[self._publish(up.client, payload).mid] = payload
                if up.client.protocol != mqtt.MQTTv5:
                    self._unheard_since = min(self._unheard_since, now)
        url, stalled = self._topic.endpoint.url, now > self._answered_at + _PATIENCE_SECONDS
        self._code, self.fault = Code.PREDICTIONS_UNDELIVERED, ""
        if not self._up:
            self.fault = self._connection.fault or f"the broker at {url} has not answered"
        elif stalled:
            self.fault = f"the broker at {url} has stopped answering"
        elif self._denial:
            self._code = Code.PREDICTIONS_DENIED
            self.fault = (
                f'the broker at {url} denies publishing to "{self._topic.name}" ({self._denial}), '
                "so they are kept and tried again. Check its ACL."
            )

    def _publish(self, client: mqtt.Client, payload: bytes) -> mqtt.MQTTMessageInfo:
        return client.publish(self._topic.name, payload, 1)

    def _take_events(self, now: float) -> None:
        for event in self._connection.poll():
            match event:
                case Up():
                    self._up, self._unheard_since = event, math.inf
                case Down():
                    self._returned += self._in_flight.values()
                    self._up, self._in_flight = None, {}
                case Message(retained=False):
                    self._unheard_since = math.inf
                case Acknowledgement() if event.id in self._in_flight:
                    payload = self._in_flight.pop(event.id)
                    self._answered_at, self._denial = now, event.refusal
                    if event.refusal:
                        self._returned.append(payload)
                        self._retry_at = now + _RETRY_SECONDS


class FileSink(Sink):
    """JSON Lines. The file is opened for each write, so anything may rotate or remove it."""

    def __init__(self, path: Path, *, durable: bool = False) -> None:
        """If `durable`, a line counts as delivered only once it is on the disk."""
        super().__init__()
        self._path, self._durable = path, durable
        self._retry_at = 0.0
        self._unfinished = b""
        """The rest of a line that a full pipe cut short. A file is left with whole lines."""

    @property
    def delivered(self) -> bool:
        return not (self.waiting or self._unfinished)

    def _deliver(self, now: float) -> None:
        if self.delivered or now < self._retry_at:
            return
        lines = b"".join(line + b"\n" for line in self.waiting)
        self.waiting.clear()
        self.fault, content = "", self._unfinished + lines
        written = self._append(content)
        torn = content[written - 1] != ord("\n") if written else bool(self._unfinished)
        rest = content[written:].splitlines()
        self._unfinished = rest.pop(0) + b"\n" if torn else b""
        self.waiting += rest
        if self.fault:
            self._retry_at = now + _RETRY_SECONDS

    def _append(self, content: bytes) -> int:
        """Returns how much of it was written."""
        written = 0
        try:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
            descriptor = os.open(self._path, flags, 0o644)
            before = os.fstat(descriptor)
            is_file = stat.S_ISREG(before.st_mode)
            try:
                while written < len(content):
                    written += os.write(descriptor, content[written:])
                if self._durable and is_file:
                    os.fsync(descriptor)
            except OSError:
                if is_file and written:  # Room may be made by removing this very file.
                    whole = 0 if self._durable else content.rfind(b"\n", 0, written) + 1
                    os.ftruncate(descriptor, before.st_size + whole)
                    written = whole
                raise
            finally:
                os.close(descriptor)
            status = self._path.lstat()
            if stat.S_ISREG(status.st_mode) and status.st_size >= MAX_FILE_BYTES:
                older = self._path.with_name(f"{self._path.name}.1")
                with contextlib.suppress(InputError):  # A file that has taken that name stays.
                    check_predictions_file(older)
                    self._path.replace(older)
        except OSError as error:
            self.fault = f"can't write to {self._path}: {error.strerror}"
        return written
