"""The aggregator's side of the console: it holds the port, and runs the process that answers.

As the port is the aggregator's, a visitor never finds it closed. The process need not start until
someone calls, so a console that nobody opens costs nothing, and the same step restarts it. It knows
that the aggregator's loop turns from a heartbeat: a few bytes in a file that they share.
"""

import contextlib
import hmac
import importlib.util
import os
import selectors
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from covey import children
from covey.commands.log import log_notice
from covey.errors import InputError
from covey.events import Notice
from covey.reactor import Reactor
from covey.state.folder import load_secret
from covey.wire.endpoint import WILDCARDS, parse_address

_LAYOUT = struct.Struct("d?")
_STALLED_SECONDS = 60.0


class AggregatorHealth(msgspec.Struct):
    """What the health check answers."""

    alive: bool
    """The loop has turned in the last minute."""
    connected: bool
    """To the broker."""


def write_heartbeat(descriptor: int, *, connected: bool) -> None:
    os.pwrite(descriptor, _LAYOUT.pack(time.clock_gettime(time.CLOCK_MONOTONIC), connected), 0)


def read_heartbeat(descriptor: int) -> AggregatorHealth:
    when, connected = _LAYOUT.unpack(os.pread(descriptor, _LAYOUT.size, 0))
    alive = time.clock_gettime(time.CLOCK_MONOTONIC) - when < _STALLED_SECONDS
    return AggregatorHealth(alive, alive and connected)


TOKEN_FILE = "console.token"
_LOG_FILE = "console.log"
_DEFAULT = "127.0.0.1", 8420
_LONGEST_PAUSE = 60.0


def read_token(folder: Path) -> str:
    return load_secret(folder / TOKEN_FILE).hex()


def viewer_token(token: str) -> str:
    """It reads and can't steer. It follows from the operator's, so both are replaced together."""
    return hmac.new(token.encode(), b"viewer", "sha256").hexdigest()


def signed_in(url: str, folder: Path, *, viewer: bool = False) -> str:
    """A link with the token in its fragment, which a browser never sends or passes on."""
    token = read_token(folder)
    return f"{url}/#token={viewer_token(token) if viewer else token}"


@contextlib.contextmanager
def run_console(
    folder: Path, address: str | None, reactor: Reactor
) -> Iterator["ConsoleProcess | None"]:
    """`address` is as `--console` takes it."""
    if address == "off":
        yield None
        return
    for name in ("starlette", "uvicorn", "prometheus_client"):
        if importlib.util.find_spec(name) is None:  # Said here, and not later in the child's log.
            raise ModuleNotFoundError(name=name)
    with _listen(address) as listener, tempfile.TemporaryFile(dir=folder) as heartbeat:
        console = ConsoleProcess(
            folder, listener, heartbeat.fileno(), reactor, awaited=bool(address)
        )
        try:
            yield console
        finally:
            console.stop()


def _listen(address: str | None) -> socket.socket:
    if not address:
        try:
            return socket.create_server(_DEFAULT)
        except OSError:
            return socket.create_server((_DEFAULT[0], 0))
    host, port = parse_address(address, "--console")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        return socket.create_server((host, port), family=min(each[0] for each in found))
    except OSError as error:
        raise InputError(
            f"the console can't listen on {address}: "
            + (error.strerror or "").partition(" (")[0].lower(),
            "Stop what uses that port, or give --console another address, or off.",
        ) from None


class ConsoleProcess:
    """`awaited` starts the process at once: whoever names an address means to call it."""

    def __init__(
        self,
        folder: Path,
        listener: socket.socket,
        heartbeat: int,
        reactor: Reactor,
        *,
        awaited: bool,
    ) -> None:
        self._folder = folder
        self._listener = listener
        self._heartbeat = heartbeat
        self._reactor = reactor
        host, port = listener.getsockname()[:2]
        host = WILDCARDS.get(host, host)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.link = signed_in(self.url, folder)
        self._child: subprocess.Popen[bytes] | None = None
        self._awaited, self._watching = awaited, False
        self._started_at = self._retry_at = self._pause = 0.0

    def tend(self, *, connected: bool) -> None:
        """Call it from the aggregator's loop. Whatever goes wrong here, training goes on."""
        with contextlib.suppress(OSError):
            write_heartbeat(self._heartbeat, connected=connected)
        if self._child and self._child.poll() is not None:
            self._failed(f"the console died; its log is {self._folder / _LOG_FILE}")
        if self._child or self._watching or self._reactor.now() < self._retry_at:
            return
        if self._awaited:
            self._start()
        else:
            self._watching = True
            self._reactor.selector.register(self._listener, selectors.EVENT_READ, self._start)

    def _start(self) -> None:
        self._stop_watching()
        self._started_at, self._awaited = self._reactor.now(), False
        descriptors = self._listener.fileno(), self._heartbeat
        command = sys.executable, "-P", "-m", "aggregator.console", self._folder.absolute()
        try:
            self._child = children.spawn(
                [*command, *map(str, descriptors)],
                self._folder / _LOG_FILE,
                descriptors=descriptors,
            )
        except OSError as error:
            self._failed(f"the console did not start: {error}")

    def _failed(self, text: str) -> None:
        """One that keeps dying is started ever more slowly."""
        now = self._reactor.now()
        brief = now - self._started_at < _LONGEST_PAUSE
        self._pause = min(2 * self._pause + 0.5, _LONGEST_PAUSE) if brief else 0.0
        self._child, self._retry_at = None, now + self._pause
        log_notice(Notice(f"{text}. It starts again at the next visit.", True))

    def _stop_watching(self) -> None:
        if self._watching:
            self._watching = False
            self._reactor.selector.unregister(self._listener)

    def stop(self) -> None:
        self._stop_watching()
        children.stop([self._child] if self._child else [], seconds=2)
