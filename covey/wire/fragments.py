"""Messages in pieces, for a broker that limits the size of a packet.

The aggregator finds the limit on each connection, by sending to itself. Under one, each message
travels as fragments, even if there is only one, as their header tells a device the limit. A
message that loses a fragment is lost, like any other.
"""

import os
import struct
from dataclasses import dataclass

from covey.events import Publish, Received
from covey.wire.envelope import MAX_MESSAGE_BYTES

MARK = 0xFE
"""No whole message starts with it."""
_HEADER = struct.Struct("!BBHBB")
"""The mark, log2 of the limit, the message's number, the fragment's index, and their count."""
_PUBLISH_FRAMING = 8
_LIMITS = tuple(2**power for power in range(16, 8, -1))
_MOST_HELD_BYTES = 32 << 20
"""Twice what the chunks that an aggregator has asked for can take."""


@dataclass(frozen=True, slots=True)
class _Key:
    topic: str
    number: int
    count: int
    limit: int


def _room(topic: str, packet: int) -> int:
    return packet - _PUBLISH_FRAMING - len(topic.encode()) - _HEADER.size


def payload_sizes(topic: str, size: int, limit: int) -> list[int]:
    """Those of the packets that carry a message of this size."""
    if not limit:
        return [size]
    room = _room(topic, limit)
    return [_HEADER.size + min(room, size - start) for start in range(0, size, room)]


def filler(topic: str, packet: int, content: bytes = b"") -> Publish:
    """A packet of about that size that is part of no message, so that a receiver ignores it."""
    return Publish(topic, _HEADER.pack(MARK, 0, 0, 0, 0) + content.ljust(_room(topic, packet)))


class Fragments:
    """Splits what is sent, and joins what arrives."""

    def __init__(self) -> None:
        self.limit = 0
        """The most bytes in a packet; 0 if any message fits."""
        self.shown = 0
        """The limit under which the last message came."""
        self._number = int.from_bytes(os.urandom(2))
        self._unfinished: dict[_Key, dict[int, bytes]] = {}
        self._held = 0

    def split(self, message: Publish) -> list[Publish]:
        if not self.limit:
            return [message]
        self._number, power = (self._number + 1) % 2**16, self.limit.bit_length() - 1
        room, payload = _room(message.topic, self.limit), message.payload
        pieces = [payload[start : start + room] for start in range(0, len(payload), room)]
        return [
            Publish(message.topic, _HEADER.pack(MARK, power, self._number, i, len(pieces)) + piece)
            for i, piece in enumerate(pieces)
        ]

    def join(self, packet: Received) -> Received | None:
        """The message, once all of it is here. Anyone on the broker may have sent the packet."""
        if len(packet.payload) < _HEADER.size or packet.payload[0] != MARK:
            self.shown = 0
            return packet
        _, power, number, index, count = _HEADER.unpack_from(packet.payload)
        key = _Key(packet.topic, number, count, limit := 2**power)
        fits = len(packet.payload) <= limit and (count - 2) * limit <= 1.2 * MAX_MESSAGE_BYTES
        if not (limit in _LIMITS and index < count and fits):
            return None
        if key not in self._unfinished:
            self._held += count * limit
        pieces = self._unfinished.setdefault(key, {})
        pieces[index] = packet.payload[_HEADER.size :]
        if len(pieces) < count:
            while self._held > _MOST_HELD_BYTES:
                self._forget(next(iter(self._unfinished)))
            return None
        self._forget(key)
        self.shown = limit
        return Received(packet.topic, b"".join(pieces[i] for i in range(count)))

    def _forget(self, key: _Key) -> None:
        del self._unfinished[key]
        self._held -= key.count * key.limit


class LimitProbe:
    """Sends ever smaller packets to a topic of its own, until one comes back.

    A broker may hang up on a large packet, or drop it in silence. So a tiny one follows each.
    """

    def __init__(self, topic: str) -> None:
        self._topic, self._limits = topic, [0, *_LIMITS]
        self.packets: tuple[Publish, ...] = ()
        """The large one and the tiny one that are on their way."""

    @property
    def limit(self) -> int:
        return self._limits[0]

    def send(self) -> tuple[Publish, ...]:
        nonce, size = os.urandom(8), self.limit or MAX_MESSAGE_BYTES + 100
        self.packets = filler(self._topic, size, nonce), filler(self._topic, 0, nonce)
        return self.packets

    def lower(self) -> bool:
        """False if there is nothing lower to try."""
        self.packets = ()
        if len(self._limits) == 1:
            return False
        del self._limits[0]
        return True
