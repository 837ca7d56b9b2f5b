"""Makes join tokens from the aggregator's state folder."""

import os
import time
from pathlib import Path

from aggregator.brokers.choice import BrokerLocation
from aggregator.controls import Issue
from aggregator.fleet.roster import FleetState
from covey.combinations import objection_to_gateways
from covey.errors import InputError
from covey.job import Job
from covey.state.folder import load_secret
from covey.state.records import Records
from covey.wire.envelope import Signer
from covey.wire.token import ENROL_USER, Token, password_of, ticket_secret

KEY_FILE = "aggregator.key"


def new_issue(lifetime: float, uses: int, gateway: bool = False) -> Issue:
    """The request that puts a token on record. A lifetime or a number of uses of 0 is no limit."""
    return Issue(
        os.urandom(6).hex(), round(time.time() + lifetime) if lifetime else 0, uses, gateway
    )


def mint(folder: Path, records: Records, issue: Issue) -> Token:
    """Hand it to nobody until its request has been carried out."""
    secret, location = load_secret(folder / KEY_FILE), records.need("broker", BrokerLocation)
    fleet, job = records.need("fleet", FleetState), records.get("job", Job)
    if issue.gateway and job and (objection := objection_to_gateways(job)):
        raise InputError(objection)
    signer = Signer(secret)
    return Token(
        location.url,
        fleet.id,
        signer.public,
        issue.ticket,
        ticket_secret(secret, issue.ticket),
        location.pin,
        password_of(secret, ENROL_USER) if location.port else "",
        fleet.authority,
        signer.exchange_key,
    )
