"""What both cores take and return.

A core is a state machine: `handle(event, now)` returns effects, and `wake_at` says when it next
needs a `Tick`. A shell applies the effects in order. A `Save` always comes first, and must be
durable before any `Publish` that follows it leaves the process.
"""

import enum
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Received:
    """A message has come from the broker."""

    topic: str
    payload: bytes


@dataclass(frozen=True, slots=True)
class KeysShown:
    """The broker's TLS key is not the pinned one, and its certificate has this chain to say why."""

    chain: bytes


@dataclass(frozen=True, slots=True)
class Connected:
    """The link is up and subscribed."""


@dataclass(frozen=True, slots=True)
class Disconnected:
    """The link is down."""


class Failure(enum.Enum):
    """How a connection, or an attempt at one, ended."""

    UNREACHED = enum.auto()
    """Nothing took the connection."""
    CUT_OFF = enum.auto()
    """It was lost or closed, and no reason was given."""
    REFUSED = enum.auto()
    """The TLS handshake, the login or the subscription was turned down."""


@dataclass(frozen=True, slots=True)
class LinkFailed:
    """The link has ended, or did not come up, though it was wanted."""

    how: Failure
    cause: str = ""


@dataclass(frozen=True, slots=True)
class LinkLimits:
    """What the broker, or the path to it, has been found to allow. 0 is no limit."""

    keepalive: int = 0
    """Seconds between pings."""
    packet: int = 0
    """Bytes."""


@dataclass(frozen=True, slots=True)
class Overhead:
    """MQTT bytes that carried no message, and what a carrier is estimated to bill for them."""

    up: int
    down: int
    billed: int


@dataclass(frozen=True, slots=True)
class Tick:
    """The time that the core asked to be woken at has come."""


@dataclass(frozen=True, slots=True)
class Save:
    """An effect: change these records."""

    writes: dict[str, bytes | None]
    """Applied all or nothing. None deletes a record."""
    final: bool = False
    """No recovery may undo it, and nothing that it deletes may linger in a file."""


@dataclass(frozen=True, slots=True)
class Publish:
    """An effect: send this message."""

    topic: str
    payload: bytes


@dataclass(frozen=True, slots=True)
class Notice:
    """A line for the operator's log."""

    text: str
    warning: bool = False


LinkEvent = Received | KeysShown | Connected | Disconnected | LinkFailed | LinkLimits | Overhead


@dataclass(frozen=True, slots=True)
class FromSite:
    """An event of a device's second link, to the broker at its site."""

    event: LinkEvent


@dataclass(frozen=True, slots=True)
class ToSite:
    """An effect: send this message on that link."""

    message: Publish


@dataclass(slots=True)
class Clock:
    """The time of the event in hand. A core sets it, and its parts read it."""

    now: float
