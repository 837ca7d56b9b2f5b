"""The job file's `[release]`, `[personal]` and `[upload]` sections: releases, and what follows."""

from typing import Annotated, Literal

from msgspec import Meta

from covey.errors import InputError
from covey.job.section import Section


class ReleaseSettings(Section, frozen=True, kw_only=True):
    """`[release]`: the gate and the rollout."""

    every: Annotated[
        int, Meta(ge=1, description="Rounds between candidates. The last round always makes one.")
    ] = 10
    rule: Annotated[
        Literal["loss", "accuracy", "macro_f1", "always"],
        Meta(description='What a candidate must win on. "always" ships it with no gate.'),
    ] = "loss"
    margin: Annotated[
        float,
        Meta(ge=0, le=1, description="How much worse a class, a cohort or the canaries may do."),
    ] = 0.1
    stages: Annotated[
        tuple[Annotated[float, Meta(gt=0, lt=1)], ...],
        Meta(max_length=10, description="Shares of the fleet that get a release before all do."),
    ] = (0.05, 0.25)
    soak: Annotated[
        Annotated[float, Meta(ge=0, le=1e8)] | None,
        Meta(
            description="Seconds that a stage serves before it is checked. If omitted, up to 600: "
            "a twentieth of the time that the job has trained, or if that is more, half a second "
            "for each device that waits for the release."
        ),
    ] = None
    approval: Annotated[bool, Meta(description="Hold each release until `covey approve`.")] = False
    keep: Annotated[
        int, Meta(ge=2, description="How many past releases and rejected candidates are kept.")
    ] = 50
    memory_mb: Annotated[
        float, Meta(gt=0, description="The most memory that a proposed model may take to run.")
    ] = 200.0
    window_ms: Annotated[
        float,
        Meta(gt=0, description="The longest that it may take over a window, on the aggregator."),
    ] = 50.0

    def __post_init__(self) -> None:
        if list(self.stages) != sorted(set(self.stages)):
            raise InputError("release.stages does not rise", "Write it like [0.05, 0.25].")


class Personal(Section, frozen=True, kw_only=True):
    """`[personal]`: how a device makes a release its own."""

    layers: Annotated[
        tuple[str, ...],
        Meta(
            max_length=100,
            description='What each device tunes for itself, by name pattern: ["head"], or ["*"] '
            "for the whole release. Off if omitted.",
        ),
    ] = ()
    steps: Annotated[
        int, Meta(ge=1, le=10**6, description="Steps that a device takes from the release.")
    ] = 100
    rate: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        Meta(description="Their learning rate. If omitted, a fifth of the optimiser's."),
    ] = None


class Upload(Section, frozen=True, kw_only=True):
    """`[upload]`: the one way that raw windows ever leave a device."""

    bytes: Annotated[
        int,
        Meta(
            ge=0,
            le=2**26,
            description="After each release, a device whose owner allows it uploads unlabelled "
            "windows, up to this many bytes. 0 is off.",
        ),
    ] = 0
    selection: Annotated[
        Literal["uncertain", "novel", "random"],
        Meta(description="Which windows. A task with no classes takes novel for uncertain."),
    ] = "uncertain"
