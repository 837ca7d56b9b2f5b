"""Finds out whether a copy of this state folder already runs the fleet on the same broker.

On each connection an aggregator asks, under a seal that only its own key can make. One that has
been connected for a while answers, and the one that asked gives way.
"""

import os
from typing import NamedTuple

from covey.errors import GarbageError
from covey.events import Connected, Publish, Received
from covey.wire.envelope import Signer
from covey.wire.topics import Lane, topic

_ADDRESS = "_aggregator_"
_ASK, _HERE = b"?", b"!"
_SETTLED_SECONDS = 2.0


class RivalNews(NamedTuple):
    """What to do about an event."""

    say: Publish | None = None
    is_second: bool = False


class RivalWatch:
    """It does no I/O."""

    def __init__(self, fleet: str, signer: Signer) -> None:
        self.topic = topic(fleet, _ADDRESS, Lane.UP)
        self._channel = signer.channel(signer.exchange_key)
        self._nonce, self._since = b"", 0.0

    def take(self, event: object, now: float) -> RivalNews:
        if isinstance(event, Connected):
            self._nonce, self._since = os.urandom(16), now
            return RivalNews(self._sealed(_ASK + self._nonce))
        if not (isinstance(event, Received) and event.topic == self.topic):
            return RivalNews()
        try:
            content = self._channel.decrypt(self.topic, event.payload)
        except GarbageError:
            return RivalNews()
        kind, nonce = content[:1], content[1:]
        if kind == _HERE or nonce == self._nonce:
            return RivalNews(is_second=kind == _HERE and nonce == self._nonce)
        # Of two that start together, the one with the lower nonce stays.
        stays = now >= self._since + _SETTLED_SECONDS or self._nonce < nonce
        return RivalNews(self._sealed(_HERE + nonce if stays else _ASK + self._nonce))

    def _sealed(self, content: bytes) -> Publish:
        return Publish(self.topic, self._channel.encrypt(self.topic, content))
