"""`covey doctor`'s calls: to the fleet, which says whether it would let the device in, and to
the sensors' topic.
"""

import math
from dataclasses import dataclass
from itertools import compress

from covey.data import Payload
from covey.data.columns import ColumnNames
from covey.data.payload_rows import PayloadRows
from covey.errors import CoveyError, GarbageError
from covey.events import Publish, Received
from covey.job.data import Data
from covey.reactor import Reactor
from covey.wire.endpoint import Endpoint
from covey.wire.envelope import Signer, unseal
from covey.wire.link import Dial, Link
from covey.wire.messages import Join, Welcome
from covey.wire.token import Token, join_proof
from covey.wire.topics import Lane, address_of, topic
from edge_agent.serving.places import Topic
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
    endpoint, token, name = with_login(endpoint, identity), identity.token, identity.name
    signer, reactor = Signer(identity.secret), Reactor()
    outbox, inbox = (
        topic(token.fleet, address_of(signer.public), lane) for lane in (Lane.JOIN, Lane.WELCOME)
    )
    proof = join_proof(token.secret, signer.public, name)
    question = signer.seal(outbox, Join(name, signer.public, token.ticket, proof, trial=True))
    link, call, ask_at, give_up = Link(reactor), Call(), 0.0, math.inf
    link.want(Dial(endpoint, (inbox,), _KEEPALIVE))
    try:
        while call.welcome is None and reactor.now() < give_up:
            for event in link.poll():
                if isinstance(event, Received):
                    call.welcome = call.welcome or _welcome(inbox, event.payload, token)
            # A certificate that is refused only for its dates gets a second try, as with an agent.
            if link.fault and link.failures > (not link.check_dates):
                call.fault = link.fault
                break
            if link.connected and reactor.now() >= ask_at:
                link.publish(Publish(outbox, question))
                ask_at = reactor.now() + _REPEAT_SECONDS
                give_up = min(give_up, reactor.now() + ANSWER_SECONDS)
            reactor.wait(0 if call.welcome else link.wake_at)
    finally:
        link.close()
    call.dates_ignored = not link.check_dates
    return call


def _welcome(inbox: str, payload: bytes, token: Token) -> Welcome | None:
    try:
        message = unseal(inbox, payload, token.key)
    except GarbageError:
        return None
    return message if isinstance(message, Welcome) else None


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
