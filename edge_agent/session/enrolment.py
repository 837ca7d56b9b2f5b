"""A device's side of the handshake, and what it keeps of it."""

import msgspec

from covey.events import Publish
from covey.state.records import Records
from covey.wire.envelope import Signer
from covey.wire.handshake import KEY_REQUEST, read_key_offer, seal_join
from covey.wire.messages import Join, Message
from covey.wire.token import hash_password, join_proof, password_of
from covey.wire.topics import Lane, address_of, topic
from edge_agent.session.identity import Identity


class _Stored(msgspec.Struct):
    enrolled_with: bytes = b""
    """The ticket and the name that it joined with. Given others, it joins again."""
    seq: int = 0
    aggregator_key: bytes = b""
    exchange_key: bytes = b""
    """The two keys of the aggregator that welcomed it."""


class DeviceEnrolment:
    """Asks to join, and then seals, opens and numbers the device's messages."""

    def __init__(self, identity: Identity, signer: Signer, records: Records) -> None:
        self._identity, self._signer, self._records = identity, signer, records
        self.address = address_of(signer.public)
        self._stored = records.get("session", _Stored) or _Stored()
        token = identity.token
        self._terms = token.ticket.serial + identity.name.encode()
        known = self._stored.exchange_key if self._stored.aggregator_key == token.key else b""
        self.welcomed = bool(known) and self._stored.enrolled_with == self._terms
        self._exchange_key = token.exchange_key or known
        self._channel = signer.channel(self._exchange_key) if self._exchange_key else None

    def topic(self, lane: Lane) -> str:
        return topic(self._identity.token.fleet, self.address, lane)

    def request(self, *, trial: bool = False) -> Publish:
        """To join, or first for the aggregator's exchange key, if it lacks that."""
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
        self._exchange_key = read_key_offer(payload, self._identity.token, self._signer.scheme)
        self._channel = self._signer.channel(self._exchange_key)
        return None

    def seal(self, message: Message) -> Publish:
        assert self._channel is not None
        name = self.topic(Lane.UP)
        return Publish(name, self._channel.seal(name, message))

    def on_welcome(self) -> bool:
        """Whether the device is new to the fleet under this token."""
        new, self.welcomed = self._stored.enrolled_with != self._terms, True
        key = self._identity.token.key
        self._stored = _Stored(self._terms, self._stored.seq, key, self._exchange_key)
        self._records.put("session", self._stored)
        return new

    def next_seq(self) -> int:
        self._stored.seq += 1
        self._records.put("session", self._stored)
        return self._stored.seq

    def skip_to(self, seq: int) -> None:
        self._stored.seq = max(self._stored.seq, seq)
