"""The join tokens as an operator sees them: their limits, and who joined with each."""

from collections import defaultdict

import msgspec

from aggregator.fleet.roster import Device
from aggregator.moments import moment
from aggregator.tickets import State, read_tickets
from covey.state.records import Records
from covey.wire.messages import Ticket


class TokenStatus(msgspec.Struct):
    """One token, as `covey token --list --json` gives it."""

    id: str
    state: State
    """`live`, `cancelled`, `expired` or `used up`."""
    used: int
    uses: int | None
    expires: str | None
    gateway: bool
    devices: list[str]
    """Those that joined with it."""
    limits_unknown: bool
    """It was last used before limits were kept, so a `live` one may have run out."""
    worker: bool


def read_tokens(records: Records, now: float) -> list[TokenStatus]:
    """Those that may still let a device in come first."""
    joined: dict[str, list[str]] = defaultdict(list)
    for device in records.each("device/", Device):
        joined[device.ticket.hex()].append(device.name)
    tokens = []
    for name, record in read_tickets(records).items():
        ticket = record.ticket or Ticket(b"", 0, 0)
        tokens.append(
            TokenStatus(
                name,
                record.state(now),
                record.count,
                ticket.uses or None,
                moment(ticket.expires) if ticket.expires else None,
                ticket.gateway,
                sorted(joined[name]),
                record.ticket is None,
                ticket.worker,
            )
        )
    return sorted(tokens, key=lambda t: (t.state != "live", t.expires or ""))
