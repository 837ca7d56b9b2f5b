"""What an operator can tell a running aggregator, and the audit log of what came of it.

An entry of that log commits with the change that it records.
"""

from typing import Annotated, Any

import msgspec

from aggregator.moments import moment
from covey.state.records import Records

_Release = Annotated[int, msgspec.Meta(ge=1, le=2**53)]


class Control(msgspec.Struct, frozen=True, tag=str.lower, forbid_unknown_fields=True):
    """An operator's request."""


class Rollback(Control, frozen=True):
    """Make an earlier release live, or undo the newest."""

    to: _Release | None = msgspec.field(default=None, name="release")
    reset_training: bool = False


class Pin(Control, frozen=True):
    """Hold the fleet on one release."""

    release: _Release | None = None


class Unpin(Control, frozen=True):
    """Let new releases ship again."""


class Approve(Control, frozen=True):
    """Start the rollout of the release that is held."""


class Revoke(Control, frozen=True):
    """Put a device out of the fleet."""

    device: str


class Pause(Control, frozen=True):
    """Open no new round."""


class Resume(Control, frozen=True):
    """Open rounds again."""


class Stats(Control, frozen=True):
    """Ask the devices about one channel."""

    id: str
    """Its result is stored under `stats/ID`."""
    channel: str
    cohort: str | None
    quantiles: tuple[float, ...]
    bins: int
    range: tuple[float, float] | None
    seconds: float


Change = Rollback | Pin | Unpin | Approve | Revoke | Pause | Resume
"""Each is also an operation of the API: its tag is the name, and its fields are the body."""
AnyControl = Change | Stats


class Request(msgspec.Struct, frozen=True):
    """An event. It is stored under `request/ID`, and its reply under `reply/ID`."""

    id: str
    control: AnyControl
    by: str = ""
    """Who asked, for the audit log."""


class Reply(msgspec.Struct, frozen=True):
    """What came of a request."""

    text: str
    fix: str | None = None
    """Set if the request was refused."""


KEPT = 1000
_LONGEST_TEXT = 300


class AuditEntry(msgspec.Struct, frozen=True):
    """One request in the audit log."""

    time: str
    by: str
    operation: str
    arguments: dict[str, Any]
    refused: bool
    result: str


def write_audit(records: Records, request: Request, reply: Reply, now: float) -> None:
    fields = msgspec.to_builtins(request.control)
    entry = AuditEntry(
        moment(now),
        request.by,
        fields.pop("type"),
        {k: v[:_LONGEST_TEXT] if isinstance(v, str) else v for k, v in fields.items() if v},
        reply.fix is not None,
        reply.text[:_LONGEST_TEXT],
    )
    # Kept apart, so that no run of refusals or questions pushes a real change out of the log.
    changed = isinstance(request.control, Change) and not entry.refused
    prefix = "audit/change/" if changed else "audit/other/"
    serial = (records.get("audit", int) or 0) + 1
    records.put("audit", serial)
    records.put(f"{prefix}{serial:012}", entry)
    for key in records.names(prefix)[:-KEPT]:
        records.delete(key)


def read_audit(records: Records) -> list[AuditEntry]:
    """Oldest first."""
    keys = sorted(records.names("audit/"), key=lambda key: key.rpartition("/")[2])
    return [records.need(key, AuditEntry) for key in keys]
