"""Every message on the wire.

The protocol is level-triggered. A device's `Report` says what it holds, and the aggregator's
`Order` says what it should hold and do, with whatever it lacks. Either can be lost, repeated or
late, as the next one says it all again. Each is about one job, which it names by a number that the
fleet never gives to another.
"""

import enum
from typing import Annotated

from msgspec import Meta

from covey.conventions import Conventions
from covey.profile import Summary
from covey.wire.answers import MOST_NAMES, Answer, FaultCode, Live
from covey.wire.fields import (
    MAX_JOBS,
    WEIGHTS_ID_BYTES,
    Blob,
    Key,
    Name,
    Number,
    Record,
    Short,
    Text,
)
from covey.wire.instructions import Instruction

Referral = Annotated[str, Meta(max_length=4096)]


class Ticket(Record, frozen=True):
    """The public part of a join token."""

    serial: Short
    expires: Number
    """Seconds since 1970, by the aggregator's clock; 0 is never."""
    uses: Number
    """0 is any number."""
    gateway: bool = False
    """Whoever joins with it may speak for many devices."""
    worker: bool = False
    """That gateway is an intake worker: new devices are referred to it."""


class Join(Record, frozen=True, tag=1):
    """A device asks to be enrolled."""

    name: Name
    key: Key
    ticket: Ticket
    proof: Short
    login: Annotated[bytes, Meta(max_length=76)] = b""
    """A hash of the password that the device will give a supervised broker."""
    trial: bool = False
    """It only asks whether it would be let in, for `covey doctor`. Nothing is recorded."""
    erased: bool = False
    """It was forgotten, and has erased its readings and models."""


class Welcome(Record, frozen=True, tag=2):
    """The answer to `Join`."""

    refusal: Text = ""
    settings: bytes = b""
    """The first job's, in answer to a trial."""
    erase: bool = False
    """The device has been forgotten, and is to erase all that it holds."""
    referral: Referral = ""
    """The device is to join an intake worker, with this token."""


class Verdict(enum.IntEnum):
    """What became of an answer."""

    ACCEPTED = 0
    RETURNED = 1
    """It came too late: the device adds the update back to its residual."""
    REJECTED = 2


class Receipt(Record, frozen=True):
    """Settles a device's answer, which it may then forget."""

    id: Number
    verdict: Verdict = Verdict.ACCEPTED


class WeightsPath(Record, frozen=True):
    """How to reach some weights: by steps from `base`, from the seed, or as a snapshot."""

    target: Short
    data: Blob
    base: Short | None = None
    """Empty for the plan's seeded weights; None if `data` is a snapshot."""
    graph: Short = b""
    """The compiled revision that they are weights of; empty for the job's first."""


class Release(Record, frozen=True):
    """A numbered model, which a device rebuilds from weights and a revision that it holds."""

    number: Number
    weights: Short
    digest: Short
    """SHA-256 of the ONNX file, which the device rebuilds."""
    metadata: dict[str, str] = {}
    signature: Short = b""
    """The aggregator's, of `signed`."""
    revision: Short = b""
    """The id of the revision that it was trained and judged with; empty for the job's first."""

    @property
    def signed(self) -> bytes:
        return b"covey release\0" + self.number.to_bytes(8) + self.digest


NO_RELEASE = Release(0, b"", b"")


class Flag(enum.IntEnum):
    """The bits of a report's `flags`. To test an `IntFlag` would take ten times as long."""

    HELLO = 1
    """Just connected, or lost track: answer at once."""
    BUSY = 2
    WANTS_SNAPSHOT = 4
    """Steps or the seed gave the wrong weights: send a snapshot."""
    QUERIES_ONLY = 8
    """Its `reason` is only that it has nothing to train on, so it still answers queries."""
    MAY_UPLOAD = 16
    """Its owner lets it upload raw windows."""
    NEW_DATA = 32
    """Its windows have changed since the sums that the aggregator keeps of them."""
    REFUSES = 64
    """Its owner refuses the job, so it wants only the settings."""
    NEW_CLASS = 128
    """It has enough windows of some class that the model lacks for that to be learned."""
    SITE_PROGRESS = 256
    """Its site has trained by itself, and it has that to send."""


class Usage(Record, frozen=True):
    """What only the device can count, in bytes."""

    link_up: Number = 0
    """Connecting, subscribing and pings, since it enrolled."""
    link_down: Number = 0
    billed: Number = 0
    """Everything in the current budget period, with estimated TCP and TLS overhead."""
    spare: Number | None = None
    """What its budget leaves for this job, after the idle link and a reserve for a rollback."""


class Report(Record, frozen=True, tag=3):
    """What a device holds, and its answer if it has one."""

    seq: Number
    """Rises with each report, across restarts, so that a replay is ignored."""
    boot: Short
    """Random for each start of the agent."""
    seen: Number = 0
    """The last order's `seq`."""
    setup: Annotated[bytes, Meta(max_length=256)] = b""
    """The ids of the settings and the revisions that the device holds."""
    weights: Short = b""
    """The ids of the weights that it holds, end to end; its release's come first."""
    release: Number = 0
    windows: tuple[Number, Number] | None = None
    """To train on and held out; None until the logs are read. Under masks, 1 is any number."""
    answer: Answer | None = None
    flags: Number = 0
    usage: Usage | None = None
    reason: FaultCode | None = None
    """Why the device takes no work now."""
    summary: Summary | None = None
    tags: Annotated[dict[Name, Name], Meta(max_length=16)] | None = None
    refused: tuple[Number, FaultCode] | None = None
    """A release that would not install, and why."""
    away: Number | None = None
    """The device hangs up now, for this many seconds; 0 is until further notice."""
    drift: FaultCode | None = None
    """How its live readings differ from those that its release learned."""
    behind: Number = 0
    """From a gateway: how many of its site's devices are ready."""
    version: Annotated[str, Meta(max_length=40)] = ""
    """The agent's, with each hello."""
    stopped: FaultCode | None = None
    """Why it makes no predictions, though it has a model and readings."""
    notices: Annotated[tuple[FaultCode, ...], Meta(max_length=16)] = ()
    """What else is amiss, though it keeps the device from no work."""
    conventions: Conventions | None = None
    """With a summary: its logs' sampling period and units, where the job states none."""
    live: Live | None = None
    """With heartbeats. None leaves the last one standing."""
    unknown: Annotated[dict[Name, Number], Meta(max_length=MOST_NAMES)] | None = None
    """The windows of each label that the model lacks. None leaves the last ones standing."""
    labels: Short = b""
    """The id of the labels from the centre that it holds."""
    job: Number = 0
    others: Annotated[tuple[Number, ...], Meta(max_length=2 * MAX_JOBS)] = ()
    """The other jobs that it holds. Each has reports of its own."""
    keepalive: Number = 0
    """Seconds between its pings, if its broker or its path allows fewer than `link.keepalive`."""
    contacts: Short = b""
    """The id of those that it holds."""
    referral: Referral = ""
    """With an intake worker's hello: the token from which those of its devices are made."""


class Order(Record, frozen=True, tag=4):
    """What a device should hold and do, with whatever it lacks for that."""

    seq: Number
    boot: Short
    """The device's own, so that no order outlives the run of the agent it was meant for."""
    heard: Number
    """The last report's `seq`, for a device whose state was restored or lost."""
    receipt: Receipt | None = None
    instruction: Instruction | None = None
    paths: Annotated[tuple[WeightsPath, ...], Meta(max_length=8)] = ()
    keep: Short = b""
    """Weights that may become a release."""
    release: Release | None = None
    """Number 0 withdraws the device's release."""
    ask: bool = False
    """Only a ping: report now."""
    rest: Number = 0
    """Seconds in which there will be nothing to do."""
    settings: Blob | None = None
    """The part of the job that a device acts on."""
    revision: Blob | None = None
    """The job's first revision."""
    dismissal: Text = ""
    """Why the aggregator will have nothing to do with the device. With a `rest`, for good."""
    revisions: Annotated[tuple[Blob, ...], Meta(max_length=8)] = ()
    """Each later revision that the device lacks."""
    job: Number = 0
    drop: bool = False
    """The job is retired, or is not for this device: stop serving it, and erase it."""
    labels: Blob | None = None
    """All its labels from the centre."""
    erase: bool = False
    """As in `Welcome`."""
    reply: Blob | None = None
    """With a turn: the gradients or the outputs for the device's last activations."""
    contacts: Blob | None = None
    """Its `Contacts`."""

    @property
    def blobs(self) -> tuple[Blob | None, ...]:
        paths = (path.data for path in self.paths)
        own = self.labels, self.reply, self.contacts
        return self.settings, self.revision, *own, *self.revisions, *paths


class Want(Record, frozen=True, tag=5):
    """Asks for some chunks of a large object."""

    seq: Number
    digest: Short
    chunks: Annotated[tuple[Number, ...], Meta(max_length=16)]


class Chunk(Record, frozen=True, tag=6):
    """One piece of a large object."""

    digest: Short
    index: Number
    data: bytes
    """Empty if the sender no longer has the object."""


Message = Join | Welcome | Report | Order | Want | Chunk


def split_ids(ids: bytes) -> list[bytes]:
    return [ids[i : i + WEIGHTS_ID_BYTES] for i in range(0, len(ids), WEIGHTS_ID_BYTES)]
