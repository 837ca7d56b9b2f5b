"""The ends of serving that an embedding program holds: it pushes readings, and takes results."""

import queue
import threading
from collections import deque
from collections.abc import Callable

from edge_agent.serving.connection import Event, Message
from edge_agent.serving.sinks import MAX_WAITING, Sink

_TOPIC = "program"
_MOST_PAYLOADS = 64


class PushedReadings:
    """Stands in for the connection to a broker of readings."""

    fault = ""

    def __init__(self) -> None:
        self.wake: Callable[[], object] = bool
        self._payloads: queue.Queue[bytes] = queue.Queue(_MOST_PAYLOADS)

    def put(self, payload: bytes, seconds: float) -> None:
        """Raises `queue.Full` if there is no room by then."""
        self._payloads.put(payload, timeout=seconds)
        self.wake()

    def poll(self) -> list[Event]:
        return [Message(_TOPIC, self._payloads.get(), False) for _ in range(self._payloads.qsize())]

    def close(self) -> None:
        pass


class TakenSink(Sink):
    """Holds messages for the program. If `durable`, none is delivered until it has been taken."""

    def __init__(self, *, durable: bool) -> None:
        super().__init__()
        self._ready: deque[bytes] = deque(maxlen=MAX_WAITING)
        self._durable, self._arrived = durable, threading.Condition()

    @property
    def delivered(self) -> bool:
        return not (self._durable and self._ready)

    def take(self, seconds: float) -> list[bytes]:
        """All that have come, waiting so long for the first."""
        with self._arrived:
            self._arrived.wait_for(lambda: self._ready, seconds)
            return [self._ready.popleft() for _ in range(len(self._ready))]

    def _deliver(self, now: float) -> None:
        if self.waiting:
            with self._arrived:
                self._ready += self.waiting
                self._arrived.notify_all()
            self.waiting.clear()


class Program:
    """One program's ends."""

    def __init__(self) -> None:
        self.readings = PushedReadings()
        self.predictions, self.events = TakenSink(durable=False), TakenSink(durable=True)
