"""The embedded broker's process: amqtt, with the logins and topics of a supervised Mosquitto.

It has no TLS, so it is for loopback only. It runs in the folder that holds the logins.
"""

import asyncio
import logging
import signal
import sys
from pathlib import Path
from typing import Any

from amqtt.broker import Broker
from amqtt.contexts import Action
from amqtt.plugins.base import BaseAuthPlugin, BaseTopicPlugin

from aggregator.brokers.logins import AGGREGATOR_USER, is_login, is_neighbour, without_login
from covey.wire.token import ENROL_USER
from covey.wire.topics import Lane, parse


class Logins(BaseAuthPlugin):
    """Admits a client that has a login, and notes whose topics it may use."""

    async def authenticate(self, *, session: Any) -> bool:
        # amqtt sends a will whatever the topic, and lets a failed login alter a kept session.
        session.will_flag, session.covey_user, session.covey_addresses = False, None, frozenset()
        if session.username and is_login(Path(), session.username, session.password or ""):
            session.covey_user, session.covey_addresses = session.username, {session.username}
        elif not session.username and (addresses := without_login(Path())):
            # Their messages are sealed, and a fleet whose devices all have logins has no such way.
            session.covey_user, session.covey_addresses = ENROL_USER, addresses
        return session.covey_user is not None


class OwnTopics(BaseTopicPlugin):
    """A device has its own topics and its neighbours' inboxes. A token can only ask to join."""

    async def topic_filtering(self, *, session: Any, topic: str, action: Any) -> bool:
        if session.covey_user == AGGREGATOR_USER:
            return True
        (address, lane), writing = parse(topic), action == Action.PUBLISH
        if lane == (Lane.JOIN if writing else Lane.WELCOME):
            return session.covey_user == ENROL_USER and address != "+"
        if writing and lane == Lane.DOWN:
            return is_neighbour(Path(), session.covey_user, topic)
        return lane == (Lane.UP if writing else Lane.DOWN) and address in session.covey_addresses


async def _serve(address: str) -> None:
    config = {
        "listeners": {"default": {"type": "tcp", "bind": address}},
        "plugins": {f"{__name__}.{each.__name__}": {} for each in (Logins, OwnTopics)},
        "session_expiry_interval": 1,  # Each connection has a new id, so no session is reused.
    }
    await Broker(config).start()
    logging.disable()  # It logs a traceback for each device that drops, which would fill a disk.
    await asyncio.Event().wait()


if __name__ == "__main__":
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # It reads the logins anew for each client.
    asyncio.run(_serve(sys.argv[1]))
