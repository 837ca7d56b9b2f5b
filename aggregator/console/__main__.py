"""The console's process. Its arguments are the state folder, and two inherited descriptors."""

import gc
import logging
import os
import signal
import socket
import sys
from pathlib import Path
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from aggregator.console.app import make_app

_NICENESS = 5
_MOST_CONNECTIONS = 256
_REQUEST_SECONDS = 5.0
_LARGEST_LOG = 1 << 20


class _Bounded(logging.Filter):
    """Standard error is a file in the state folder, which no caller may fill."""

    def filter(self, record: logging.LogRecord) -> bool:
        return os.fstat(2).st_size < _LARGEST_LOG


class _Impatient(H11Protocol):
    """Connections are limited, so one that asks for nothing must not keep its place."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.loop.call_later(_REQUEST_SECONDS, lambda: self.cycle or transport.close())


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: object) -> None:
        # There is nothing to save, and a restarted aggregator must find the port free at once.
        os._exit(128 + signal.SIGTERM)


def _serve(folder: Path, listener: socket.socket, heartbeat: int) -> None:
    os.nice(_NICENESS)  # Rounds come first.
    gc.set_threshold(100_000)  # Or each reading of a large fleet would set off full sweeps.
    logging.basicConfig(level=logging.ERROR)
    logging.getLogger().handlers[0].addFilter(_Bounded())
    config = uvicorn.Config(
        make_app(folder, heartbeat, listener.getsockname()[0]),
        loop="asyncio",
        http=_Impatient,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,  # A header must never make a caller seem local.
        server_header=False,
        limit_concurrency=_MOST_CONNECTIONS,
    )
    _Server(config).run([listener])


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3]))
