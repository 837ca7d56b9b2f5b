"""What an operator can tell a running aggregator, and the audit log of what came of it.

An entry of that log commits with the change that it records.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from aggregator.moments import moment
from covey.job import Job
from covey.job.section import in_full
from covey.state.records import Records
from covey.wire.messages import Ticket

_Release = Annotated[int, msgspec.Meta(ge=1, le=2**53)]


class Control(msgspec.Struct, frozen=True, tag=str.lower, forbid_unknown_fields=True):
    """An operator's request."""


class Rollback(Control, frozen=True):
    """Make an earlier release live, or undo the newest, and pin what is then live."""

    to: _Release | None = msgspec.field(default=None, name="release")
    reset_training: bool = False
    live: _Release | None = None
    """Refuse it unless this release is live."""
    shipping: _Release | None = None
    """Refuse it unless this release is on its way."""


class Pin(Control, frozen=True):
    """Hold the fleet on one release."""

    release: _Release | None = None
    live: _Release | None = None
    """Refuse it unless this release is live."""


class Unpin(Control, frozen=True):
    """Let new releases ship again."""

    live: _Release | None = None
    """Refuse it unless this release is live."""


class Approve(Control, frozen=True):
    """Start the rollout of the release that is held."""

    release: _Release | None = None
    """Refuse it unless this is that release."""


class Revoke(Control, frozen=True):
    """Put a device out of the fleet."""

    device: str


class Issue(Control, frozen=True, tag="token"):
    """Put a new join token on record. A limit of 0 is none."""

    token: str
    """Its id, which is no secret."""
    expires: int
    uses: int
    gateway: bool

    @property
    def ticket(self) -> Ticket:
        return Ticket(bytes.fromhex(self.token), self.expires, self.uses, self.gateway)


ALL_TOKENS = "all"


class Cancel(Control, frozen=True):
    """Let no more devices in with a join token."""

    token: str
    """Its id, or `ALL_TOKENS`."""
    unlisted: bool = False
    """Cancel it even if it is not on record, as the id is known to be right."""

    def __post_init__(self) -> None:
        # Or a whole token, given by mistake, would be copied into the audit log.
        if not re.fullmatch(f"{ALL_TOKENS}|[0-9a-f]{{1,32}}", self.token):
            raise ValueError(f'`token` is neither an id nor "{ALL_TOKENS}"')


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


Change = Rollback | Pin | Unpin | Approve | Revoke | Cancel | Pause | Resume
"""Each is also an operation of the API: its tag is the name, and its fields are the body."""
AnyControl = Change | Issue | Stats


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
    """One request, or one change of settings, in the audit log."""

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
    changed = isinstance(request.control, Change) and not entry.refused
    kind = "token" if isinstance(request.control, Issue) else "change" if changed else "other"
    _append(records, kind, entry)


def job_values(job: Job) -> dict[str, Any]:
    """By `section.key`, defaults included."""
    values: dict[str, Any] = {}
    for name, section in msgspec.json.decode(msgspec.json.encode(in_full(job))).items():
        inner = isinstance(section, dict)
        values |= {f"{name}.{k}": v for k, v in section.items()} if inner else {name: section}
    return values


def audit_settings(
    records: Records, old: Mapping[str, Any], new: Mapping[str, Any], by: str, now: float
) -> str:
    """Record each key whose value has changed, and return that in words; empty if none has."""
    changes = {
        key: {"old": old.get(key), "new": new.get(key)}
        for key in sorted({*old, *new})
        if old.get(key) != new.get(key)
    }
    text = ", ".join(
        f"{key}: {_shown(each['old'])} -> {_shown(each['new'])}" for key, each in changes.items()
    )
    if changes:
        _append(records, "change", AuditEntry(moment(now), by, "edit", changes, False, text))
    return text


def _shown(value: object) -> str:
    return "unset" if value is None else msgspec.json.encode(value).decode()[:_LONGEST_TEXT]


def _append(records: Records, kind: str, entry: AuditEntry) -> None:
    """Kinds are kept apart, so that no run of refusals, questions or tokens pushes out a change."""
    prefix = f"audit/{kind}/"
    serial = (records.get("audit", int) or 0) + 1
    records.put("audit", serial)
    records.put(f"{prefix}{serial:012}", entry)
    for key in records.names(prefix)[:-KEPT]:
        records.delete(key)


def read_audit(records: Records) -> list[AuditEntry]:
    """Oldest first."""
    keys = sorted(records.names("audit/"), key=lambda key: key.rpartition("/")[2])
    return [records.need(key, AuditEntry) for key in keys]
