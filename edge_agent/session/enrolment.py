"""A device's side of the handshake, and what it keeps of it."""

import msgspec

from covey.errors import GarbageError, InputError
from covey.events import Publish
from covey.state.records import Records
from covey.wire.envelope import Signer
from covey.wire.handshake import KEY_REQUEST, read_key_offer, seal_join
from covey.wire.messages import Join, Message
from covey.wire.roots import CHAIN
from covey.wire.token import decode_token, hash_password, join_proof, password_of
from covey.wire.topics import Lane, address_of, topic
from edge_agent.session.identity import Identity
from edge_agent.session.trust import DeviceTrust

_REFERRED_TRIES = 5


class _Stored(msgspec.Struct):
    enrolled_with: bytes = b""
    """The ticket and the name that it joined with. Given others, it joins again."""
    seq: int = 0
    aggregator_key: bytes = b""
    exchange_key: bytes = b""
    """The two keys of the aggregator that welcomed it."""


class DeviceEnrolment:
    """Asks to join, and then seals, opens and numbers the device's messages."""

    def __init__(
        self, identity: Identity, trust: DeviceTrust, signer: Signer, records: Records
    ) -> None:
        self._identity, self._trust, self._signer, self._records = identity, trust, signer, records
        self.address, self._referred_tries = address_of(signer.public), 0
        self._stored = records.get("session", _Stored) or _Stored()
        token = trust.token
        known = self._stored.exchange_key if self._stored.aggregator_key == token.key else b""
        self.welcomed = bool(known) and self._stored.enrolled_with == self._terms
        self._use(token.exchange_key or known)

    @property
    def _terms(self) -> bytes:
        return self._trust.token.ticket.serial + self._identity.name.encode()

    def take_referral(self, token: str) -> None:
        """It is to ask an intake worker instead. Raises `GarbageError` if that is no token."""
        try:
            self._trust.take_referral(decode_token(token))
        except InputError:
            raise GarbageError("not a token") from None
        self.welcomed, self._referred_tries = False, 0
        self._use(self._trust.token.exchange_key)

    def gives_up_referral(self) -> bool:
        """Counts a try. After a few it asks the aggregator again, which may know better."""
        self._referred_tries += 1
        if given_up := bool(self._trust.before_referral) and self._referred_tries > _REFERRED_TRIES:
            self._trust.end_referral(welcomed=False)
            self._use(self._trust.token.exchange_key)
        return given_up

    def _use(self, exchange_key: bytes) -> None:
        self._exchange_key = exchange_key
        self._channel = self._signer.channel(exchange_key) if exchange_key else None

    def follow(self, chain: bytes) -> bool:
        """True if it brings newer keys or a new address. Raises `GarbageError` if it is forged."""
        if newer := self._trust.follow(chain):
            self._use(self._trust.token.exchange_key)
            if self.welcomed:
                self.on_welcome()
        return newer

    def topic(self, lane: Lane) -> str:
        return topic(self._trust.token.fleet, self.address, lane)

    def request(self, *, trial: bool = False, erased: bool = False) -> Publish:
        """To join, or first for the aggregator's exchange key, if it lacks that."""
        name, me, key = self.topic(Lane.JOIN), self._identity, self._signer.public
        if self._channel is None:
            return Publish(name, KEY_REQUEST)
        token = self._trust.token
        login = hash_password(password_of(me.secret)) if token.password and not trial else b""
        proof = join_proof(token.secret, key, me.name)
        join = Join(me.name, key, token.ticket, proof, login, trial, erased)
        return Publish(name, seal_join(self._signer, self._channel, name, join))

    def open(self, lane: Lane, payload: bytes) -> Message | None:
        """None if it brought the key to speak with. Raises `GarbageError` if it is of no use."""
        if payload[:1] == CHAIN:
            if not self.follow(payload):
                raise GarbageError("it has those keys already")
            return None
        if self._channel:
            return self._channel.open(self.topic(lane), payload)
        self._use(read_key_offer(payload, self._trust.token, self._signer.scheme))
        return None

    def seal(self, message: Message) -> Publish:
        assert self._channel is not None
        name = self.topic(Lane.UP)
        return Publish(name, self._channel.seal(name, message))

    def on_welcome(self) -> bool:
        """Whether the device is new to the fleet under this token."""
        new, self.welcomed = self._stored.enrolled_with != self._terms, True
        self._trust.end_referral(welcomed=True)
        key = self._trust.token.key
        self._stored = _Stored(self._terms, self._stored.seq, key, self._exchange_key)
        self._records.put("session", self._stored)
        return new

    def next_seq(self) -> int:
        self._stored.seq += 1
        self._records.put("session", self._stored)
        return self._stored.seq

    def skip_to(self, seq: int) -> bool:
        """Whether the aggregator has heard more than the records know of."""
        before, self._stored.seq = self._stored.seq, max(self._stored.seq, seq)
        return seq > before
