"""A device's side of the handshake, and what it keeps of it."""

import contextlib

import msgspec

from covey.errors import GarbageError
from covey.events import Publish
from covey.state.records import Records
from covey.wire.envelope import Channel, Signer
from covey.wire.handshake import KEY_REQUEST, read_key_offer, seal_join
from covey.wire.messages import Join, Message
from covey.wire.token import hash_password, join_proof, password_of
from covey.wire.topics import Lane, address_of, topic
from edge_agent.session.identity import Identity


class _Stored(msgspec.Struct):
    enrolled_with: bytes = b""
    """The ticket and the name that it joined with. Given others, it joins again."""
    seq: int = 0
    key_offer: bytes = b""
    """That of the aggregator which welcomed it."""


class Enrolment:
    """Asks to join, and then seals, opens and numbers the device's messages."""

    def __init__(self, identity: Identity, signer: Signer, records: Records) -> None:
        self._identity, self._signer, self._records = identity, signer, records
        self.address = address_of(signer.public)
        self._stored = records.get("session", _Stored) or _Stored()
        self._terms = identity.token.ticket.serial + identity.name.encode()
        self._channel: Channel | None = None
        self._offer = b""
        with contextlib.suppress(GarbageError):  # It has none, or its token has a newer key.
            self._take_offer(self._stored.key_offer)
        self.welcomed = bool(self._channel) and self._stored.enrolled_with == self._terms

    def topic(self, lane: Lane) -> str:
        return topic(self._identity.token.fleet, self.address, lane)

    def request(self, *, trial: bool = False) -> Publish:
        """For the aggregator's exchange key, or once it has that, to join."""
        name, me, key = self.topic(Lane.JOIN), self._identity, self._signer.public
        if self._channel is None:
            return Publish(name, KEY_REQUEST)
        login = hash_password(password_of(me.secret)) if me.token.password and not trial else b""
        proof = join_proof(me.token.secret, key, me.name)
        join = Join(me.name, key, me.token.ticket, proof, login, trial)
        return Publish(name, seal_join(self._signer, self._channel, name, join))

    def open(self, lane: Lane, payload: bytes) -> Message | None:
        """None if it was the aggregator's exchange key. Raises `GarbageError` for all else."""
        if self._channel:
            return self._channel.open(self.topic(lane), payload)
        self._take_offer(payload)
        return None

    def seal(self, message: Message) -> Publish:
        assert self._channel is not None
        name = self.topic(Lane.UP)
        return Publish(name, self._channel.seal(name, message))

    def on_welcome(self) -> bool:
        """Whether the device is new to the fleet under this token."""
        new, self.welcomed = self._stored.enrolled_with != self._terms, True
        self._stored.enrolled_with, self._stored.key_offer = self._terms, self._offer
        self._records.put("session", self._stored)
        return new

    def next_seq(self) -> int:
        self._stored.seq += 1
        self._records.put("session", self._stored)
        return self._stored.seq

    def skip_to(self, seq: int) -> None:
        self._stored.seq = max(self._stored.seq, seq)

    def _take_offer(self, offer: bytes) -> None:
        exchange_key = read_key_offer(offer, self._identity.token, self._signer.scheme)
        self._channel, self._offer = self._signer.channel(exchange_key), offer
