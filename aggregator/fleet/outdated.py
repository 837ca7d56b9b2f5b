"""Recognises an agent that speaks protocol 1, so that status can say that it needs upgrading.

Its payload is the byte 1, a msgpack array and a signature. It is never obeyed or answered.
"""

from typing import TypeVar

import msgspec

from covey.errors import GarbageError
from covey.events import Received
from covey.wire.envelope import ED25519, MAX_MESSAGE_BYTES, SIGNATURE_BYTES
from covey.wire.fields import Number, Record
from covey.wire.messages import Join

T = TypeVar("T")


class _Report(Record, frozen=True, tag=3):
    seq: Number


def is_outdated(event: Received) -> bool:
    return event.payload[:1] == b"\x01" and len(event.payload) <= MAX_MESSAGE_BYTES


def read_join(event: Received) -> Join:
    """Raises `GarbageError` unless the key that it names signed it."""
    join = _decode(event, Join)
    _verify(event, join.key)
    return join


def report_number(event: Received, key: bytes) -> int:
    """Raises `GarbageError` unless it is a report that `key` signed."""
    _verify(event, key)
    return _decode(event, _Report).seq


def _decode(event: Received, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(event.payload[1:-SIGNATURE_BYTES], type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise GarbageError("not a Covey message") from None


def _verify(event: Received, key: bytes) -> None:
    body, signature = event.payload[:-SIGNATURE_BYTES], event.payload[-SIGNATURE_BYTES:]
    ED25519.verify(key, signature, b"covey\0" + event.topic.encode() + b"\0" + body)
