"""What the link costs: exact MQTT 3.1.1 sizes, and an estimate of what a carrier bills on top."""

from dataclasses import dataclass

from covey.events import Overhead

PUBACK_BYTES = 4
CLIENT_ID_LENGTH = 12
SECONDS_A_MONTH = 31 * 86400

# Estimates for IPv4, TCP with timestamps and TLS 1.3, with an acknowledgement for each segment.
_SEGMENT_HEADER = 52
_SEGMENT_PAYLOAD = 1348
_TLS_RECORD_HEADER = 22
_TLS_RECORD_PAYLOAD = 16384
_TCP_OPEN_AND_CLOSE = 7 * _SEGMENT_HEADER + 150  # and one DNS look-up
_TLS_HANDSHAKE = 4500


def _packet(body: int) -> int:
    """A type byte, the length in 7-bit groups, and the body."""
    return 1 + max(1, -(-body.bit_length() // 7)) + body


def publish_bytes(topic: str, payload_bytes: int) -> int:
    """A QoS 1 PUBLISH. Its PUBACK goes the other way."""
    return _packet(2 + len(topic.encode()) + 2 + payload_bytes)


def _billed(packet: int) -> int:
    sent = packet + _TLS_RECORD_HEADER * -(-packet // _TLS_RECORD_PAYLOAD)
    return sent + 2 * _SEGMENT_HEADER * -(-sent // _SEGMENT_PAYLOAD)


def billed_publish(topic: str, payload_bytes: int) -> int:
    return _billed(publish_bytes(topic, payload_bytes)) + _billed(PUBACK_BYTES)


def connection(strings: list[str], filters: tuple[str, ...]) -> Overhead:
    """CONNECT with these strings (client id, user, password), SUBSCRIBE, replies and DISCONNECT."""
    up = [
        _packet(10 + sum(2 + len(text.encode()) for text in strings)),
        _packet(2 + sum(3 + len(name.encode()) for name in filters)),
        2,
    ]
    down = [4, _packet(2 + len(filters))]
    billed = sum(map(_billed, up + down)) + _TCP_OPEN_AND_CLOSE + _TLS_HANDSHAKE
    return Overhead(sum(up), sum(down), billed)


PING = Overhead(2, 2, 2 * _billed(2))
FAILED_ATTEMPT = Overhead(0, 0, 2 * _SEGMENT_HEADER + 150)
FAILED_HANDSHAKE = Overhead(0, 0, _TCP_OPEN_AND_CLOSE + _TLS_HANDSHAKE)

_TOPIC = "cv/ffffffff/aaaaaaaaaaaa/u"
_BARE_REPORT = 130


def billed_exchange(carried: int) -> int:
    """An order and its report that carry this many bytes between them, with room for a resend."""
    return round(carried * 1.1) + 4 * billed_publish(_TOPIC, _BARE_REPORT)


def billed_call() -> int:
    """A device connects, says hello, hears one order, and reports."""
    return connection(["c" * CLIENT_ID_LENGTH], (_TOPIC,)).billed + 3 * billed_publish(
        _TOPIC, _BARE_REPORT
    )


def idle_bytes_a_month(keepalive: int, heartbeat: int, disconnect: bool) -> int:
    """The billed cost of a device that is given no work."""
    report = billed_publish(_TOPIC, _BARE_REPORT)
    if disconnect:
        return round(SECONDS_A_MONTH / heartbeat * billed_call())
    # paho pings when it has not heard for a keepalive, and each PUBACK counts as hearing.
    pings = -(-heartbeat // keepalive) - 1
    return round(SECONDS_A_MONTH / heartbeat * (report + pings * PING.billed))


def keepalive_advice(seconds: int) -> str:
    """For a device that must ping more often than its job says."""
    return (
        f"Those pings cost about {SECONDS_A_MONTH / seconds * PING.billed / 1e6:.0f} MB a month. "
        "Raise the broker's max_keepalive or the idle timeout of the NAT or load balancer, or set "
        "link.disconnect."
    )


def packet_advice(limit: int) -> tuple[str, str]:
    return (
        f"the broker passes no packet much over {limit:,} bytes, so messages go in fragments",
        "That costs some traffic. Raise its max_packet_size and message_size_limit to 70000.",
    )


STEP_FRAMING = 3
"""What each step adds to a path of several."""


@dataclass(frozen=True, slots=True)
class Allowance:
    """The bytes that a round's payloads may have."""

    update: int
    step: int
    ratio: float
    """What the whole run is expected to reach."""
