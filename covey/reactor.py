"""The one loop of a daemon: it waits on sockets, other threads and signals, and keeps the time."""

import contextlib
import selectors
import signal
import socket
import time

_LONGEST_WAIT = 1.0
_LEAST_STEP = 5.0


class Reactor:
    """A selector and a clock, which any thread or signal can wake."""

    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        self.stopping = False
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self.selector.register(self._reader, selectors.EVENT_READ, lambda: self._reader.recv(4096))
        self._offset = time.time() - time.monotonic()

    def now(self) -> float:
        """Seconds since 1970 by the clock. Setting that does not move it, until `follow_clock`."""
        return self._offset + time.monotonic()

    @property
    def clock_was_set(self) -> bool:
        """As NTP does soon after a start, on a device with no clock battery."""
        return abs(time.time() - self.now()) > _LEAST_STEP

    def follow_clock(self) -> float:
        """Returns how far `now` has moved. Whatever holds an earlier `now` must start again."""
        step = time.time() - self.now() if self.clock_was_set else 0.0
        self._offset += step
        return step

    def stop_on_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self.stop())

    def stop(self) -> None:
        self.stopping = True
        self.wake()

    def wake(self) -> None:
        """Safe from any thread."""
        with contextlib.suppress(BlockingIOError):
            self._writer.send(b"\0")

    def wait(self, until: float) -> None:
        """Calls the handler of each socket that is ready, waiting for one until then."""
        for key, _ in self.selector.select(min(max(until - self.now(), 0), _LONGEST_WAIT)):
            key.data()

    def sleep(self, seconds: float) -> None:
        until = self.now() + seconds
        while not self.stopping and self.now() < until:
            self.wait(until)
