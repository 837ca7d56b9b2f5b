"""The job file's `[aggregate]` and `[cohorts]` sections: how updates become models."""

from typing import Annotated, Literal

from msgspec import Meta

from covey.errors import InputError, did_you_mean
from covey.job.section import Section

ROBUST_RULES = ("consensus", "median", "trimmed_mean", "krum")
_RULES = ("mean", *ROBUST_RULES)


class Aggregate(Section, frozen=True, kw_only=True):
    """`[aggregate]`: how updates are merged, and how the result moves the weights."""

    rule: Annotated[
        str,
        Meta(
            description="How updates are merged: mean, consensus, median, trimmed_mean, krum, "
            "or a .py file."
        ),
    ] = "mean"
    faulty: Annotated[
        float,
        Meta(gt=0, lt=0.5, description="The share of updates that a robust rule may leave out."),
    ] = 0.25
    cap: Annotated[
        float,
        Meta(ge=1, description="Shrink each update to at most this many times the median length."),
    ] = 10.0
    mode: Annotated[
        Literal["sync", "async", "peer"],
        Meta(
            description="Merge when a round closes, or whenever the buffer is full. Peer is sync, "
            "and while their uplink is down, a site's devices merge among themselves."
        ),
    ] = "sync"
    buffer: Annotated[
        Annotated[int, Meta(ge=1, le=10**6)] | None,
        Meta(
            description="Async: updates in one merge. If omitted, a fifth of the devices at work."
        ),
    ] = None
    optimiser: Annotated[
        Literal["momentum", "adam", "yogi"],
        Meta(description="How the merged update moves the weights."),
    ] = "momentum"
    rate: Annotated[
        float,
        Meta(
            gt=0,
            le=100,
            description="The share of the merged update that is applied; for adam and yogi, "
            "about how far a weight moves.",
        ),
    ] = 1.0
    momentum: Annotated[
        float,
        Meta(ge=0, lt=1, description="Nesterov momentum, or the first beta; 0 is plain averaging."),
    ] = 0.8

    @property
    def rule_is_file(self) -> bool:
        return self.rule.lower().endswith(".py")

    def __post_init__(self) -> None:
        if self.rule not in _RULES and not self.rule_is_file:
            raise InputError(
                f'aggregate.rule = "{self.rule:.80}" is not a choice',
                f"Choose one of {', '.join(_RULES)}, or a .py file."
                + did_you_mean(self.rule, _RULES),
            )


class CohortSettings(Section, frozen=True, kw_only=True):
    """`[cohorts]`: a model for each value of a tag."""

    tag: Annotated[
        Annotated[str, Meta(min_length=1, max_length=100)] | None,
        Meta(description='Keep a model for each value of this tag, such as "city".'),
    ] = None
    rounds: Annotated[
        int, Meta(ge=1, le=10**6, description="Rounds that a cohort trains on from a release.")
    ] = 10
