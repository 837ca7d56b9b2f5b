"""The job file's `[split]`, `[peer]` and `[graph]` sections: learning that is not a plain star."""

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
