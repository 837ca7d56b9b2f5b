"""Makes join tokens from the aggregator's state folder."""

import os
import time
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from aggregator.brokers.choice import BrokerLocation
from aggregator.controls import Issue
from aggregator.fleet.job_list import read_jobs
from aggregator.fleet.keys import FleetKeys, moved_away, read_keys
from aggregator.fleet.roster import FleetState
from aggregator.key_file import load_key
from aggregator.remote import send, snapshot
from aggregator.token_terms import DEFAULT_LIFETIME, DEFAULT_USES, parse_lifetime
from covey.errors import InputError
from covey.job import Job
from covey.state.records import Records
from covey.wire.envelope import Signer
from covey.wire.messages import Ticket
from covey.wire.token import Token, ticket_secret


class TokenTerms(Struct, frozen=True, forbid_unknown_fields=True):
    """Make a join token, as `covey token` does."""

    expires: str = DEFAULT_LIFETIME
    """Such as 30m, 12h, 7d or never."""
    uses: Annotated[int, Meta(ge=0, lt=10**9)] = DEFAULT_USES
    """How many devices it lets join; 0 is any number."""
    gateway: bool = False
    worker: bool = False


class IssuedToken(Struct, frozen=True):
    """A new join token."""

    token: str
    """The secret. It is given only this once."""
    id: str
    result: str


def issue_token(folder: Path, terms: TokenTerms, by: str) -> IssuedToken:
    issue = new_issue(parse_lifetime(terms.expires), terms.uses, terms.gateway, terms.worker)
    with snapshot(folder) as records:
        minted = mint(folder, records, issue).encode()
    return IssuedToken(minted, issue.token, send(folder, issue, by).text)


def new_issue(lifetime: float, uses: int, gateway: bool = False, worker: bool = False) -> Issue:
    """The request that puts a token on record. A lifetime or a number of uses of 0 is no limit."""
    expires = round(time.time() + lifetime) if lifetime else 0
    return Issue(os.urandom(6).hex(), expires, uses, gateway or worker, worker)


def mint(folder: Path, records: Records, issue: Issue) -> Token:
    """Hand it to nobody until its request has been carried out."""
    secret, location = load_key(folder, records), records.need("broker", BrokerLocation)
    fleet, signer = records.need("fleet", FleetState), Signer(secret)
    keys = read_keys(records, signer.public)
    if keys.moved_to:
        raise moved_away(keys)
    if issue.gateway:
        from covey.combinations import objection_to_gateways  # It loads onnxruntime.

        jobs = (x.records(records).need("job", Job) for x in read_jobs(records) if not x.retired)
        if (objections := [*map(objection_to_gateways, jobs)]) and all(objections):
            raise InputError(objections[0])
    return with_broker(token_for(fleet, keys, signer, secret, issue.ticket), location, keys, secret)


def with_broker(token: Token, location: BrokerLocation, keys: FleetKeys, secret: bytes) -> Token:
    pin = location.pin and (keys.pin or location.pin)  # The broker may not have restarted yet.
    password = keys.password(secret) if location.port else ""
    return replace(token, broker=location.url, pin=pin, password=password)


def token_for(
    fleet: FleetState, keys: FleetKeys, signer: Signer, secret: bytes, ticket: Ticket
) -> Token:
    """With nothing of the broker."""
    return Token(
        "",
        fleet.id,
        keys.key,
        ticket,
        ticket_secret(secret, ticket),
        authority=fleet.authority,
        exchange_key=signer.exchange_key,
        version=keys.version,
        root=b"" if keys.root == keys.key else keys.root,
        authority_version=fleet.authority_version,
        authority_root=fleet.authority_root,
    )
