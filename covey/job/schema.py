"""The whole job."""

from typing import Annotated

from msgspec import Meta, field

from covey.job.aggregate import Aggregate, CohortSettings
from covey.job.data import Data
from covey.job.model import ModelSettings, Optimiser
from covey.job.privacy import Privacy
from covey.job.release import Personal, ReleaseSettings, Upload
from covey.job.section import Section
from covey.job.tasks import Anomaly, Cluster, EventSettings, ForecastSettings, LifeSettings
from covey.job.topology import GraphSettings, PeerSettings, SplitSettings
from covey.job.traffic import Compression, LinkSettings
from covey.job.train import Augment, TrainSettings


class Job(Section, frozen=True, kw_only=True):
    """A job's settings. `covey.job_file` makes one, and checks that its keys work together."""

    name: Annotated[str, Meta(min_length=1, max_length=100, description="The job's name.")]
    devices: Annotated[
        tuple[str, ...],
        Meta(
            max_length=1000,
            description='Which devices get the job, by tag or name: ["kind=pump", "!pump-7"]. All '
            "if omitted.",
        ),
    ] = ()
    data: Data
    model: ModelSettings
    optimiser: Optimiser = field(default_factory=Optimiser)
    train: TrainSettings = field(default_factory=TrainSettings)
    aggregate: Aggregate = field(default_factory=Aggregate)
    # These are not made by a factory, so a job that does not use them does not send them.
    split: SplitSettings = SplitSettings()
    peer: PeerSettings = PeerSettings()
    graph: GraphSettings = GraphSettings()
    augment: Augment = field(default_factory=Augment)
    cohorts: CohortSettings = field(default_factory=CohortSettings)
    personal: Personal = field(default_factory=Personal)
    upload: Upload = field(default_factory=Upload)
    compression: Compression = field(default_factory=Compression)
    link: LinkSettings = field(default_factory=LinkSettings)
    release: ReleaseSettings = field(default_factory=ReleaseSettings)
    anomaly: Anomaly = field(default_factory=Anomaly)
    forecast: ForecastSettings = field(default_factory=ForecastSettings)
    life: LifeSettings = field(default_factory=LifeSettings)
    events: EventSettings = field(default_factory=EventSettings)
    cluster: Cluster = field(default_factory=Cluster)
    privacy: Privacy = field(default_factory=Privacy)
