"""The job file's `[compression]` and `[link]` sections: what a device may cost."""

from typing import Annotated, Literal

from msgspec import Meta

from covey.errors import InputError
from covey.job.section import Section
from covey.wire import cost

PayloadBytes = Annotated[int, Meta(ge=32, le=2**31)]


class Compression(Section, frozen=True, kw_only=True):
    """`[compression]`: the size of updates and steps."""

    ratio: Annotated[
        Annotated[float, Meta(ge=1)] | None,
        Meta(
            description="The whole run's traffic goal, against float32; 1 is lossless. "
            "If omitted, it follows from the model's size and the number of rounds."
        ),
    ] = None
    update_bytes: Annotated[
        PayloadBytes | None,
        Meta(description="Experts: the size of each update, whatever the ratio."),
    ] = None
    step_bytes: Annotated[
        PayloadBytes | None,
        Meta(description="Experts: the size of each broadcast step, whatever the ratio."),
    ] = None
    values: Annotated[
        Literal["levels", "ternary"],
        Meta(description="Experts: send evenly spaced levels, or ternary values: only signs."),
    ] = "levels"
    error_feedback: Annotated[
        bool, Meta(description="Experts: add what an update left out to the device's next one.")
    ] = True


class LinkSettings(Section, frozen=True, kw_only=True):
    """`[link]`: what a device's connection may cost."""

    budget_mb: Annotated[
        Annotated[float, Meta(gt=0, le=1e9)] | None,
        Meta(description="Megabytes that a carrier may bill for each device in a budget period."),
    ] = None
    budget_period: Annotated[
        Literal["day", "month"], Meta(description="The budget covers any 24 hours, or any 31 days.")
    ] = "month"
    keepalive: Annotated[
        int,
        Meta(
            ge=2, le=65535, description="The most seconds between MQTT pings on an idle connection."
        ),
    ] = 300
    heartbeat: Annotated[
        int, Meta(ge=1, le=10**7, description="Seconds between an idle device's reports.")
    ] = 3600
    disconnect: Annotated[
        bool,
        Meta(
            description="Agents hang up between rounds, and call back for each round or heartbeat."
        ),
    ] = False
    publish_rate: Annotated[
        Annotated[float, Meta(ge=1)] | None,
        Meta(description="The most messages a second on each connection, if the broker limits it."),
    ] = None

    @property
    def idle_bytes_a_month(self) -> int:
        return cost.idle_bytes_a_month(self.keepalive, self.heartbeat, self.disconnect)

    @property
    def period_seconds(self) -> int:
        return 86400 if self.budget_period == "day" else cost.SECONDS_A_MONTH

    @property
    def idle_bytes_a_period(self) -> int:
        return self.idle_bytes_a_month * self.period_seconds // cost.SECONDS_A_MONTH

    def __post_init__(self) -> None:
        if self.budget_mb is not None and self.budget_mb * 1e6 <= self.idle_bytes_a_period:
            raise InputError(
                f"link.budget_mb is {self.budget_mb:g}, but the idle link alone costs "
                f"{self.idle_bytes_a_period / 1e6:.3g} MB a {self.budget_period}",
                "Raise the budget, link.keepalive or link.heartbeat.",
            )
