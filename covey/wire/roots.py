"""A fleet's chain of keys, after the root metadata of The Update Framework (TUF 1.0, section 5.3).

The *online* key signs releases and seals messages. The *root* key signs only a `Root`, which names
both. Each version is one higher than the last, and is signed by the last one's root key and by its
own. So a device that was away walks the chain from the version that it holds, never goes back, and
takes nothing from a key that has been replaced. Until a fleet has a root key, its online key is
one.

Unlike TUF's, a version has one key for each role and no expiry, as a device may have no clock.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec
from msgspec import Meta

from covey.errors import GarbageError
from covey.wire.envelope import Ed25519, Signer
from covey.wire.fields import Key, Number, Record, Short, Text

CHAIN = b"\x03"
"""Starts a payload that is a chain. It is signed and not sealed, so that any key can read it."""
MAX_CHAIN_BYTES = 48 * 1024
DIGEST_BYTES = 16


class Root(Record, frozen=True):
    """One version of the fleet's keys, and of where its broker is."""

    version: Number
    follows: Key
    """The last version's online key, so that this is good for one fleet only."""
    root: Key
    key: Key
    exchange_key: Key
    pin: Short = b""
    """Of the broker's TLS key, if Covey runs it."""
    broker: Text = ""
    """Set if the fleet has moved."""
    own_broker: bool = False
    """It has moved to a broker that Covey does not run."""
    released: Annotated[tuple[Short, ...], Meta(max_length=256)] = ()
    """The start of the hash of each release that was out. Those need no new signature."""


class SignedRoot(Record, frozen=True):
    """A link of the chain."""

    body: bytes
    by_last_root: Short
    by_own_root: Short

    @classmethod
    def of(cls, root: Root, last: Signer, own: Signer) -> "SignedRoot":
        body = msgspec.msgpack.encode(root)
        return cls(body, last.sign(_signed(body)), own.sign(_signed(body)))

    @property
    def root(self) -> Root:
        """As it claims to be. Raises `GarbageError` if it can't be read."""
        try:
            return msgspec.msgpack.decode(self.body, type=Root)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise GarbageError("not a version of the keys") from None


def _signed(body: bytes) -> bytes:
    return b"covey root\0" + body


def pack_chain(chain: Sequence[SignedRoot]) -> bytes:
    return CHAIN + msgspec.msgpack.encode(chain) if chain else b""


def follow(
    content: bytes, version: int, root: bytes, key: bytes, scheme: Ed25519
) -> Iterator[Root]:
    """Each version from that one on. Raises `GarbageError` at the first link that is not sound."""
    if content[:1] != CHAIN or len(content) > MAX_CHAIN_BYTES:
        raise GarbageError("not a chain of keys")
    try:
        chain = msgspec.msgpack.decode(content[1:], type=list[SignedRoot])
    except (msgspec.DecodeError, RecursionError):
        raise GarbageError("not a chain of keys") from None
    for link in chain:
        new = link.root
        if (new.version, new.follows) == (version + 1, key):
            scheme.verify(root, link.by_last_root, _signed(link.body))
        elif (new.version, new.root, new.key) != (version, root, key):
            continue
        scheme.verify(new.root, link.by_own_root, _signed(link.body))
        version, root, key = new.version, new.root, new.key
        yield new
