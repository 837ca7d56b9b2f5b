"""What an operator can tell a running aggregator."""

import re
from typing import Annotated, Any

import msgspec

from covey.job import Job
from covey.wire.labels import LabelRange
from covey.wire.messages import Ticket
from covey.wire.roots import SignedRoot

_Release = Annotated[int, msgspec.Meta(ge=1, le=2**53)]


class Control(msgspec.Struct, frozen=True, tag=str.lower, forbid_unknown_fields=True):
    """An operator's request."""

    def for_audit(self) -> dict[str, Any]:
        """Its arguments, less any file's content."""
        return {k: v for k, v in msgspec.to_builtins(self).items() if k != "type"}


class JobControl(Control, frozen=True, kw_only=True):
    """One that concerns a single job."""

    job: str | None = None
    """Its name; by default, the first job."""


class Override(msgspec.Struct, frozen=True):
    """One `--set`."""

    value: str
    """As it was typed."""
    replaces: str
    """The job file's own value when it was given, as JSON."""


class Apply(Control, frozen=True):
    """Add a job, or revise the one of its name."""

    settings: Job
    overrides: dict[str, Override] = {}

    def for_audit(self) -> dict[str, Any]:
        return {"job": self.settings.name}


class Propose(JobControl, frozen=True):
    """Make a candidate of a finished model."""

    file: str
    revision: bytes
    """The model, fitted to the job and packed."""
    fitted_to: bytes
    """The job's graph at that time."""

    def for_audit(self) -> dict[str, Any]:
        return {"job": self.job, "file": self.file}


class Label(JobControl, frozen=True):
    """Send devices labelled ranges of time."""

    file: str
    ranges: dict[str, list[LabelRange]]
    """By the device's id."""

    def for_audit(self) -> dict[str, Any]:
        return {"job": self.job, "file": self.file}


class Retire(JobControl, frozen=True):
    """End a job: devices stop serving it. Its releases and its history are kept."""


class Rollback(JobControl, frozen=True):
    """Make an earlier release live, or undo the newest, and pin what is then live."""

    to: _Release | None = msgspec.field(default=None, name="release")
    reset_training: bool = False
    live: _Release | None = None
    """Refuse it unless this release is live."""
    shipping: _Release | None = None
    """Refuse it unless this release is on its way."""


class Pin(JobControl, frozen=True):
    """Hold the fleet on one release."""

    release: _Release | None = None
    live: _Release | None = None
    """Refuse it unless this release is live."""


class Unpin(JobControl, frozen=True):
    """Let new releases ship again."""

    live: _Release | None = None
    """Refuse it unless this release is live."""


class Approve(JobControl, frozen=True):
    """Start the rollout of the release that is held."""

    release: _Release | None = None
    """Refuse it unless this is that release."""


class Revoke(Control, frozen=True):
    """Put a device out of the fleet."""

    device: str


class Forget(Control, frozen=True):
    """Revoke a device, have it erase its readings and models, and erase its records."""

    device: str


class Delegate(Control, frozen=True, tag="keys"):
    """Add a version to the chain of keys: a rotation, or a move."""

    link: SignedRoot
    again: bool = False
    """The fleet has moved already, but never ran at that address."""

    def for_audit(self) -> dict[str, Any]:
        return {"version": self.link.root.version, "broker": self.link.root.broker}


class Issue(Control, frozen=True, tag="token"):
    """Put a new join token on record. A limit of 0 is none."""

    token: str
    """Its id, which is no secret."""
    expires: int
    uses: int
    gateway: bool
    worker: bool = False

    @property
    def ticket(self) -> Ticket:
        return Ticket(bytes.fromhex(self.token), self.expires, self.uses, self.gateway, self.worker)


ALL_TOKENS = "all"


class Cancel(Control, frozen=True):
    """Let no more devices in with a join token."""

    token: str
    """Its id, or `all`."""
    unlisted: bool = False
    """Cancel it even if it is not on record, as the id is known to be right."""

    def __post_init__(self) -> None:
        # Or a whole token, given by mistake, would be copied into the audit log.
        if not re.fullmatch(f"{ALL_TOKENS}|[0-9a-f]{{1,32}}", self.token):
            raise ValueError(f'`token` is neither an id nor "{ALL_TOKENS}"')


class Pause(JobControl, frozen=True):
    """Open no new round."""


class Resume(JobControl, frozen=True):
    """Open rounds again."""


class Inquiry(JobControl, frozen=True):
    """One that asks the devices, and changes nothing."""

    id: str
    """Its result is stored under `stats/ID`."""


class Stats(Inquiry, frozen=True):
    """Ask the devices about one channel."""

    channel: str
    cohort: str | None
    quantiles: tuple[float, ...]
    bins: int
    range: tuple[float, float] | None
    seconds: float


class Calibrate(Inquiry, frozen=True):
    """Ask the devices how far some of a release's inner tensors reach."""

    release: int
    tensors: tuple[str, ...]
    seconds: float


Change = Rollback | Pin | Unpin | Approve | Revoke | Forget | Cancel | Pause | Resume | Retire
"""Each is also an operation of the API: its tag is the name, and its fields are the body."""
AnyControl = Change | Issue | Stats | Calibrate | Apply | Propose | Label | Delegate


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
    facts: dict[str, Any] = {}
    """For `--json` and the API, beside the text."""
