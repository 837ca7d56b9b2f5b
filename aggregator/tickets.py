"""The fleet's record of its join tokens: their limits, their uses, and which are cancelled.

A token's public part is its ticket. The secret is derived from the aggregator's key, so it is in
no record, and a token that is not on record can still be good: one made since the backup that
the fleet was restored from, say.
"""

import hmac
from typing import Literal

import msgspec

from aggregator.controls import ALL_TOKENS, Cancel, Issue
from aggregator.moments import moment
from covey.errors import InputError
from covey.state.records import Records
from covey.wire.messages import Ticket

State = Literal["live", "cancelled", "expired", "used up"]

_PREFIX = "ticket/"
_ONLY_RECORDED = "only recorded tickets"


class TicketRecord(msgspec.Struct):
    """What has become of one token."""

    count: int = 0
    cancelled: bool = False
    ticket: Ticket | None = None
    """None if its uses were counted before its limits were kept."""
    issuer: bytes = b""
    """Tells which of the aggregator's keys it was derived from."""

    def state(self, now: float) -> State:
        if self.cancelled:
            return "cancelled"
        if self.ticket and 0 < self.ticket.expires < now:
            return "expired"
        return "used up" if self.ticket and 0 < self.ticket.uses <= self.count else "live"


def limits_of(ticket: Ticket) -> str:
    kind = "worker" if ticket.worker else "gateway" if ticket.gateway else "device"
    many = f"{ticket.uses or 'any number of'} {kind}{'s' * (ticket.uses != 1)}"
    return f"{many}, {f'until {moment(ticket.expires)}' if ticket.expires else 'with no expiry'}"


class Tickets:
    """The one writer of those records."""

    def __init__(self, secret: bytes, records: Records) -> None:
        self._records, self._issuer = records, hmac.digest(secret, b"issuer", "sha256")[:4]
        for name, record in read_tickets(records).items():
            if record.issuer not in (b"", self._issuer) and not record.cancelled:
                self.cancel(name)  # The key was replaced, which ends every token.

    def objection(self, ticket: Ticket, now: float) -> str:
        """Why it lets no device in; empty if it does."""
        match self._record(ticket).state(now):
            case "cancelled":
                cause = "was cancelled, by `covey token --cancel`, a revocation or a new key"
                return f"the token {cause}. Get a new one with `covey token`."
            case "expired":
                return "the token has expired. Get a new one with `covey token --expires DURATION`."
            case "used up":
                cause = f"is used up ({ticket.uses} allowed)"
                return f"the token {cause}. Get a new one with `covey token --uses N`."
        return ""

    def use(self, ticket: Ticket) -> None:
        record = self._record(ticket)
        record.count += 1
        self._records.put(_PREFIX + ticket.serial.hex(), record)

    def cancel(self, name: str) -> None:
        record = self._records.get(_PREFIX + name, TicketRecord) or TicketRecord()
        record.cancelled = True
        self._records.put(_PREFIX + name, record)

    def steer(self, control: Issue | Cancel) -> str:
        """Carry out an operator's request, and say what was done."""
        if isinstance(control, Issue):
            ticket = control.ticket
            self._records.put(_PREFIX + control.token, TicketRecord(0, False, ticket, self._issuer))
            return f"token {control.token} lets in {limits_of(ticket)}"
        if control.token == ALL_TOKENS:
            for name in read_tickets(self._records):
                self.cancel(name)
            self._records.put(_ONLY_RECORDED, True)
            return "every token so far is cancelled. Devices that have joined stay"
        if not control.unlisted and self._records.get_bytes(_PREFIX + control.token) is None:
            raise InputError(
                "no token on record has that id",
                "`covey token --list` shows them. For one that it lacks, give the token itself.",
            )
        self.cancel(control.token)
        return f"token {control.token} is cancelled. Devices that have joined with it stay"

    def _record(self, ticket: Ticket) -> TicketRecord:
        record = self._records.get(_PREFIX + ticket.serial.hex(), TicketRecord)
        record = record or TicketRecord(cancelled=bool(self._records.get(_ONLY_RECORDED, bool)))
        record.ticket, record.issuer = ticket, self._issuer
        return record


def read_tickets(records: Records) -> dict[str, TicketRecord]:
    """By each token's id."""
    keys = records.names(_PREFIX)
    return {key.removeprefix(_PREFIX): records.need(key, TicketRecord) for key in keys}
