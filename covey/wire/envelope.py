"""Seals and opens messages: a version byte, a nonce, and an encrypted msgpack record with its tag.

A device and its aggregator share a secret, and each topic has its own key from that. The topic
names the fleet, the device and the direction, and the record names its own kind and round. So a
message means nothing anywhere else. `handshake.py` says how the two come by the secret.

What must hold beyond one hop, as a release must, is signed as well.
"""

from functools import cached_property

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from covey.errors import GarbageError
from covey.wire.cipher import SEAL_BYTES, Cipher
from covey.wire.messages import Message

VERSION = b"\x02"
SIGNATURE_BYTES = 64
MAX_MESSAGE_BYTES = 64 * 1024

_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(Message)


class Ed25519:
    """The signature scheme, with its cipher. The simulator hands in a cheaper subclass."""

    cipher = Cipher()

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
    """A private key. It signs, and an X25519 *exchange key* is derived from it."""

    def __init__(self, secret: bytes, scheme: Ed25519 = ED25519) -> None:
        self._secret, self.scheme = secret, scheme
        self.public = Ed25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()
        self._exchange_secret = scheme.cipher.derive(secret, b"covey exchange key")
        self.exchange_key = scheme.cipher.public(self._exchange_secret)

    @cached_property
    def key(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self._secret)

    def sign(self, content: bytes) -> bytes:
        return self.scheme.sign(self, content)

    def channel(self, exchange_key: bytes) -> "Channel":
        """To whoever holds that exchange key."""
        shared = self.scheme.cipher.agree(self._exchange_secret, exchange_key)
        both = b"".join(sorted([self.exchange_key, exchange_key]))
        return Channel(shared + both, self.scheme.cipher)


class Channel:
    """The keys between one device and its aggregator: one for each topic."""

    __slots__ = "_cipher", "_keys", "_secret"

    def __init__(self, secret: bytes, cipher: Cipher) -> None:
        self._secret, self._cipher = secret, cipher
        self._keys: dict[str, bytes] = {}

    def seal(self, topic: str, message: Message) -> bytes:
        return VERSION + self.encrypt(topic, encode(message))

    def open(self, topic: str, payload: bytes) -> Message:
        """Raises `GarbageError` unless it was sealed on this channel, for this topic."""
        return decode(self.decrypt(topic, body_of(payload)))

    def encrypt(self, topic: str, content: bytes) -> bytes:
        return self._cipher.encrypt(self._key(topic), content)

    def decrypt(self, topic: str, box: bytes) -> bytes:
        return self._cipher.decrypt(self._key(topic), box)

    def _key(self, topic: str) -> bytes:
        if topic not in self._keys:
            purpose = b"covey seal" + VERSION + topic.encode()
            self._keys[topic] = self._cipher.derive(self._secret, purpose)
        return self._keys[topic]


def sealed_size(message: Message) -> int:
    return len(VERSION) + SEAL_BYTES + len(encode(message))


def encode(message: Message) -> bytes:
    """The message's array, less the trailing fields that hold their defaults."""
    fields = [message.__struct_config__.tag, *msgspec.structs.astuple(message)]
    for default in reversed(message.__struct_defaults__):
        if fields[-1] != default:
            break
        fields.pop()
    return _encoder.encode(fields)


def decode(content: bytes) -> Message:
    try:
        message: Message = _decoder.decode(content)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise GarbageError("not a Covey message") from None
    return message


def body_of(payload: bytes) -> bytes:
    """What follows the version byte."""
    if len(payload) > MAX_MESSAGE_BYTES or payload[:1] != VERSION:
        raise GarbageError("not a Covey message")
    return payload[1:]
