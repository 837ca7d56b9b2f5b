"""`covey doctor`'s calls: to the fleet, which says whether it would let the device in, and to
the sensors' topic.
"""

import contextlib
import math
from dataclasses import dataclass, field
from itertools import compress

from covey.data import Payload
from covey.data.columns import ColumnNames
from covey.data.payload_rows import PayloadRows
from covey.errors import CoveyError, GarbageError
from covey.events import KeysShown, LinkLimits, Received
from covey.job.data import Data
from covey.job.traffic import LinkSettings
from covey.reactor import Reactor
from covey.state.records import MemoryStore, Records
from covey.wire.chunks import CHUNK_BYTES
from covey.wire.envelope import Signer
from covey.wire.fragments import filler
from covey.wire.link import REPLY_SECONDS, Dial, Link
from covey.wire.messages import Welcome
from covey.wire.topics import Lane
from edge_agent.serving.connection import Message, subscribe
from edge_agent.serving.places import Topic
from edge_agent.session.enrolment import DeviceEnrolment
from edge_agent.session.identity import Identity
from edge_agent.session.trust import DeviceTrust
from edge_agent.settings import BrokerRoute, with_login

ANSWER_SECONDS = 10.0
_REPEAT_SECONDS = 2.0


@dataclass
class Call:
    """What came of one attempt to reach the fleet's broker and its aggregator."""

    fault: CoveyError | None = None
    """Why the broker was not reached."""
    dates_ignored: bool = False
    welcome: Welcome | None = None
    limits: LinkLimits = field(default_factory=LinkLimits)
    large_fault: CoveyError | None = None
    """Why a packet as large as the agent's did not get through."""


def call_fleet(
    route: BrokerRoute, identity: Identity, settings: LinkSettings, *, erased: bool = False
) -> Call:
    """It asks whether it would be let in; or once forgotten, says that it is `erased`."""
    signer, reactor = Signer(identity.secret), Reactor()
    trust = DeviceTrust(identity.trusted, signer.scheme)
    enrolment = DeviceEnrolment(identity, trust, signer, Records(MemoryStore()))
    link, call, ask_at, give_up = Link(reactor), Call(), 0.0, math.inf
    try:
        while call.welcome is None and reactor.now() < give_up:
            endpoint = with_login(route.to(trust.trust), trust.token, identity.secret)
            link.want(Dial(endpoint, (enrolment.topic(Lane.WELCOME),), settings.keepalive))
            for event in link.poll():
                if isinstance(event, KeysShown):
                    with contextlib.suppress(GarbageError):
                        link.failures -= enrolment.follow(event.chain)
                elif isinstance(event, Received):
                    with contextlib.suppress(GarbageError):
                        match enrolment.open(Lane.WELCOME, event.payload):
                            case None:
                                ask_at = 0.0
                            case Welcome() as welcome:
                                call.welcome = welcome
            # A certificate that is refused only for its dates gets a second try, as with an agent.
            if link.fault and link.failures > (not link.check_dates):
                call.fault = link.fault
                break
            if link.connected and reactor.now() >= ask_at:
                link.publish(enrolment.request(trial=not erased, erased=erased))
                ask_at = reactor.now() + _REPEAT_SECONDS
                give_up = min(give_up, reactor.now() + ANSWER_SECONDS)
            reactor.wait(0 if call.welcome else link.wake_at)
        # Covey's own brokers take any message. Another may limit devices, and not the aggregator.
        if call.welcome and not (erased or trust.token.password or link.limits.packet):
            link.publish(filler(enrolment.topic(Lane.JOIN), CHUNK_BYTES + 200))
            call.large_fault = None if link.close(REPLY_SECONDS) else link.fault
    finally:
        link.close()
    call.dates_ignored, call.limits = not link.check_dates, link.limits
    return call


@dataclass
class Heard:
    """What came on the sensors' topic in `ANSWER_SECONDS`."""

    lacking: list[str]
    """The job's channels that no live payload brought."""
    live: bool = False
    retained: bool = False


def listen(sensors: Topic, data: Data | None) -> Heard:
    reactor, heard = Reactor(), Heard(list(data.channels) if data else [])
    connection, give_up = subscribe(sensors, reactor.wake), reactor.now() + ANSWER_SECONDS
    reader = PayloadRows(ColumnNames(data), "none") if data else None
    with contextlib.closing(connection):
        while (heard.lacking or not heard.live) and (now := reactor.now()) < give_up:
            if connection.fault:
                raise CoveyError(connection.fault)
            reactor.wait(give_up)
            messages = [event for event in connection.poll() if isinstance(event, Message)]
            live = [
                Payload(each.topic, each.payload, now) for each in messages if not each.retained
            ]
            heard.live |= bool(live)
            heard.retained |= len(live) < len(messages)
            if data and reader and live:
                list(reader.read(live))
                found = set(compress(data.channels, reader.reported))
                heard.lacking = [name for name in heard.lacking if name not in found]
    return heard
