"""What a report can say in answer to an instruction. An answer has its instruction's `id`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from covey.sketch import Sketch
from covey.wire.fields import Blob, Counts, Key, Number, Pieces, Record, Short

MOST_NAMES, MOST_EVENTS = 8, 5
MOST_CLASS_MEANS_BYTES = 1024
MOST_SCORED = 2000
"""Of a device's held-out windows, or of its others."""
Amount = Annotated[float, Meta(ge=0, le=1e100)]


class Update(Record, frozen=True, tag=1, omit_defaults=True):
    """A device's change to the weights, encoded."""

    id: Number
    examples: Number
    loss: float
    """Under masks, these two are 0 here, and are in the payload."""
    payload: Blob
    clipped: bool = False
    class_means: Annotated[bytes, Meta(max_length=MOST_CLASS_MEANS_BYTES)] = b""
    """Each class's mean features, by which swapped labels are found. Only if they are new."""


class SiteUpdate(Update, frozen=True, tag=7):
    """All that a site has learned in an outage, up to so many rounds. Any member may send it."""

    outage: Short = b""
    rounds: Number = 0


class Tally(Record, frozen=True):
    """How one model did on held-out windows. Tallies add up across devices."""

    loss: float
    """Summed over the windows."""
    hits: Counts = ()
    """By class: windows predicted right."""
    said: Counts = ()
    """By class: windows predicted as that class."""


class Scores(Record, frozen=True, tag=2):
    """How a candidate and its rival did on a device's held-out windows."""

    id: Number
    windows: Counts
    """By class; other tasks have one count."""
    baseline: float
    """The summed loss of the task's trivial baseline."""
    candidate: Tally
    rival: Tally | None = None
    sketch: Sketch | None = None
    """Of the candidate's anomaly scores."""
    fit: tuple[float, float] | None = None
    """For a first release: its summed loss on the device's training windows, and the baseline's."""
    spread: tuple[float, float] = (0.0, 0.0)
    """The variances of the sums of the two models' differences in loss, and in hits."""
    squares: tuple[float, ...] = ()
    """In a target's units: the candidate's squared error, and its rival's or the baseline's."""


class LiveScore(Record, frozen=True, omit_defaults=True):
    """Sums over some labelled windows."""

    windows: Number = 0
    hits: Number = 0
    loss: Amount = 0.0
    """As at the gate. Only for a task with no classes, as is `squares`."""
    squares: Amount = 0.0
    """Of the errors, in the target's units."""


class SharedEvent(Record, frozen=True):
    """An event on a device whose owner shares them. It holds no reading."""

    raised_ago: Number
    seconds: Number | None
    """How long it lasted; None while it is open."""
    label: Number | None
    channel: Number | None


class Live(Record, frozen=True, omit_defaults=True):
    """How the release that a device serves is doing. A gateway adds up its site's."""

    predicted_ago: Number | None = None
    """Seconds since its last prediction."""
    predicted: Number = 0
    """How many recent predictions the next two fields are of."""
    unfamiliar: Number = 0
    mix: Annotated[dict[Number, Number], Meta(max_length=MOST_NAMES)] = {}
    """The counts of the commonest classes, by their number."""
    usual: LiveScore = LiveScore()
    """On its held-out windows, when the release came."""
    score: LiveScore = LiveScore()
    """On the newest windows that were labelled after that."""
    labelled: Number = 0
    """How many of those there have been in all."""
    labelled_ago: Number | None = None
    fallen: Number = 0
    """1 if `score` is far below `usual`. Under masks, neither is sent."""
    events: Annotated[tuple[SharedEvent, ...], Meta(max_length=MOST_EVENTS)] = ()


class FaultCode(Record, frozen=True):
    """What is wrong with a device. It has no field that could hold a reading or a file's name."""

    code: Number = 0
    """A row of `covey.faults.Code`."""
    names: Annotated[tuple[Number, ...], Meta(max_length=MOST_NAMES)] = ()
    """The CRC-32 of each of the job's own columns, classes and keys that it concerns."""
    count: Number = 0


class Decline(Record, frozen=True, tag=3):
    """The device does not do what it was told."""

    id: Number
    reason: FaultCode = FaultCode()


class Findings(Record, frozen=True, tag=4):
    """The answer to a query, or any masked answer but an update."""

    id: Number
    payload: Blob


class Keys(Record, frozen=True, tag=5):
    """A device's fresh public keys for one masked sum."""

    id: Number
    sealing: Key
    masking: Key
    signature: Short
    check: Short
    """Shows whether the secret of its own mask was recovered right."""


class Shares(Record, frozen=True, tag=6):
    """One for each neighbour: sealed in answer to `Share`, and open in answer to `Unmask`."""

    id: Number
    pieces: Pieces


Answer = Update | SiteUpdate | Scores | Decline | Findings | Keys | Shares
PayloadAnswer = Update | Findings
"""The answers that may be too large for one message."""


@dataclass(frozen=True, slots=True)
class DeviceScore:
    """A device's scores at the gate, with what the aggregator knows of that device."""

    tags: Mapping[str, str]
    scores: Scores
    device_count: int = 1
    """More than one if it is a gateway."""
