"""`covey doctor`'s calls: to the fleet, which says whether it would let the device in, and to
the sensors' topic.
"""

import contextlib
import math
from dataclasses import dataclass
from itertools import compress

from covey.data import Payload
from covey.data.columns import ColumnNames
from covey.data.payload_rows import PayloadRows
from covey.errors import CoveyError, GarbageError
from covey.events import Received
from covey.job.data import Data
from covey.reactor import Reactor
from covey.state.records import MemoryStore, Records
from covey.wire.endpoint import Endpoint
from covey.wire.envelope import Signer
from covey.wire.link import Dial, Link
from covey.wire.messages import Welcome
from covey.wire.topics import Lane
from edge_agent.serving.places import Topic
from edge_agent.session.enrolment import Enrolment
from edge_agent.session.identity import Identity
from edge_agent.settings import with_login

ANSWER_SECONDS = 10.0
_REPEAT_SECONDS = 2.0
_KEEPALIVE = 30


@dataclass
class Call:
    """What came of one attempt to reach the fleet's broker and its aggregator."""

    fault: CoveyError | None = None
    """Why the broker was not reached."""
    dates_ignored: bool = False
    welcome: Welcome | None = None


def call_fleet(endpoint: Endpoint, identity: Identity) -> Call:
    endpoint, reactor = with_login(endpoint, identity), Reactor()
    enrolment = Enrolment(identity, Signer(identity.secret), Records(MemoryStore()))
    link, call, ask_at, give_up = Link(reactor), Call(), 0.0, math.inf
    link.want(Dial(endpoint, (enrolment.topic(Lane.WELCOME),), _KEEPALIVE))
    try:
        while call.welcome is None and reactor.now() < give_up:
            for event in link.poll():
                if isinstance(event, Received):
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
                link.publish(enrolment.request(trial=True))
                ask_at = reactor.now() + _REPEAT_SECONDS
                give_up = min(give_up, reactor.now() + ANSWER_SECONDS)
            reactor.wait(0 if call.welcome else link.wake_at)
    finally:
        link.close()
    call.dates_ignored = not link.check_dates
    return call


def unheard(sensors: Topic, data: Data | None) -> list[str] | None:
    """The job's channels that no payload brings in time. None if no payload comes at all."""
    reactor, lacking = Reactor(), None
    link, give_up = Link(reactor), reactor.now() + ANSWER_SECONDS
    link.want(Dial(sensors.endpoint, (sensors.name,), _KEEPALIVE))
    reader = PayloadRows(ColumnNames(data), "none") if data else None
    try:
        while lacking != [] and (now := reactor.now()) < give_up:
            received = (event for event in link.poll() if isinstance(event, Received))
            if payloads := [Payload(each.topic, each.payload, now) for each in received]:
                if not (data and reader):
                    return []
                list(reader.read(payloads))
                heard = set(compress(data.channels, reader.reported))
                lacking = [name for name in lacking or data.channels if name not in heard]
            elif link.fault and link.failures > (not link.check_dates):
                raise link.fault
            else:
                reactor.wait(min(link.wake_at, give_up))
    finally:
        link.close()
    return lacking
