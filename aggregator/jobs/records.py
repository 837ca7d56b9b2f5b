"""A job's small stored records, apart from the code that changes them.

`covey status` and the console read them, and start sooner for not loading that code. Each is
written by the one module that its docstring names.
"""

from typing import Literal

import msgspec

from covey.conventions import Conventions
from covey.job import Job
from covey.state.records import Records
from covey.wire.answers import Live
from covey.wire.cost import Allowance
from covey.wire.instructions import DataInstruction, Instruction

DISTRUSTED = (
    "its updates go against the fleet's, so the rule leaves them out. Check its labels and its "
    "sensors."
)

Phase = Literal["gate", "held", "install", "soak", "check"]


class RunState(msgspec.Struct):
    """Where the job as a whole stands. `run` writes it."""

    done: bool = False
    """The last round is merged, its candidate is decided, and devices in reach are served."""
    paused: bool = False
    """An operator has stopped new rounds from opening."""
    frozen: bool = False
    """It is paused, and what was open does not end either, as that would spend epsilon."""


class Term(msgspec.Struct, frozen=True):
    """Which model the job trains, and from when `train.rounds` counts. `settings` writes it."""

    revision: int = 1
    """How many there have been."""
    graph: bytes | None = b""
    """The compiled revision that rounds train; None while the next is being profiled."""
    rounds_before: int = 0
    """A finished job that is revised, or must learn again, gets its rounds anew."""
    spent_before: int = 0
    dense_before: int = 0

    def last_round(self, job: Job) -> int:
        return job.train.rounds and self.rounds_before + job.train.rounds


class Edit(msgspec.Struct, frozen=True):
    """One step in a job's history. `revising` writes it."""

    revision: int
    time: float
    text: str


def read_edits(records: Records) -> list[Edit]:
    return records.get("edits", list[Edit]) or []


class Progress(msgspec.Struct):
    """How far the training of one model is. `rounds` writes it."""

    round: int = 0
    """Rounds merged so far."""
    head: bytes = b""
    """The id of the broadcast copy."""
    revision: bytes = b""
    """That which its last round trained."""
    revision_number: int = 1
    began: int = 0
    """The rounds that were merged before its graph was compiled."""
    restart: int = 0
    """Rises when training is reset."""
    loss: float | None = None
    opens_at: float = 0.0
    failures: int = 0
    """Rounds in a row that could not be merged."""
    waiting: str = ""
    waiting_since: float = 0.0
    first: Allowance | None = None
    allowance: Allowance | None = None
    cohort: str = ""
    """Whose model this is, if not the fleet's."""
    owner: str = ""
    """The address of the one device that may have these weights, if they show its readings."""
    ended: bool = False
    """It has stopped short of `train.rounds`, until the job is edited."""


class RolloutState(msgspec.Struct):
    """The candidate that is on its way. `rollout` writes it.

    No field is changed in place, so a change shows without a walk through the canaries.
    """

    last_round: int = 0
    """The round of the newest candidate."""
    due_again: bool = False
    """It was dropped through no fault of its own, so the next does not wait for its round."""
    current: int = 0
    """The candidate's serial; 0 for none."""
    pinned: bool = False
    phase: Phase = "gate"
    stage: int = 0
    canaries: tuple[str, ...] = ()
    tries: int = 0
    until: float = 0.0
    missed: tuple[str, ...] = ()
    """The canaries whose silence sent the newest release back."""
    retries: int = 0
    since: float = 0.0
    """When this run of training made its first candidate; 0 if it has made none."""
    stopped_before: tuple[str, ...] = ()
    """The canaries whose predictions had stopped before they got the release."""
    losses: int = 0
    """The fleet's candidates in a row that have lost at the gate."""
    wants_scorers: int = 0
    """The newest had too little evidence, and is tried again once so many devices can score."""


class Question(msgspec.Struct, frozen=True):
    """An open poll. `polls` writes it."""

    subject: DataInstruction
    instruction: Instruction
    """The current step's. With one step, it is the subject."""
    chosen: list[str]
    asked: int
    """How many were chosen at first."""
    seconds: float | None = None
    """The deadline, if it is not the job's."""


class Reported(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What a device last said of the job. Each text is the aggregator's own, for a code."""

    setup: bytes = b""
    weights: bytes = b""
    release: int = 0
    windows: tuple[int, int] | None = None
    wants_snapshot: bool = False
    queries_only: bool = False
    reason: str = ""
    drift: str = ""
    stopped: str = ""
    refused: tuple[int, str] | None = None
    notices: tuple[str, ...] = ()
    conventions: Conventions | None = None
    new_data: bool = False
    refuses_job: bool = False
    lacks: tuple[str, ...] = ()
    """The job's channels that it has no readings of."""
    device_count: int = 1
    new_class: bool = False
    labels: bytes = b""
    contacts: bytes = b""
    site_progress: bool = False
    site_trouble: int = 0
    """How many devices behind a gateway are silent, or make no predictions."""

    @property
    def troubles(self) -> tuple[str, ...]:
        return self.reason, self.stopped, self.drift, self.refused[1] if self.refused else ""


class LiveReport(msgspec.Struct, frozen=True, gc=False):
    """What a device last said of the release that it serves."""

    release: int
    at: float
    live: Live


class Participation(msgspec.Struct, omit_defaults=True):
    """A device's part in the job. `participants` writes it."""

    address: str
    reported: Reported = Reported()
    fault: str = ""
    """What went wrong with its last instruction."""
    last_merged: int = 0
    last_chance: int = 0
    """The last turn at which it answered, or was waited for until the deadline."""
    merged: int = 0
    returned: int = 0
    discarded: int = 0
    rejected: int = 0
    capped: int = 0
    agreement: tuple[float, float] = (0.0, 0.0)
    """What the consensus rule remembers of it."""
    dense: int = 0
    """The bytes that a float32 system would have exchanged with it."""
    needed: list[bytes] = []
    """Models that it was sent for, which `dense` counts once it holds them."""
    counted: list[bytes] = []
    contributed: bool = False
    """The weights have been solved with sums of its windows."""
    stale: bool = False
    """Its windows have changed since. The device says so only until it has answered."""
    declines: int = 0
    """How often in a row it has given no sums."""
    declined_with: int = 0
    """The windows that it then had."""
    left_out: str = ""
    """Why its sums, or its updates, are not used."""
    passed_over: bool = False
    """It does not train: `train.devices` leaves it out, or it has no part in the job."""
    live_report: LiveReport | None = None
    unknown: dict[str, int] = {}
    """The windows of each of its labels that the model lacks."""
    faults: list[tuple[float, str]] = []
    """The last few things that went wrong, each with its time."""
    outside: bool = False
    """It is not among the job's `devices`."""
