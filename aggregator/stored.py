"""The coordinator's small records, apart from the code that changes them.

`covey status` and the console read them, and start sooner for not loading that code.
"""

from dataclasses import dataclass
from typing import Literal

import msgspec

from covey.wire.tasks import Task

Phase = Literal["gate", "held", "install", "soak", "check"]


class Facts(msgspec.Struct):
    """Small things that belong to the fleet as a whole."""

    fleet: str
    tasks: int = 0
    done: bool = False
    paused: bool = False
    """An operator has stopped new rounds from opening."""
    authority: bytes = b""
    """Set only at a gateway: the key of the aggregator that it serves."""
    garbage: int = 0
    replayed: int = 0
    throttled: int = 0
    notes: dict[str, str] = {}
    """Standing warnings for `covey status`, by subject."""


@dataclass(frozen=True, slots=True)
class Allowance:
    update: int
    step: int
    ratio: float
    """What the whole run is expected to reach."""


class Progress(msgspec.Struct):
    round: int = 0
    """Rounds merged so far."""
    head: bytes = b""
    """The broadcast copy."""
    era: int = 0
    loss: float | None = None
    opens_at: float = 0.0
    failures: int = 0
    """Rounds in a row that could not be merged."""
    waiting: str = ""
    first: Allowance | None = None
    allowance: Allowance | None = None
    cohort: str = ""
    """Whose model this is, if not the fleet's."""


class Pipeline(msgspec.Struct):
    """No field is changed in place, so a change shows without a walk through the canaries."""

    serials: int = 0
    numbers: int = 0
    last_round: int = 0
    """The round of the newest candidate."""
    due_again: bool = False
    """It was dropped through no fault of its own, so the next does not wait for its round."""
    live: int = 0
    """An entry's serial, as `current` is; 0 for none."""
    current: int = 0
    pinned: bool = False
    phase: Phase = "gate"
    stage: int = 0
    canaries: tuple[str, ...] = ()
    tries: int = 0
    until: float = 0.0
    missed: tuple[str, ...] = ()
    """The canaries whose silence sent the newest release back."""
    retries: int = 0
    cohorts: dict[str, int] = {}
    """The serial that is live for each cohort, where it is not the fleet's."""
    overruled: bool = False
    """An operator chose the live release, so no cohort's model is made from it."""


class Question(msgspec.Struct, frozen=True):
    task: Task
    chosen: list[str]
    seconds: float | None = None
    """The deadline, if it is not the job's."""
