"""Slow work that the agent's core asks for, and the events that come back."""

from dataclasses import dataclass

from covey.codec import Vector
from covey.job import Job
from covey.profile import Summary
from covey.wire.answers import Decline, Scores
from covey.wire.messages import Release
from covey.wire.setup import Kit
from covey.wire.tasks import Query, Score, Train


@dataclass(frozen=True, slots=True)
class Survey:
    """Read the logs, or whatever is new in them."""

    job: Job
    kit: Kit | None


@dataclass(frozen=True, slots=True)
class Surveyed:
    job: Job
    summary: Summary | None
    reason: str = ""
    """Why the device can't train."""
    notes: tuple[str, ...] = ()
    behind: int = 0
    """For a gateway: how many devices the summary is of."""


@dataclass(frozen=True, slots=True)
class Fit:
    task: Train
    job: Job
    kit: Kit
    weights: Vector
    memory: bytes = b""
    """What the job's method left with the device's last update."""


@dataclass(frozen=True, slots=True)
class Fitted:
    task: Train
    change: Vector
    examples: int
    loss: float
    memory: bytes = b""


@dataclass(frozen=True, slots=True)
class Measure:
    task: Query
    job: Job
    kit: Kit
    weights: Vector | None
    memory: bytes


@dataclass(frozen=True, slots=True)
class Measured:
    task: Query
    payload: bytes
    memory: bytes


@dataclass(frozen=True, slots=True)
class Assess:
    task: Score
    job: Job
    kit: Kit
    weights: Vector
    rival: Vector | None


@dataclass(frozen=True, slots=True)
class Install:
    release: Release
    kit: Kit
    model: bytes | None
    """None withdraws the device's model."""
    job: Job | None = None
    weights: Vector | None = None


@dataclass(frozen=True, slots=True)
class Installed:
    release: Release
    fault: str = ""


@dataclass(frozen=True, slots=True)
class Personalise:
    """Tune the live release on the device's windows, and serve whichever of the two is better."""

    release: Release
    job: Job
    kit: Kit
    weights: Vector


@dataclass(frozen=True, slots=True)
class Personalised:
    verdict: str
    """Empty if another release came first."""


@dataclass(frozen=True, slots=True)
class Hold:
    """Something on the device, such as its owner's policy, keeps it from work."""

    source: str
    reason: str
    """Empty once it no longer does."""


@dataclass(frozen=True, slots=True)
class Drift:
    """The live readings differ from those that the release learned. The device goes on working."""

    text: str
    """Empty once they no longer do."""


@dataclass(frozen=True, slots=True)
class Leave:
    """The agent is about to stop."""


Work = Survey | Fit | Measure | Assess | Install | Personalise
Outcome = Surveyed | Fitted | Measured | Scores | Decline | Installed | Personalised
