"""The job file's `[anomaly]` and `[cluster]` sections, which each belong to one task."""

from typing import Annotated, Literal

from msgspec import Meta

from covey.job.data import Data
from covey.job.section import Section

MAX_CLUSTERS = 256
_USUAL_CLUSTERS = 8
Reading = Annotated[float, Meta(gt=-1e30, lt=1e30)]


class Anomaly(Section, frozen=True, kw_only=True):
    """`[anomaly]`: when a score is an alarm."""

    false_alarm_rate: Annotated[
        float, Meta(gt=0, le=0.5, description="The share of normal windows that may alarm.")
    ] = 0.01
    scope: Annotated[
        Literal["fleet", "device"],
        Meta(description="Whose normal counts: each device's own, or the fleet's."),
    ] = "device"


class Cluster(Section, frozen=True, kw_only=True):
    """`[cluster]`: what k-means looks for."""

    k: Annotated[
        Annotated[int, Meta(ge=2, le=MAX_CLUSTERS)] | None,
        Meta(description="How many clusters. If omitted, 8, or as many as centres has."),
    ] = None
    features: Annotated[
        Literal["summary", "raw"],
        Meta(
            description="Compare windows by a summary (each channel's mean and standard "
            "deviation), or by their raw readings."
        ),
    ] = "summary"
    centres: Annotated[
        tuple[tuple[Reading, ...], ...],
        Meta(
            max_length=MAX_CLUSTERS,
            description="The first centres, in sensor units. Each lists the means and then the "
            "deviations, or a raw window row by row. Found by splitting if omitted.",
        ),
    ] = ()

    @property
    def count(self) -> int:
        return self.k or len(self.centres) or _USUAL_CLUSTERS

    def shape(self, data: Data) -> tuple[int, int]:
        """Of one centre."""
        return data.window if self.features == "raw" else 2, len(data.channels)
