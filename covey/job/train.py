"""The job file's `[train]` and `[augment]` sections: how rounds run, and how windows are varied."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from msgspec import Meta

from covey.errors import InputError
from covey.job.section import Section

Count = Annotated[int, Meta(ge=1, le=10**9)]


class TrainSettings(Section, frozen=True, kw_only=True):
    """`[train]`: how rounds run."""

    rounds: Annotated[
        int, Meta(ge=0, le=10**9, description="How many rounds to run; 0 is no end.")
    ] = 60
    patience: Annotated[
        Count | None, Meta(description="Stop once this many candidates in a row lose at the gate.")
    ] = None
    min_devices: Annotated[
        Count | None,
        Meta(
            description="Wait for this many devices with data before round 1, and for half as "
            "many before later rounds. If omitted, start once none has joined for 10 seconds."
        ),
    ] = None
    devices_per_round: Annotated[
        int,
        Meta(
            ge=1,
            le=10**9,
            description="The most devices to choose for a round; in async mode, to keep at work.",
        ),
    ] = 100
    devices: Annotated[
        tuple[str, ...],
        Meta(
            max_length=10_000,
            description='Which devices train, by name or tag: ["pump-*", "city=oslo", "!pump-7"]. '
            "All if omitted. The others still score and serve releases.",
        ),
    ] = ()
    selection: Annotated[
        Literal["random", "fair"],
        Meta(description='"fair" first chooses those that have waited longest to be merged.'),
    ] = "random"
    quorum: Annotated[
        float,
        Meta(
            gt=0,
            le=1,
            description="Close a round once this share of its devices has reported. "
            "Under 1, a round over-selects.",
        ),
    ] = 1.0
    deadline: Annotated[
        float,
        Meta(ge=1, le=1e7, description="Seconds until a round closes with the updates it has."),
    ] = 300.0
    interval: Annotated[
        float, Meta(ge=0, le=1e8, description="Seconds from one round's start to the next's.")
    ] = 0.0
    method: Annotated[
        str,
        Meta(
            description="The algorithm: local steps (FedAvg), steps with the scaffold "
            "correction, one gradient (FedSGD), ridge regression on the last layer, or split "
            "between device and aggregator. `[graph]` implies graph, and peer mode peer."
        ),
    ] = "local"
    warm_start: Annotated[
        bool, Meta(description="Round 1 solves the last layer by ridge, and steps go on from that.")
    ] = False
    epochs: Annotated[
        Annotated[float, Meta(gt=0, le=1e4)] | None,
        Meta(
            description="Passes over a device's windows in each round. "
            "If omitted: one pass, but at least 10 steps and at most 200."
        ),
    ] = None
    steps: Annotated[
        Count | None, Meta(description="Steps on each device in each round, in place of epochs.")
    ] = None
    follow: Annotated[
        bool,
        Meta(
            description="Follow the plant: learn each new class that has enough windows, and train "
            "a finished job again when its live score falls."
        ),
    ] = True
    screen: Annotated[
        bool, Meta(description="Leave out, and name, a device whose labels contradict the others'.")
    ] = True
    serve_only: Annotated[
        bool, Meta(description="Train nothing, and serve only what `covey propose` is given.")
    ] = False
    seed: Annotated[
        int, Meta(ge=0, lt=2**32, description="Fixes first weights, selection and batches.")
    ] = 0

    def __post_init__(self) -> None:
        if self.epochs is not None and self.steps is not None:
            raise InputError("train.epochs and train.steps are both set", "Remove one of them.")


def chooses(patterns: Sequence[str], name: str, tags: Mapping[str, str]) -> bool:
    """Whether a device is among those listed. Patterns apply in order; a leading ! takes away."""
    chosen = not patterns or patterns[0].startswith("!")
    for pattern in patterns:
        glob, names = pattern.removeprefix("!"), (name, *map("=".join, tags.items()))
        if any(each == glob or fnmatchcase(each, glob) for each in names):
            chosen = glob == pattern
    return chosen


_AXIS = re.compile(r"x(?![a-z])|(?<![a-z])x")


class Augment(Section, frozen=True, kw_only=True):
    """`[augment]`: how training windows are varied."""

    rotation: Annotated[
        float,
        Meta(ge=0, le=180, description="Turn all three-axis sensors by up to this many degrees."),
    ] = 0.0
    axes: Annotated[
        tuple[tuple[str, str, str], ...],
        Meta(description='Those sensors: [["ax", "ay", "az"]]. Found by name if omitted.'),
    ] = ()
    scaling: Annotated[
        float,
        Meta(ge=0, lt=1, description="Stretch each channel about its mean by up to this share."),
    ] = 0.0
    jitter: Annotated[
        float, Meta(ge=0, le=10, description="Add noise, in standard deviations of each channel.")
    ] = 0.0
    balance: Annotated[bool, Meta(description="Draw each of a device's classes equally often.")] = (
        False
    )

    def triads(self, channels: Sequence[str]) -> list[list[int]]:
        """The positions of each sensor's x, y and z. Named `axes` must all be channels."""
        if self.axes:
            return [[channels.index(name) for name in triad] for triad in self.axes]
        names = [name.lower() for name in channels]
        found: dict[str, list[int]] = {}
        for name in names:
            for match in _AXIS.finditer(name):
                triad = [name[: match.start()] + axis + name[match.end() :] for axis in "xyz"]
                if all(each in names for each in triad):
                    found[name] = [names.index(each) for each in triad]
        return list(found.values())
