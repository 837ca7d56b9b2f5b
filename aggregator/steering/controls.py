"""What an operator can tell a running aggregator."""

from typing import Annotated

import msgspec

_Release = Annotated[int, msgspec.Meta(ge=1, le=2**53)]


class Control(msgspec.Struct, frozen=True, tag=str.lower, forbid_unknown_fields=True):
    pass


class Rollback(Control, frozen=True):
    to: _Release | None = msgspec.field(default=None, name="release")
    reset_training: bool = False


class Pin(Control, frozen=True):
    release: _Release | None = None


class Unpin(Control, frozen=True):
    pass


class Approve(Control, frozen=True):
    pass


class Revoke(Control, frozen=True):
    device: str


class Pause(Control, frozen=True):
    pass


class Resume(Control, frozen=True):
    pass


class Stats(Control, frozen=True):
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
    text: str
    fix: str | None = None
    """Set if the request was refused."""
