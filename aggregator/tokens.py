"""Makes join tokens from the aggregator's state folder, without writing to it."""

import os
import time
from pathlib import Path

from aggregator.brokers.choice import BrokerLocation
from aggregator.fleet.roster import FleetState
from covey.combinations import objection_to_gateways
from covey.errors import InputError
from covey.job import Job
from covey.state.folder import load_secret
from covey.state.records import Records
from covey.wire.envelope import Signer
from covey.wire.messages import Ticket
from covey.wire.token import ENROL_USER, Token, password_of, ticket_secret

KEY_FILE = "aggregator.key"


def mint(
    folder: Path, records: Records, lifetime: float, uses: int = 0, gateway: bool = False
) -> Token:
    """A lifetime or a number of uses of 0 is no limit."""
    secret, location = load_secret(folder / KEY_FILE), records.need("broker", BrokerLocation)
    ticket = Ticket(os.urandom(6), round(time.time() + lifetime) if lifetime else 0, uses, gateway)
    fleet, job = records.need("fleet", FleetState), records.get("job", Job)
    if gateway and job and (objection := objection_to_gateways(job)):
        raise InputError(objection)
    return Token(
        location.url,
        fleet.id,
        Signer(secret).public,
        ticket,
        ticket_secret(secret, ticket),
        location.pin,
        password_of(secret, ENROL_USER) if location.pin else "",
        fleet.authority,
    )
