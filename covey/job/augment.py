"""The job file's `[augment]` section: how a device varies its windows while it trains."""

import re
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from covey.job.section import Section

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
