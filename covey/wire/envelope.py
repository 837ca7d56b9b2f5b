"""Signs and checks messages: a version byte, a msgpack record, an Ed25519 signature.

The signature also covers the topic, which names the fleet, the device and the direction. The
record names its own kind and round. So a message means nothing anywhere else.
"""

from functools import cached_property

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from covey.errors import GarbageError
from covey.wire.messages import Message

VERSION = b"\x01"
SIGNATURE_BYTES = 64
MAX_MESSAGE_BYTES = 64 * 1024

_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(Message)


class Ed25519:
    """The signature scheme. The simulator hands in a cheaper subclass."""

    def sign(self, signer: "Signer", content: bytes) -> bytes:
        return signer.key.sign(content)

    def verify(self, key: bytes, signature: bytes, content: bytes) -> None:
        """Raises `GarbageError` unless `key` signed the content."""
        try:
            Ed25519PublicKey.from_public_bytes(key).verify(signature, content)
        except InvalidSignature:
            raise GarbageError("wrong signature") from None


ED25519 = Ed25519()


class Signer:
    """A private key."""

    def __init__(self, secret: bytes, scheme: Ed25519 = ED25519) -> None:
        self._secret, self.scheme = secret, scheme
        self.public = Ed25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()

    @cached_property
    def key(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self._secret)

    def sign(self, content: bytes) -> bytes:
        return self.scheme.sign(self, content)

    def seal(self, topic: str, message: Message) -> bytes:
        body = VERSION + _encoder.encode(_trimmed(message))
        return body + self.sign(_signed(topic, body))


def sealed_size(message: Message) -> int:
    return len(VERSION + _encoder.encode(_trimmed(message))) + SIGNATURE_BYTES


def unseal(topic: str, payload: bytes, key: bytes, scheme: Ed25519 = ED25519) -> Message:
    """The message, if `key` signed it for this topic."""
    scheme.verify(key, payload[-SIGNATURE_BYTES:], _signed(topic, _body(payload)))
    return peek(payload)


def peek(payload: bytes) -> Message:
    """The message, unverified. A join request carries the key that verifies it."""
    try:
        message: Message = _decoder.decode(_body(payload)[1:])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise GarbageError("not a Covey message") from None
    return message


def _trimmed(message: Message) -> list[object]:
    """The message's array, less the trailing fields that hold their defaults."""
    fields = [message.__struct_config__.tag, *msgspec.structs.astuple(message)]
    for default in reversed(message.__struct_defaults__):
        if fields[-1] != default:
            break
        fields.pop()
    return fields


def _body(payload: bytes) -> bytes:
    if not SIGNATURE_BYTES < len(payload) <= MAX_MESSAGE_BYTES or payload[:1] != VERSION:
        raise GarbageError("not a Covey message")
    return payload[:-SIGNATURE_BYTES]


def _signed(topic: str, body: bytes) -> bytes:
    return b"covey\0" + topic.encode() + b"\0" + body
