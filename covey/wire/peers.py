"""What devices say to each other: neighbours in a graph, and peers at a site.

A message to one device is the byte 4, the sender's address, and a record that is sealed between the
two, for that topic and sender. The aggregator introduces devices, and holds neither's secret. A
site's `Beacon` goes to all its devices, so it is the byte 5, a signature and the record.
"""

import enum
from typing import Annotated

import msgspec
from msgspec import Meta

from covey.errors import GarbageError
from covey.wire.envelope import SIGNATURE_BYTES, Channel, Ed25519, Signer
from covey.wire.fields import Key, Number, Record, Short

DIRECT, BEACON = b"\x04", b"\x05"
MOST_NEIGHBOURS = MOST_PEERS = 64
SETTLED_KEPT = 8
PIECE_BYTES = 32 * 1024
_ADDRESS_BYTES = 12
Payload = Annotated[bytes, Meta(max_length=2 * PIECE_BYTES)]


class Contact(Record, frozen=True):
    """A neighbour."""

    address: str
    exchange_key: Key
    weight: Annotated[float, Meta(gt=0, le=1)]
    """Its share among the device's edges."""


class Certificate(Record, frozen=True):
    """The aggregator's word that a device with these keys trains a job."""

    key: Key
    exchange_key: Key
    signature: Short = b""

    def signed(self, fleet: str, job: int) -> bytes:
        return f"covey peer\0{fleet} {job} ".encode() + self.key + self.exchange_key


class Contacts(Record, frozen=True):
    """What a device needs to talk to others. It comes in an order."""

    neighbours: Annotated[tuple[Contact, ...], Meta(max_length=MOST_NEIGHBOURS)] = ()
    certificate: Certificate | None = None
    barred: tuple[str, ...] = ()
    """The addresses whose certificates no longer hold."""


class Superstep(Record, frozen=True, tag=1):
    """A device's own model, for its neighbours."""

    job: Number
    id: Number
    """Of the round's instruction."""
    base: Short
    offset: Payload
    """From the fleet's weights `base`, in the codec's format."""
    since: float | None = None
    """It wants the receiver's readings after this time."""


class Readings(Record, frozen=True, tag=2):
    """Some of a device's readings of the target: see `covey.data.neighbours`."""

    job: Number
    series: Payload
    live: bool


class PieceKind(enum.IntEnum):
    """What a `SitePiece` is of."""

    SCATTER = 0
    GATHER = 1
    STATE = 2
    """The weights that a site started from, those that it has reached, and its velocity."""


class SitePiece(Record, frozen=True, tag=3):
    """A shard of an all-reduce, or of a site's state."""

    job: Number
    of: Short
    """The id of the attempt, or of the state."""
    part: PieceKind
    index: Number
    payload: Payload
    examples: Number = 0


class Missing(Record, frozen=True, tag=4):
    """Asks a peer for pieces."""

    job: Number
    of: Short
    pieces: Annotated[tuple[tuple[PieceKind, Number], ...], Meta(max_length=256)]


class SiteState(Record, frozen=True):
    """How far a site has come by itself."""

    rounds: Number = 0
    after: Number = 0
    """The aggregator's round whose weights it started from."""
    id: Short = b""
    """Of those weights, followed by its own and its velocity."""
    outage: Short = b""
    """Names this run of rounds, so that the aggregator merges none of it twice."""
    restart: Number = 0
    """That of the round that it started from."""


class Beacon(Record, frozen=True):
    """A device whose uplink is down says that it is there."""

    job: Number
    certificate: Certificate
    revision: Short
    state: SiteState
    due: bool
    """It is ready for a round."""
    attempt: Short = b""
    members: Annotated[tuple[str, ...], Meta(max_length=MOST_PEERS)] = ()
    """From the leader: the round that is under way, and who is in it."""
    settled: Annotated[tuple[tuple[Short, Number], ...], Meta(max_length=SETTLED_KEPT)] = ()
    """The last few outages whose progress it has handed over, each with its rounds."""


Direct = Superstep | Readings | SitePiece | Missing
_direct = msgspec.msgpack.Decoder(Direct)


def sender_of(payload: bytes) -> str:
    """Whom it claims to be from; empty unless it is a message from one device to another."""
    return payload[1 : 1 + _ADDRESS_BYTES].decode(errors="replace") * (payload[:1] == DIRECT)


def seal_direct(channel: Channel, topic: str, sender: str, message: Direct) -> bytes:
    box = channel.encrypt(f"{topic}/{sender}", msgspec.msgpack.encode(message))
    return DIRECT + sender.encode() + box


def open_direct(channel: Channel, topic: str, payload: bytes) -> Direct:
    content = channel.decrypt(f"{topic}/{sender_of(payload)}", payload[1 + _ADDRESS_BYTES :])
    try:
        message: Direct = _direct.decode(content)
    except (msgspec.DecodeError, RecursionError):
        raise GarbageError("not a message between devices") from None
    return message


def sign_beacon(signer: Signer, beacon: Beacon) -> bytes:
    content = msgspec.msgpack.encode(beacon)
    return BEACON + signer.sign(b"covey beacon\0" + content) + content


def read_beacon(scheme: Ed25519, payload: bytes) -> Beacon:
    """Signed by the key in its certificate, which the caller must check."""
    signature, content = payload[1 : 1 + SIGNATURE_BYTES], payload[1 + SIGNATURE_BYTES :]
    try:
        beacon = msgspec.msgpack.decode(content, type=Beacon)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise GarbageError("not a beacon") from None
    scheme.verify(beacon.certificate.key, signature, b"covey beacon\0" + content)
    return beacon
