"""How a device and its aggregator learn each other's exchange keys.

The aggregator's is in the join token. The device's opens its join request, and is followed by its
signature and its `Join`, both sealed. The token's secret has no part in the seal, so its other
holders can open nothing.

A token that was made before messages were sealed has only the key that signs. Its device first
sends a *key request*, and gets a *key offer*: the exchange key, signed.
"""

from dataclasses import dataclass

from covey.errors import GarbageError
from covey.wire import topics
from covey.wire.cipher import KEY_BYTES
from covey.wire.envelope import (
    SIGNATURE_BYTES,
    VERSION,
    Channel,
    Ed25519,
    Signer,
    body_of,
    decode,
    encode,
)
from covey.wire.messages import Join
from covey.wire.token import Token

KEY_REQUEST = VERSION


def key_offer(signer: Signer, fleet: str) -> bytes:
    return VERSION + signer.exchange_key + signer.sign(_offered(fleet, signer.exchange_key))


def read_key_offer(payload: bytes, token: Token, scheme: Ed25519) -> bytes:
    """The exchange key. Raises `GarbageError` unless the token's aggregator offers it."""
    body = body_of(payload)
    scheme.verify(token.key, body[KEY_BYTES:], _offered(token.fleet, body[:KEY_BYTES]))
    return body[:KEY_BYTES]


@dataclass(frozen=True, slots=True)
class JoinRequest:
    """A `Join` that was opened, and the way back to its sender."""

    join: Join
    exchange_key: bytes
    channel: Channel


def seal_join(signer: Signer, channel: Channel, topic: str, join: Join) -> bytes:
    signature = signer.sign(_claimed(topic, signer.exchange_key))
    return VERSION + signer.exchange_key + channel.encrypt(topic, signature + encode(join))


def open_join(signer: Signer, topic: str, payload: bytes) -> JoinRequest:
    """Raises `GarbageError` unless the key that the topic names vouches for the seal."""
    body = body_of(payload)
    exchange_key = body[:KEY_BYTES]
    channel = signer.channel(exchange_key)
    content = channel.decrypt(topic, body[KEY_BYTES:])
    join = decode(content[SIGNATURE_BYTES:])
    if not isinstance(join, Join) or topics.address_of(join.key) != topics.parse(topic)[0]:
        raise GarbageError("not a join request")
    signer.scheme.verify(join.key, content[:SIGNATURE_BYTES], _claimed(topic, exchange_key))
    return JoinRequest(join, exchange_key, channel)


def _offered(fleet: str, exchange_key: bytes) -> bytes:
    return b"covey offer\0" + fleet.encode() + b"\0" + exchange_key


def _claimed(topic: str, exchange_key: bytes) -> bytes:
    return b"covey join\0" + topic.encode() + b"\0" + exchange_key
