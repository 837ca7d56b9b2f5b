"""The aggregator's side of the console: it holds the port, and runs the process that answers.

As the port is the aggregator's, a visitor never finds it closed. The process need not start until
someone calls, so a console that nobody opens costs nothing, and the same step restarts it.
"""

import contextlib
import importlib.util
import selectors
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from aggregator.console.pulse import write_pulse
from covey import children
from covey.commands.log import log_notice
from covey.errors import InputError
from covey.events import Notice
from covey.reactor import Reactor
from covey.state.folder import load_secret
from covey.wire.endpoint import WILDCARDS, parse_address

TOKEN_FILE = "console.token"
_LOG_FILE = "console.log"
_DEFAULT = "127.0.0.1", 8420
_LONGEST_PAUSE = 60.0


def read_token(folder: Path) -> str:
    return load_secret(folder / TOKEN_FILE).hex()


def signed_in(url: str, folder: Path) -> str:
    """A link with the token in its fragment, which a browser never sends or passes on."""
    return f"{url}/#token={read_token(folder)}"


@contextlib.contextmanager
def keep_console(folder: Path, address: str | None, reactor: Reactor) -> Iterator["Keeper | None"]:
    """`address` is as `--console` takes it."""
    if address == "off":
        yield None
        return
    for name in ("starlette", "uvicorn", "prometheus_client"):
        if importlib.util.find_spec(name) is None:  # Said here, and not later in the child's log.
            raise ModuleNotFoundError(name=name)
    with _listen(address) as listener, tempfile.TemporaryFile(dir=folder) as pulse:
        keeper = Keeper(folder, listener, pulse.fileno(), reactor, awaited=bool(address))
        try:
            yield keeper
        finally:
            keeper.stop()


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


class Keeper:
    """`awaited` starts the process at once: whoever names an address means to call it."""

    def __init__(
        self, folder: Path, listener: socket.socket, pulse: int, reactor: Reactor, *, awaited: bool
    ) -> None:
        self._folder, self._listener, self._pulse, self._reactor = folder, listener, pulse, reactor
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
            write_pulse(self._pulse, connected=connected)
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
        descriptors = self._listener.fileno(), self._pulse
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
