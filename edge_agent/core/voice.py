"""How a device speaks to its aggregator: signed, numbered and metered."""

from dataclasses import dataclass, field

import msgspec

from covey.events import Publish
from covey.state.records import Records
from covey.wire.envelope import Signer, unseal
from covey.wire.logins import hash_password, password_of
from covey.wire.messages import Join, Message
from covey.wire.token import Token, join_proof
from covey.wire.topics import Lane, address_of, topic
from edge_agent.core.meter import Meter


@dataclass(frozen=True)
class Identity:
    name: str
    secret: bytes = field(repr=False)
    token: Token
    tags: dict[str, str] = field(default_factory=dict)
    may_upload: bool = False
    """Its owner lets raw windows leave it."""
    least_group: int = 0
    """Its owner requires secure aggregation among this many devices; 0 if not."""


class _Standing(msgspec.Struct):
    enrolled_with: bytes = b""
    """The ticket and the name that it joined with. Given others, it joins again."""
    seq: int = 0


class Voice:
    def __init__(self, identity: Identity, records: Records, meter: Meter) -> None:
        self._identity, self._records, self._meter = identity, records, meter
        self.signer = Signer(identity.secret)
        self._standing = records.get("standing", _Standing) or _Standing()
        self.address = address_of(self.signer.public)
        self._terms = identity.token.ticket.serial + identity.name.encode()
        self.enrolled = self._standing.enrolled_with == self._terms
        self.outgoing: list[Publish] = []

    @property
    def inbox(self) -> str:
        """The one topic that the device subscribes to."""
        return self._topic(Lane.DOWN if self.enrolled else Lane.WELCOME)

    def _topic(self, lane: Lane) -> str:
        return topic(self._identity.token.fleet, self.address, lane)

    def hear(self, payload: bytes) -> Message:
        return unseal(self.inbox, payload, self._identity.token.key)

    def say(self, message: Message, now: float, *, idle: bool = False) -> None:
        name = self._topic(Lane.JOIN if isinstance(message, Join) else Lane.UP)
        payload = self.signer.seal(name, message)
        self._meter.message(name, payload, now, idle=idle)
        self.outgoing.append(Publish(name, payload))

    def ask_to_join(self, now: float) -> None:
        me, key = self._identity, self.signer.public
        proof = join_proof(me.token.secret, key, me.name)
        login = hash_password(password_of(me.secret)) if me.token.pin else b""
        self.say(Join(me.name, key, me.token.ticket, proof, login), now)

    def unanswered(self, calls: int) -> bool:
        """Now and then, try the other door; true if so.

        An aggregator that was restored from a backup may not know the device. One that does
        know it welcomes it again, whatever has become of its token.
        """
        was_enrolled = self._standing.enrolled_with == self._terms
        enrolled, self.enrolled = self.enrolled, was_enrolled and calls % 12 < 10
        return enrolled != self.enrolled

    def welcomed(self) -> None:
        self.enrolled = True
        self._standing.enrolled_with = self._terms
        self._records.put("standing", self._standing)

    def next_seq(self) -> int:
        self._standing.seq += 1
        self._records.put("standing", self._standing)
        return self._standing.seq

    def skip_past(self, seq: int) -> None:
        self._standing.seq = max(self._standing.seq, seq)
