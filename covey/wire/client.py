"""A paho client that is set up for an endpoint, and what to tell the user when it fails."""

import base64
import http.client
import secrets
import socket
import ssl
import time
from typing import Any, NamedTuple

from paho.mqtt import client as mqtt
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion

from covey.errors import CoveyError
from covey.events import Failure
from covey.wire import cost
from covey.wire.endpoint import Endpoint

HANDSHAKE_SECONDS = 60.0
"""TLS takes 20 s at 2 kbit/s, before any loss."""
IN_FLIGHT = 100
"""AWS IoT Core takes no more unacknowledged messages than this."""
DIAL_ERRORS = CoveyError, OSError, http.client.HTTPException, mqtt.WebsocketConnectionError
REFUSED_ID = "it refused the client id"
_TCP_SECONDS = 20.0
_BATCH_BYTES = 1 << 14
_JOINED = mqtt.PUBLISH, mqtt.PUBACK
"""paho has nothing more to do once it has written one of these."""
_BAD_DATES = (9, 10)  # OpenSSL: a certificate is not yet valid, or has expired.


class Trouble(NamedTuple):
    """Why a connection ended, or did not come up."""

    cause: str
    fix: str
    how: Failure = Failure.CUT_OFF


NOT_MQTT = Trouble(
    "it does not answer as an MQTT broker",
    "Check the address and port, and that the broker allows MQTT 3.1.1.",
)


class Client(mqtt.Client):
    """It makes one connection, and writes only when `loop_write` is called."""

    def __init__(
        self, endpoint: Endpoint, protocol: MQTTProtocolVersion, *, check_dates: bool
    ) -> None:
        access = endpoint.access
        self.name = access.client_id or "cv" + secrets.token_hex((cost.CLIENT_ID_LENGTH - 2) // 2)
        super().__init__(
            CallbackAPIVersion.VERSION2,
            self.name,
            protocol=protocol,
            transport="websockets" if endpoint.path else "tcp",
            reconnect_on_failure=False,  # Or on some refusals it would dial again by itself.
        )
        self._endpoint, self._check_dates = endpoint, check_dates
        self._read_error: OSError | None = None
        self._heard = False
        self.connect_timeout, self.max_inflight_messages = HANDSHAKE_SECONDS, IN_FLIGHT
        self.username_pw_set(endpoint.username, endpoint.password)
        query = f"?{endpoint.query}" if endpoint.query else ""
        self.ws_set_options(endpoint.path + query, dict(access.headers))
        self.on_socket_register_write = lambda *_: None

    def dial(self, keepalive: int) -> None:
        """Blocks until the handshakes under MQTT are done. Raises one of `DIAL_ERRORS`."""
        if self._endpoint.secure:
            self.tls_set_context(self._endpoint.tls(check_dates=self._check_dates))
        self.connect(self._endpoint.host, self._endpoint.port, keepalive)
        # paho counts the keepalive from before the handshakes, which may have taken longer.
        self._last_msg_out = self._last_bytes_received = time.monotonic()

    def ping(self) -> None:
        """Sooner than the keepalive asks."""
        self._send_pingreq()

    def was_heard(self) -> bool:
        """Whether any bytes have come since the last call."""
        heard, self._heard = self._heard, False
        return heard

    def hang_up(self) -> None:
        self.on_socket_close = None
        if opened := self.socket():
            opened.close()

    def _create_socket_connection(self) -> socket.socket:
        """paho's own way through a proxy needs PySocks, which is no longer kept."""
        host, port, proxy = self._endpoint.host, self._endpoint.port, self._endpoint.access.proxy
        if proxy is None:
            opened = socket.create_connection((host, port), _TCP_SECONDS)
            # paho leaves Nagle's algorithm on, which holds each reply back for tens of ms.
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return opened
        login = base64.b64encode(proxy.login.encode()).decode()
        tunnel = http.client.HTTPConnection(proxy.host, proxy.port, _TCP_SECONDS)
        tunnel.set_tunnel(host, port, {"Proxy-Authorization": f"Basic {login}"} if login else {})
        tunnel.connect()
        assert tunnel.sock is not None
        return tunnel.sock

    def _sock_recv(self, bufsize: int) -> bytes:
        """paho only logs an error, and under TLS 1.3 a refused certificate is first seen here."""
        try:
            received = super()._sock_recv(bufsize)
        except ssl.SSLError as error:
            self._read_error = error
            raise
        self._heard |= bool(received)
        return received

    def closed_at_once(self) -> Trouble:
        """Why the broker hung up before it answered the login."""
        if self._read_error:
            return dial_trouble(self._read_error, self._endpoint)
        fix = "Check its log, and the URL's scheme and port."
        return Trouble("it closed the connection", fix + _certificate_advice(self._endpoint))


class BatchingClient(Client):
    """For one thread that publishes at QoS 1. It reads and writes many packets in one call."""

    _read, _read_at = b"", 0

    @property
    def has_unread(self) -> bool:
        """Whether bytes wait here, or in TLS, where `select` can't see them."""
        return self._read_at < len(self._read) or bool(getattr(self.socket(), "pending", int)())

    def _sock_recv(self, bufsize: int) -> bytes:
        if self._read_at >= len(self._read):
            self._read, self._read_at = super()._sock_recv(max(bufsize, _BATCH_BYTES)), 0
        start, self._read_at = self._read_at, self._read_at + bufsize
        return self._read[start : self._read_at]

    def _handle_on_message(self, message: mqtt.MQTTMessage) -> None:
        """paho's search for a callback by topic leaves a cycle for the garbage collector."""
        if self.on_message:
            self.on_message(self, None, message)

    def _packet_queue(self, command: int, packet: Any, mid: int, qos: int, info: Any = None) -> Any:
        last = self._out_packet[-1] if self._out_packet else None
        joins = last and last["command"] & 0xF0 in _JOINED and command & 0xF0 in _JOINED
        if last and joins and len(last["packet"]) + len(packet) <= _BATCH_BYTES:
            last["packet"] += packet
            last["to_process"] += len(packet)
            return mqtt.MQTT_ERR_SUCCESS
        return super()._packet_queue(command, packet, mid, qos, info)


def has_bad_dates(error: BaseException) -> bool:
    """A device with no battery-backed clock must still get through, so this is no refusal yet."""
    return isinstance(error, ssl.SSLCertVerificationError) and error.verify_code in _BAD_DATES


def _certificate_advice(endpoint: Endpoint) -> str:
    flag = endpoint.access.flag
    if endpoint.pin or not endpoint.secure:
        return ""
    if endpoint.access.certificate:
        return f" It may not accept {flag}-cert."
    return f" If it wants a client certificate, give {flag}-cert and {flag}-key."


def dial_trouble(error: BaseException, endpoint: Endpoint) -> Trouble:
    cause, flag = getattr(error, "strerror", None) or str(error), endpoint.access.flag
    if isinstance(error, CoveyError):
        return Trouble(error.cause, error.fix, Failure.REFUSED)
    if isinstance(error, ssl.SSLCertVerificationError):
        cause = f"its certificate is refused ({error.verify_message})"
        return Trouble(cause, f"Check {flag}-ca.", Failure.REFUSED)
    if isinstance(error, TimeoutError) and "handshake" in cause:
        return Trouble("the TLS handshake stalled", "Check the link, and that the port has TLS.")
    if isinstance(error, mqtt.WebsocketConnectionError):
        fix = f"Check the URL's path and query, and any {flag}-header."
        return Trouble("it refused the WebSocket", fix + _certificate_advice(endpoint))
    # A proxy whose broker is down takes a connection and closes it, which is no refusal.
    if isinstance(
        error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ConnectionResetError | BrokenPipeError
    ):
        return Trouble("it closed the connection", "Check its log, and the URL's scheme and port.")
    if isinstance(error, ssl.SSLError):
        reason = (error.reason or cause).lower().replace("_", " ")
        fix = f"Check that the port has TLS, and whether it needs {flag}-alpn."
        if "certificate" in reason or "unknown ca" in reason or "handshake failure" in reason:
            fix = _certificate_advice(endpoint).strip() or fix
        return Trouble(f"TLS failed ({reason})", fix, Failure.REFUSED)
    if proxy := endpoint.access.proxy:
        cause = f"the proxy at {proxy.host}:{proxy.port} gives no way to it ({cause})"
        fix = f"Check {flag}-proxy, its login, and that it allows CONNECT to port {endpoint.port}."
        return Trouble(cause, fix, Failure.UNREACHED)
    server = "its broker" if flag == "--sensors" else "`covey serve` or your broker"
    fix = f"Check that {server} runs there, and any firewall."
    return Trouble(cause, fix, Failure.UNREACHED)


def refusal(code: Any, endpoint: Endpoint) -> Trouble:
    """What a CONNACK that is no success means."""
    if code in ("Server unavailable", "Server busy"):
        return Trouble("it says that it is unavailable", "Check its log, and its quotas.")
    if code == "Client identifier not valid":
        fix = f"Give {endpoint.access.flag}-client-id one that it allows."
        return Trouble(REFUSED_ID, fix, Failure.REFUSED)
    return denial(f"the login ({code})")


def denial(what: str) -> Trouble:
    return Trouble(
        f"it refused {what}",
        "With your own broker, check its user, password and access to cv/#. "
        "With Covey's, see whether `covey status` shows this device as revoked.",
        Failure.REFUSED,
    )
