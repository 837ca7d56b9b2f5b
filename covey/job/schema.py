"""The whole job."""

from typing import Annotated

from msgspec import Meta, field

from covey.errors import InputError
from covey.job.aggregate import Aggregate, Cohorts
from covey.job.anomaly import Anomaly
from covey.job.augment import Augment
from covey.job.cluster import Cluster
from covey.job.conflicts.table import conflicts
from covey.job.data import Data
from covey.job.model import Model, Optimiser
from covey.job.personal import Personal
from covey.job.privacy import Privacy
from covey.job.release import Releasing
from covey.job.section import Section
from covey.job.traffic import Compression, Link
from covey.job.train import Train
from covey.job.upload import Upload


class Job(Section, frozen=True, kw_only=True):
    name: Annotated[str, Meta(min_length=1, max_length=100, description="The job's name.")]
    data: Data
    model: Model
    optimiser: Optimiser = field(default_factory=Optimiser)
    train: Train = field(default_factory=Train)
    aggregate: Aggregate = field(default_factory=Aggregate)
    augment: Augment = field(default_factory=Augment)
    cohorts: Cohorts = field(default_factory=Cohorts)
    personal: Personal = field(default_factory=Personal)
    upload: Upload = field(default_factory=Upload)
    compression: Compression = field(default_factory=Compression)
    link: Link = field(default_factory=Link)
    release: Releasing = field(default_factory=Releasing)
    anomaly: Anomaly = field(default_factory=Anomaly)
    cluster: Cluster = field(default_factory=Cluster)
    privacy: Privacy = field(default_factory=Privacy)

    def __post_init__(self) -> None:
        for reason, fix in conflicts(self):
            raise InputError(reason, fix)
