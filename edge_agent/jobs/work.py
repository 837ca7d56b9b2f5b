"""Slow work that a device's job asks for, and the events that come back."""

import msgspec

from covey.algorithms.algorithm import Change, Interim
from covey.algorithms.training import NeighbourModel
from covey.codec import Vector
from covey.conventions import Conventions
from covey.data.neighbours import Neighbourhood, TargetSeries
from covey.events import FromSite, Received
from covey.faults import Fault
from covey.job import Job
from covey.live_score import Predicted
from covey.profile import Summary
from covey.queries.kind import QueryAnswer
from covey.revision import Revision
from covey.wire.answers import Live, LiveScore, Scores
from covey.wire.instructions import Query, Score, Train
from covey.wire.labels import LabelRange
from covey.wire.messages import Release


class _Record(msgspec.Struct, frozen=True):
    pass


class _Work(_Record, frozen=True, kw_only=True):
    owner: int = 0
    """The number of the job that asks for it."""


class ModelVersion(_Record, frozen=True):
    """Weights, with the revision that gives them their meaning."""

    revision: Revision
    weights: Vector


class Survey(_Work, frozen=True):
    """Read the logs, or whatever is new in them, as the job now says."""

    job: Job
    revision: Revision | None
    """That which rounds train, if the device has it."""
    profiling: bool = False
    """A model is to be compiled from the summary."""
    served: Revision | None = None
    """That of the release that it serves."""
    labels: tuple[LabelRange, ...] = ()
    """From the centre."""
    neighbours: Neighbourhood = ()


class Surveyed(_Record, frozen=True):
    """What the logs hold."""

    job: Job
    summary: Summary | None
    reason: Fault | None = None
    """Why the device can't train."""
    notes: tuple[str, ...] = ()
    """For the device's own log."""
    notices: tuple[Fault, ...] = ()
    """What is amiss, though it can train."""
    behind: int = 0
    """For a gateway: how many devices the summary is of."""
    conventions: Conventions = Conventions()
    sketch: bytes = b""
    """Of its examples, for an algorithm that keeps answers: see `covey.data.changes`."""
    unknown: dict[str, int] = {}
    """The windows of each label that the served model lacks, or that which rounds train."""
    new_class: bool = False
    """It has enough windows of a class that the latter lacks."""
    series: TargetSeries | None = None
    """Its readings of the target, for a job whose devices read their neighbours'."""


class LiveMarks(_Record, frozen=True):
    """How a release has done on the labels that came after it. A device stores this."""

    release: int = 0
    data: int = 0
    """A checksum of the settings that the windows were cut with."""
    seen: bytes = b""
    """A hash of each of the newest labelled windows."""
    usual: LiveScore = LiveScore()
    recent: list[LiveScore] = []
    """One for each window."""
    labelled: int = 0
    at: float = 0.0
    """When the last of them came."""


class Watch(_Work, frozen=True):
    """Score the served model on whatever has been labelled since the last look."""

    job: Job
    release: int
    revision: Revision
    marks: LiveMarks


class Watched(_Record, frozen=True):
    """The marks as they now stand, if they could be taken; or from a gateway, its site's sums."""

    marks: LiveMarks | None = None
    site: Live | None = None
    release: int = 0
    """That which those sums are of."""


class Fit(_Work, frozen=True):
    """Train for a round. The outcome is a `Change`."""

    instruction: Train
    job: Job
    model: ModelVersion
    memory: bytes = b""
    """What the job's algorithm left with the device's last update, or its last turn."""
    reply: bytes = b""
    heard: tuple[NeighbourModel, ...] = ()


class Measure(_Work, frozen=True):
    """Answer a query. The outcome is a `QueryAnswer`."""

    instruction: Query
    job: Job
    revision: Revision
    weights: Vector | None
    memory: bytes


class Assess(_Work, frozen=True):
    """Score a candidate and its rival. The outcome is `Scores`."""

    instruction: Score
    job: Job
    model: ModelVersion
    rival: ModelVersion | None
    memory: bytes = b""
    reply: bytes = b""


class Failed(_Record, frozen=True):
    """The outcome of a `Fit`, a `Measure` or an `Assess` that could not be done."""

    fault: Fault


class Install(_Work, frozen=True):
    """Serve a release, or with no model, none."""

    release: Release
    job: Job | None = None
    model: ModelVersion | None = None
    file: bytes | None = None
    served: tuple[str, ...] = ()
    """The channels of the release that it replaces."""

    @property
    def adds_channels(self) -> bool:
        wanted = self.model.revision.data.channels if self.model and self.served else ()
        return not set(wanted) <= set(self.served)


class Installed(_Record, frozen=True):
    """The release is served, unless there is a fault."""

    release: Release
    fault: Fault | None = None


class Personalise(_Work, frozen=True):
    """Tune the live release on the device's windows, and serve whichever of the two is better."""

    release: Release
    job: Job
    model: ModelVersion
    own: Vector | None = None
    """Weights that the job's algorithm has made for the device, which need no tuning."""


class Personalised(_Record, frozen=True):
    """Which of the two is served, and why."""

    verdict: str
    """Empty if another release came first."""


class Hold(_Record, frozen=True):
    """Something on the device, such as its owner's policy, keeps it from work."""

    source: str
    reason: Fault | None
    """None once it no longer does."""


class ServingNews(_Record, frozen=True):
    """What is amiss with live predictions; None once it no longer is. Training goes on."""

    drift: Fault | None = None
    """How the live readings differ from those that the release learned."""
    stopped: Fault | None = None
    """Why none is made, though there are readings."""
    notices: tuple[Fault, ...] = ()


Work = Survey | Fit | Measure | Assess | Install | Personalise | Watch
Result = Change | Interim | QueryAnswer | Scores | Failed
Outcome = Surveyed | Result | Installed | Personalised | Watched
JobEvent = Outcome | Hold | ServingNews | Predicted | TargetSeries | Received | FromSite


class ForJob(_Record, frozen=True):
    """An event for one job. Any other is for every job."""

    owner: int
    event: JobEvent


class Dropped(_Record, frozen=True):
    """An effect: the device no longer has this job, so its model must go."""

    owner: int
