"""The job file's `[privacy]` section."""

from typing import Annotated

from msgspec import Meta

from covey.errors import InputError
from covey.job.section import Section

LEAST_GROUP = 3

Number = Annotated[float, Meta(gt=-1e30, lt=1e30)]


class Privacy(Section, frozen=True, kw_only=True):
    """`[privacy]`: secure aggregation and differential privacy."""

    secure_aggregation: Annotated[
        bool, Meta(description="Devices mask their answers, so the aggregator sees only sums.")
    ] = False
    min_group: Annotated[
        int,
        Meta(ge=LEAST_GROUP, le=10**6, description="The fewest devices in a masked sum."),
    ] = LEAST_GROUP
    corrupt: Annotated[
        float,
        Meta(gt=0, lt=0.5, description="The share of a group that may side with the aggregator."),
    ] = 0.05
    dropouts: Annotated[
        float,
        Meta(ge=0, le=0.6, description="The share of a group that may drop out of a masked sum."),
    ] = 0.3
    epsilon: Annotated[
        Annotated[float, Meta(ge=0.01, le=100)] | None,
        Meta(
            description="The whole job's differential privacy, for each device. Lower hides more."
        ),
    ] = None
    delta: Annotated[
        float, Meta(ge=1e-12, le=0.01, description="Epsilon's slack. Keep it under 1 / devices.")
    ] = 1e-5
    clip: Annotated[
        Annotated[float, Meta(ge=1e-6, le=1e4)] | None,
        Meta(description="With epsilon: the longest update. If omitted, it adapts in each round."),
    ] = None
    classes: Annotated[
        tuple[Annotated[str, Meta(min_length=1)], ...],
        Meta(max_length=1000, description="The class names, so that no device is asked for them."),
    ] = ()
    normalisation: Annotated[
        dict[str, tuple[Number, Number]],
        Meta(
            description="The mean and standard deviation of channels and of a numeric target, so "
            "that no device is asked for them: { ax = [0, 9.8] }."
        ),
    ] = {}

    @property
    def on(self) -> bool:
        return self.secure_aggregation or self.epsilon is not None

    @property
    def least_devices(self) -> int:
        return self.min_group if self.secure_aggregation else 1

    def __post_init__(self) -> None:
        if self.classes and not 2 <= len(set(self.classes)) == len(self.classes):
            raise InputError("privacy.classes needs two names or more", "List each class once.")
        if any(std <= 0 for _, std in self.normalisation.values()):
            raise InputError(
                "privacy.normalisation has a standard deviation that is not above 0",
                "Write each like ax = [0, 9.8]: the mean, then the standard deviation.",
            )
