"""Whose word a device takes, and where it finds them: its token, after each rotation and move."""

from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from covey.errors import GarbageError
from covey.wire.envelope import Ed25519
from covey.wire.messages import Release, Ticket
from covey.wire.roots import DIGEST_BYTES, follow
from covey.wire.token import Token


class Trust(msgspec.Struct, frozen=True):
    """It is kept in a file of its own, so that damaged records never bring an old key back."""

    token: Token
    released: tuple[bytes, ...] = ()
    chain: bytes = b""
    """Of the aggregator, which alone can sign a release. A gateway passes it on."""
    left: tuple[str, ...] = ()
    """The brokers that the fleet has moved from."""
    fallback: Token | None = None
    """As it was before the last move, until the fleet has answered at its new address."""
    replaced: tuple[bytes, ...] = ()
    """The online keys that it has been rotated away from."""
    referred_with: Ticket | None = None
    """If `token` is an intake worker's: that with which the device asked the aggregator."""


@dataclass(frozen=True, slots=True)
class Trusted:
    """An effect: store this before anything more is sent."""

    trust: Trust


def newer(stored: Trust | None, given: Token) -> Trust:
    """An agent is often started with the token that it first joined with.

    A token with a key that the device has never had is its owner's word against the chain.
    """
    if stored is None:
        return Trust(given)
    if stored.referred_with == given.ticket:
        return stored
    known = given.key in (stored.token.key, *stored.replaced)
    if known and (stored.token.version > given.version or stored.token.ticket == given.ticket):
        return stored
    return Trust(given, replaced=stored.replaced)


class DeviceTrust:
    """The one writer of a device's `Trust`. Its methods raise `GarbageError` for a false chain."""

    def __init__(self, trust: Trust, scheme: Ed25519) -> None:
        self.trust = self._stored = trust
        self._scheme = scheme
        self.before_referral: Trust | None = None
        """Until the worker has let it in, a referral is not stored, and can be given up."""

    @property
    def token(self) -> Token:
        return self.trust.token

    def drain(self) -> list[Trusted]:
        if self.before_referral:
            return []
        changed, self._stored = self.trust is not self._stored, self.trust
        return [Trusted(self.trust)] if changed else []

    def follow(self, chain: bytes) -> bool:
        """That of its own aggregator or gateway. True if it brought a newer version."""
        before = token = self.token
        for root in follow(chain, token.version, token.root or token.key, token.key, self._scheme):
            if root.version == self.token.version:
                continue
            token = replace(
                self.token,
                version=root.version,
                root=root.root,
                key=root.key,
                exchange_key=root.exchange_key,
                pin=root.pin,
                broker=root.broker or self.token.broker,
                password="" if root.own_broker else self.token.password,
            )
            trust = replace(
                self.trust, token=token, replaced=(*self.trust.replaced, self.token.key)
            )
            if root.broker:
                fallback = trust.fallback or self.token
                trust = replace(trust, left=(*trust.left, self.token.broker), fallback=fallback)
            self.trust = (
                trust if token.authority else replace(trust, released=root.released, chain=chain)
            )
        return self.token is not before

    def take_referral(self, workers: Token) -> None:
        """Releases are still those of the aggregator, whatever the worker's token says."""
        own, self.before_referral = self.token, self.before_referral or self.trust
        key, root, version = own.signer_of_releases
        token = replace(workers, authority=key, authority_root=root, authority_version=version)
        self.trust = replace(
            self.trust,
            token=token,
            left=self.trust.left + (own.broker,) * (own.broker != token.broker),
            fallback=None,
            referred_with=self.trust.referred_with or own.ticket,
        )

    def end_referral(self, *, welcomed: bool) -> None:
        if self.before_referral and not welcomed:
            self.trust = self.before_referral
        self.before_referral = None

    def follow_authority(self, chain: bytes) -> None:
        """That of the aggregator beyond its gateway."""
        token = self.token
        if not token.authority or chain == self.trust.chain:
            return
        version, root_key = token.authority_version, token.authority_root or token.authority
        for root in follow(chain, version, root_key, token.authority, self._scheme):
            token = replace(
                token, authority=root.key, authority_root=root.root, authority_version=root.version
            )
            self.trust = replace(self.trust, token=token, released=root.released, chain=chain)

    def on_answered(self) -> None:
        if self.trust.fallback:
            self.trust = replace(self.trust, fallback=None)

    def is_signed(self, release: Release) -> bool:
        token = self.token
        try:
            self._scheme.verify(token.authority or token.key, release.signature, release.signed)
        except GarbageError:
            return release.digest[:DIGEST_BYTES] in self.trust.released
        return True
