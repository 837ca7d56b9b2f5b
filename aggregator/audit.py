"""The audit log. An entry commits with the change that it records."""

import zlib
from collections.abc import Mapping
from typing import Any

import msgspec

from aggregator.controls import Inquiry, Issue, Reply, Request
from aggregator.moments import moment
from covey.job import Job
from covey.job.section import in_full
from covey.state.records import Records

KEPT = 1000
_LONGEST_TEXT = 300

Changes = dict[str, dict[str, Any]]
"""The `old` and the `new` value of each key that has changed."""


class AuditEntry(msgspec.Struct, frozen=True):
    """One request, or one change of settings, in the audit log."""

    time: str
    by: str
    """A command's user name, or a console caller's address."""
    operation: str
    arguments: dict[str, Any]
    refused: bool
    result: str
    job: str | None = None


def write_audit(records: Records, request: Request, reply: Reply, now: float) -> None:
    fields = request.control.for_audit()
    job = fields.pop("job", None)
    entry = AuditEntry(
        moment(now),
        request.by,
        str(request.control.__struct_config__.tag),
        {k: v[:_LONGEST_TEXT] if isinstance(v, str) else v for k, v in fields.items() if v},
        reply.fix is not None,
        reply.text[:_LONGEST_TEXT],
        job and job[:_LONGEST_TEXT],
    )
    changed = not (isinstance(request.control, Inquiry) or entry.refused)
    kind = "token" if isinstance(request.control, Issue) else "change" if changed else "other"
    _append(records, kind, entry)


def job_values(job: Job) -> dict[str, Any]:
    """By `section.key`, defaults included."""
    values: dict[str, Any] = {}
    for name, section in msgspec.json.decode(msgspec.json.encode(in_full(job))).items():
        inner = isinstance(section, dict)
        values |= {f"{name}.{k}": v for k, v in section.items()} if inner else {name: section}
    if links := job.graph.links:  # They may be megabytes.
        values["graph.links"] = f"{len(links):,} edges, {zlib.crc32(repr(links).encode()):08x}"
    return values


def changes_between(old: Mapping[str, Any], new: Mapping[str, Any]) -> Changes:
    return {
        key: {"old": old.get(key), "new": new.get(key)}
        for key in sorted({*old, *new})
        if old.get(key) != new.get(key)
    }


def job_changes(old: Job, new: Job) -> Changes:
    return changes_between(job_values(old), job_values(new))


def in_words(changes: Changes) -> str:
    return ", ".join(
        f"{key}: {shown(each['old'])} -> {shown(each['new'])}" for key, each in changes.items()
    )


def audit_settings(records: Records, changes: Changes, by: str, now: float, job: str = "") -> None:
    if changes:
        entry = AuditEntry(moment(now), by, "edit", changes, False, in_words(changes), job or None)
        _append(records, "change", entry)


def audit_own(records: Records, operation: str, job: str, result: str, now: float) -> None:
    """What the aggregator has done unasked."""
    by = "the aggregator"
    _append(
        records, "change", AuditEntry(moment(now), by, operation, {}, False, result, job or None)
    )


def shown(value: object) -> str:
    return "unset" if value is None else msgspec.json.encode(value).decode()[:_LONGEST_TEXT]


def _append(records: Records, kind: str, entry: AuditEntry) -> None:
    """Kinds are kept apart, so that no run of refusals, questions or tokens pushes out a change."""
    prefix = f"audit/{kind}/"
    serial = (records.get("audit", int) or 0) + 1
    records.put("audit", serial)
    if kind != "other":
        records.make_final()
    records.put(f"{prefix}{serial:012}", entry)
    for key in records.names(prefix)[:-KEPT]:
        records.delete(key)


def read_audit(records: Records) -> list[AuditEntry]:
    """Oldest first."""
    keys = sorted(records.names("audit/"), key=lambda key: key.rpartition("/")[2])
    return [records.need(key, AuditEntry) for key in keys]
