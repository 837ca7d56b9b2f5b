"""The job file's `[split]`, `[peer]` and `[graph]` sections: learning that is not a plain star."""

from collections import defaultdict
from typing import Annotated, Literal

from msgspec import Meta

from covey.job.section import Section


class SplitSettings(Section, frozen=True, kw_only=True):
    """`[split]`: where `train.method = "split"` cuts the model, and what crosses the cut."""

    at: Annotated[
        Annotated[str, Meta(min_length=1, max_length=500)] | None,
        Meta(
            description="The last layer on the device: a layer, a tensor or an ONNX node. If "
            "omitted, the narrowest cut that fits device_mb."
        ),
    ] = None
    device_mb: Annotated[
        float,
        Meta(
            gt=0,
            le=1e6,
            description="What the model may take of a device's memory, beside the agent's own. "
            "Devices serve a release only if it fits too.",
        ),
    ] = 32.0
    bits: Annotated[
        Literal[3, 4, 5, 6, 7, 8, 32] | None,
        Meta(description="For each activation and gradient. If omitted, 5; if lossless, 32."),
    ] = None
    pipeline: Annotated[
        Annotated[int, Meta(ge=1, le=256)] | None,
        Meta(description="Batches in each exchange. If omitted, 8; if lossless, 1."),
    ] = None


class PeerSettings(Section, frozen=True, kw_only=True):
    """`[peer]`: what a site's devices do by themselves, under `aggregate.mode = "peer"`."""

    after: Annotated[
        float,
        Meta(ge=1, le=1e7, description="Seconds of silence after which a device tests its uplink."),
    ] = 120.0
    rounds: Annotated[
        int, Meta(ge=1, le=10**6, description="The most rounds that a site runs in one outage.")
    ] = 60
    serve: Annotated[
        bool,
        Meta(description="A device serves the site's model if that wins on its held-out windows."),
    ] = False


MOST_EDGES = 200_000
DeviceName = Annotated[str, Meta(min_length=1, max_length=100)]
Edge = tuple[DeviceName, DeviceName, Annotated[float, Meta(gt=0, le=1e30)]]


class GraphSettings(Section, frozen=True, kw_only=True):
    """`[graph]`: which devices are neighbours, and what they share."""

    edges: Annotated[
        str | None,
        Meta(description="A CSV file: rows of two devices and perhaps a weight, or a matrix."),
    ] = None
    names: Annotated[
        str | None,
        Meta(description="For a matrix with no header: a file whose first line names its devices."),
    ] = None
    links: Annotated[
        tuple[Edge, ...],
        Meta(
            max_length=MOST_EDGES,
            description='The edges themselves, in place of a file: [["a", "b", 1.0]].',
        ),
    ] = ()
    mix: Annotated[
        float,
        Meta(ge=0, le=1, description="How far a superstep moves a model towards its neighbours'."),
    ] = 0.5
    fleet: Annotated[float, Meta(ge=0, le=1, description="And how far towards the fleet's.")] = 0.5
    readings: Annotated[
        bool,
        Meta(description="A forecast also reads its neighbours' target, where they share it."),
    ] = False
    wait: Annotated[
        float,
        Meta(ge=0, le=3600, description="Seconds for which a prediction waits for their readings."),
    ] = 2.0

    def shares(self) -> dict[str, dict[str, float]]:
        """For each device, each neighbour's share of the weight of its edges."""
        edges = defaultdict[str, dict[str, float]](dict)
        for a, b, weight in (each for each in self.links if each[0] != each[1]):
            edges[a][b] = edges[b][a] = weight
        totals = {name: sum(each.values()) for name, each in edges.items()}
        return {a: {b: max(w / totals[a], 1e-30) for b, w in x.items()} for a, x in edges.items()}
