"""A TCP proxy on loopback that counts bytes, and can drop its connections."""

import contextlib
import math
import socket
import threading
import time


class CountingProxy:
    def __init__(self, port):
        self.up = self.down = self.connections = 0
        self.cut_after = None
        """Drop every connection, once, when this many bytes have passed."""
        self.idle_limit = math.inf
        """A flow that is idle for longer is forgotten in silence, as by a NAT."""
        self.meddle = lambda data, way, client: data
        """Returns what to pass on."""
        self._target, self._open, self._lock = port, [], threading.Lock()
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._server.accept()
                far = socket.create_connection(("127.0.0.1", self._target))
                self._open += [near, far]
                self.connections += 1
                last = [time.monotonic()]
                for ends in ((near, far, "up", last), (far, near, "down", last)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, way, last):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if time.monotonic() - last[0] > self.idle_limit:
                    continue
                last[0] = time.monotonic()
                with self._lock:
                    setattr(self, way, getattr(self, way) + len(data))
                    if self.cut_after and self.up + self.down > self.cut_after:
                        self.cut_after = None
                        self.cut()
                sink.sendall(self.meddle(data, way, source if way == "up" else sink))
        with contextlib.suppress(OSError):
            if time.monotonic() - last[0] <= self.idle_limit:
                sink.shutdown(socket.SHUT_WR)

    def cut(self):
        ends, self._open = self._open, []
        for end in ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def close(self):
        with contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        self.cut()


def limit_keepalive(most):
    """A `meddle` that refuses a longer keepalive, as Mosquitto does from 2.0.12."""

    def meddle(data, way, client):
        if way == "up" and data[4:8] == b"MQTT" and int.from_bytes(data[10:12]) > most:
            client.sendall(b"\x20\x02\x00\x02")
            return b""
        return data

    return meddle
