"""Opens recorded traffic, as only the holder of an aggregator's key can."""

import contextlib

from covey.errors import GarbageError
from covey.wire.envelope import Signer
from covey.wire.handshake import open_join
from covey.wire.topics import Lane, parse
from simulations.virtual import World


class Wiretap:
    """It learns each device's channel from its join request, so it must read them in order."""

    def __init__(self, *secrets):
        self.signers = [Signer(secret) for secret in secrets]
        self.channels, self._exchange_keys = {}, {}

    def channel(self, topic):
        return self.channels[topic.rpartition("/")[0]]

    def read(self, topic, payload):
        """None for what is not sealed for these keys, such as a key request or a key offer."""
        if parse(topic)[1] != Lane.JOIN:
            with contextlib.suppress(GarbageError, KeyError):
                return self.channel(topic).open(topic, payload)
            device = topic.rpartition("/")[0]
            for signer in self.signers if device in self._exchange_keys else ():  # It has rotated.
                with contextlib.suppress(GarbageError):
                    channel = signer.channel(self._exchange_keys[device])
                    message, self.channels[device] = channel.open(topic, payload), channel
                    return message
            return None
        for signer in self.signers:
            with contextlib.suppress(GarbageError):
                request = open_join(signer, topic, payload)
                self.channels[topic.rpartition("/")[0]] = request.channel
                self._exchange_keys[topic.rpartition("/")[0]] = request.exchange_key
                return request.join
        return None


class OpenWorld(World):
    """A world that has the keys of its aggregator and its gateways."""

    def __init__(self, seed):
        super().__init__(seed)
        self.tap = Wiretap()
        self._opened = {}

    def secret(self, name):
        secret = super().secret(name)
        if name.startswith(("aggregator", "site ")):
            self.tap.signers.append(Signer(secret))
        return secret

    def read(self, message):
        key = message.topic, message.payload
        if key not in self._opened:
            self._opened[key] = self.tap.read(*key)
        return self._opened[key]

    def seal(self, topic, message):
        """As the topic's own device or aggregator would."""
        return self.tap.channel(topic).seal(topic, message)


def forge(topic, message):
    """As a stranger would."""
    stranger = Signer(b"s" * 32)
    return stranger.channel(stranger.exchange_key).seal(topic, message)
