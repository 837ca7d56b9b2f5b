"""Guards a subscription against too much: a payload that is too large, or too many of them."""

from collections.abc import Callable

from covey.logs.limits import MAX_LINE_BYTES

_LONGEST_PACKET = MAX_LINE_BYTES + (1 << 16) + 8
"""Even with the longest topic, what is left of a payload is still past the limit."""
_SKIPPED_AT_ONCE = 1 << 16
_IDS = 65_535
_IN_ORDER = 100
_BROKERS_QUEUE = 1000
"""Mosquitto's default."""


class PacketLimit:
    """Cuts each MQTT packet of a stream to a size, as paho would hold all of it, three times over.

    MQTT 3.1.1 can't tell a broker of a limit, and with MQTT 5 the broker drops such a packet
    unseen.
    """

    def __init__(self, receive: Callable[[int], bytes]) -> None:
        self._receive = receive
        self._header = self._ready = b""
        """A fixed header that is being read, and one that is being given."""
        self._kept = self._skipped = 0
        """What is left of the packet."""

    def receive(self, size: int) -> bytes:
        """As a socket's `recv`, which may raise `BlockingIOError` at any byte."""
        while not (self._ready or self._kept):
            if not (got := self._receive(min(self._skipped, _SKIPPED_AT_ONCE) or 1)):
                return b""
            if self._skipped:
                self._skipped -= len(got)
            else:
                self._add_to_header(got)
        if self._ready:
            given, self._ready = self._ready[:size], self._ready[size:]
        else:
            given = self._receive(min(size, self._kept))
            self._kept -= len(given)
        return given

    def _add_to_header(self, byte: bytes) -> None:
        header = self._header = self._header + byte
        if len(header) == 5 or (len(header) > 1 and byte[0] < 128):
            length = sum((each & 127) << 7 * at for at, each in enumerate(header[1:]))
            self._kept = kept = min(length, _LONGEST_PACKET)
            self._header, self._ready, self._skipped = b"", header, length - kept
            if self._skipped:
                digits = kept & 127 | 128, kept >> 7 & 127 | 128, kept >> 14
                self._ready = bytes([header[0], *digits])


class FloodWatch:
    """Looks for what a broker drops when its queue for us is full. MQTT has no word for that."""

    def __init__(self) -> None:
        self._last_id = self._in_order = self._unbroken = 0

    def dropped_before(self, id: int) -> int:
        """Mosquitto numbers a message before it queues it, so each one dropped leaves a gap.

        A broker that picks ids at random, or goes back to its first ones, shows none.
        """
        if not id:  # QoS 0.
            return 0
        gap = (id - self._last_id - 1) % _IDS
        went_back, self._last_id = id <= min(self._last_id, _IN_ORDER), id
        if gap and (went_back or self._in_order < _IN_ORDER):
            self._in_order = 0
            return 0
        self._in_order += 1
        return gap

    def is_flooded(self, more_waits: bool) -> bool:
        """True each time that a broker's queue of messages has come with no pause."""
        self._unbroken = self._unbroken + 1 if more_waits else 0
        return bool(self._unbroken) and not self._unbroken % _BROKERS_QUEUE
