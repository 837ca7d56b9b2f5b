"""What an operator's questions leave in the records, for a command or the console to read."""

import msgspec

from covey.profile import ChannelSummary


class StatsResult(msgspec.Struct, frozen=True):
    """What `covey stats` prints."""

    channel: str
    cohort: str | None
    asked: int
    devices: int
    """How many answered."""
    spread: ChannelSummary | None


class FleetRanges(msgspec.Struct, frozen=True):
    """Each tensor's range, over the devices that answered."""

    devices: int
    ranges: dict[str, tuple[float, float]]
