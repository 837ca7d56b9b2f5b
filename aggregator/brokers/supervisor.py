"""Runs a broker as a child process, and starts it again if it dies."""

import resource
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from covey import children
from covey.errors import CoveyError, InputError

_START_SECONDS = 30.0


def port_fault(host: str, port: int) -> OSError | None:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        return error
    return None


class Supervisor:
    """Starts, reloads and stops a broker that runs as Covey's child process."""

    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        listen: tuple[str, int],
        local: str,
        advice: str = "",
    ) -> None:
        """`advice` is for a broker that can't open a file."""
        self._advice = advice
        self._command, self._folder, self._listen, self._local = command, folder, listen, local
        self._child: subprocess.Popen[bytes] | None = None
        # Each device's connection takes a descriptor, and the child inherits this limit.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))

    @property
    def alive(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def start(self) -> None:
        host, port = self._listen
        give_up = time.monotonic() + 2  # The broker of a killed aggregator needs a moment to go.
        while error := port_fault(host, port):
            if time.monotonic() > give_up:
                cause = (error.strerror or "").partition(" (")[0].lower()
                raise InputError(
                    f"can't listen on {host}:{port}: {cause}",
                    "Stop what uses that port, or choose another address with --listen.",
                )
            time.sleep(0.1)
        log = self._folder / "broker.log"
        self._child = children.spawn(self._command, log, folder=self._folder)
        give_up = time.monotonic() + _START_SECONDS
        while self.alive and time.monotonic() < give_up:
            try:
                socket.create_connection((self._local, port), 1).close()
                return
            except OSError:
                time.sleep(0.05)
        if self._child.returncode == -signal.SIGKILL:
            return self.start()  # It did not fail: something killed it, as it may at any time.
        self.stop()
        words = children.last_words(log)
        if self._advice and ("Unable to open" in words or "Permission denied" in words):
            words += f"\n  {self._advice}"
        raise CoveyError(f"the broker did not start; its log is {log}", words)

    def reload(self) -> None:
        if self._child and self.alive:
            self._child.send_signal(signal.SIGHUP)

    def stop(self) -> None:
        children.stop([self._child] if self._child else [])
