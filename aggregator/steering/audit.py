"""Who steered the fleet, and what came of it. An entry commits with the change that it records."""

from typing import Any

import msgspec

from aggregator.monitoring.device_status import moment
from aggregator.steering.controls import Change, Reply, Request
from covey.state.records import Records

KEPT = 1000
_LONGEST_TEXT = 300


class AuditEntry(msgspec.Struct, frozen=True):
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
