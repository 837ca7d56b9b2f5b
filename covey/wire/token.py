"""What lets a device in: a join token, and on a supervised broker, a login.

A token holds all that a new device needs, in one word that survives copy and paste. A device makes
its own password for the broker, and sends only a hash of it.
"""

import base64
import binascii
import hashlib
import hmac
import zlib

import msgspec

from covey.errors import InputError
from covey.wire.fields import Record
from covey.wire.messages import Ticket

_PREFIX = "covey1_"
REFERRED = Ticket(b"referred", 0, 0)
"""Of each device that comes to an intake worker from its aggregator."""


class Token(Record, frozen=True, omit_defaults=True):
    """A join token."""

    broker: str
    fleet: str
    key: bytes
    """The aggregator's public key."""
    ticket: Ticket
    secret: bytes
    """Proves the ticket. It never crosses the broker."""
    pin: bytes = b""
    """SHA-256 of a supervised broker's public key: the only one that the device trusts."""
    password: str = ""
    """On a broker that Covey runs, the credential for enrolling, and for nothing else."""
    authority: bytes = b""
    """If `key` is a gateway's: the aggregator's key, which alone can sign a release."""
    exchange_key: bytes = b""
    """The aggregator's X25519 key. A device whose token has none asks for it."""
    version: int = 0
    """Of the fleet's keys: see `roots.py`."""
    root: bytes = b""
    """Empty if `key` is the root key too."""
    authority_version: int = 0
    authority_root: bytes = b""

    def __repr__(self) -> str:
        return f"Token(fleet={self.fleet!r})"

    @property
    def signer_of_releases(self) -> tuple[bytes, bytes, int]:
        """The aggregator's key, its root, and their version."""
        if self.authority:
            return self.authority, self.authority_root, self.authority_version
        return self.key, self.root, self.version

    def encode(self) -> str:
        body = msgspec.msgpack.encode(self)
        text = base64.urlsafe_b64encode(body + zlib.crc32(body).to_bytes(4))
        return _PREFIX + text.decode().rstrip("=")


def decode_token(text: str) -> Token:
    word = "".join(text.split()).strip("\"'\ufeff")  # Terminals and mail wrap long lines.
    try:
        raw = base64.urlsafe_b64decode(word.removeprefix(_PREFIX) + "==")
        if zlib.crc32(raw[:-4]).to_bytes(4) == raw[-4:]:
            token = msgspec.msgpack.decode(raw[:-4], type=Token)
            if (
                word.startswith(_PREFIX)
                and len(token.key) == 32
                and len(token.exchange_key) in (0, 32)
            ):
                return token
    except (binascii.Error, ValueError, msgspec.DecodeError):
        pass
    raise InputError(
        "the join token is mistyped or cut short",
        f"Copy it whole from `covey token` on the aggregator; it starts with {_PREFIX}",
    )


def ticket_secret(aggregator_secret: bytes, ticket: Ticket) -> bytes:
    """Derived, so the aggregator stores no token, and a new key ends them all."""
    terms = [ticket.serial, ticket.expires, ticket.uses, ticket.gateway, *[True] * ticket.worker]
    return hmac.digest(aggregator_secret, b"ticket" + msgspec.msgpack.encode(terms), "sha256")[:16]


def referred_secret(workers: bytes, key: bytes, name: str) -> bytes:
    """From the secret of a worker's token, one that lets in only that key, under that name."""
    return hmac.digest(workers, b"referred" + key + name.encode(), "sha256")[:16]


def join_proof(secret: bytes, key: bytes, name: str) -> bytes:
    return hmac.digest(secret, key + name.encode(), "sha256")[:16]


ENROL_USER = "enrol"
SALT_BYTES = 12
HASH_BYTES = SALT_BYTES + 64
ITERATIONS = 101  # Mosquitto's default. The passwords are random, so they need no stretching.


def password_of(secret: bytes, purpose: str = "login") -> str:
    return hmac.digest(secret, b"broker " + purpose.encode(), "sha256")[:16].hex()


def hash_password(password: str) -> bytes:
    """The salt, then PBKDF2-SHA512, as Mosquitto's password file wants them."""
    salt = hashlib.sha256(b"salt" + password.encode()).digest()[:SALT_BYTES]
    return salt + hashlib.pbkdf2_hmac("sha512", password.encode(), salt, ITERATIONS)
