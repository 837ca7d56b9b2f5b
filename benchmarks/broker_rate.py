"""How fast a supervised Mosquitto passes messages when neither end does any work.

Both ends speak MQTT 3.1.1 on bare TLS sockets, in bulk, so that the broker is what is timed.
"""

import os
import socket
import struct
import time
from dataclasses import replace

from aggregator.brokers.logins import AGGREGATOR_USER
from covey.wire.endpoint import parse_url
from covey.wire.token import ENROL_USER, password_of
from covey.wire.topics import Lane, topic

_AT_ONCE = 200


def _text(text):
    return struct.pack(">H", len(text)) + text.encode()


def _packet(kind, body):
    length = bytes([len(body) & 127 | 128, len(body) >> 7] if len(body) > 127 else [len(body)])
    return bytes([kind]) + length + body


def _connect(token, user, password):
    endpoint = replace(parse_url(token.broker), pin=token.pin)
    plain = socket.create_connection((endpoint.host, endpoint.port), 60)
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    secure = endpoint.tls().wrap_socket(plain)
    login = _text(f"rate-{user}") + _text(user) + _text(password)
    secure.sendall(_packet(0x10, _text("MQTT") + b"\x04\xc2\x00\x3c" + login))
    reader = secure.makefile("rb")
    assert reader.read(4) == b"\x20\x02\x00\x00", "the broker refused the login"
    return secure, reader


def broker_rate(token, secret, size, count=20_000):
    """Messages of `size` bytes a second, at QoS 1 on both sides."""
    name = topic(token.fleet, "a" * 12, Lane.WELCOME)
    sender, receipts = _connect(token, AGGREGATOR_USER, password_of(secret, AGGREGATOR_USER))
    receiver, inbox = _connect(token, ENROL_USER, token.password)
    with sender, receipts, receiver, inbox:
        receiver.sendall(_packet(0x82, b"\x00\x01" + _text(name) + b"\x01"))
        assert inbox.read(5)[-1] == 1, "the broker refused the subscription"
        payload = os.urandom(size)
        packets = [
            _packet(0x32, _text(name) + struct.pack(">H", number) + payload)
            for number in range(1, _AT_ONCE + 1)
        ]
        burst, each, start = b"".join(packets), len(packets[0]), time.perf_counter()
        for _ in range(count // _AT_ONCE):
            sender.sendall(burst)
            heard = inbox.read(len(burst))
            assert heard.endswith(payload)
            ids = range(each - size - 2, len(heard), each)
            receiver.sendall(b"".join(b"\x40\x02" + heard[at : at + 2] for at in ids))
            receipts.read(4 * _AT_ONCE)
        return count / (time.perf_counter() - start)
