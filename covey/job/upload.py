"""The job file's `[upload]` section: the one way that raw windows ever leave a device."""

from typing import Annotated, Literal

from msgspec import Meta

from covey.job.section import Section


class Upload(Section, frozen=True, kw_only=True):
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
