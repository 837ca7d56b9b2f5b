"""Who a device is, and what its owner allows."""

from dataclasses import dataclass, field

from covey.wire.token import Token
from edge_agent.session.trust import Trust, newer


@dataclass(frozen=True)
class Identity:
    """A device's name, key and token, and its owner's consent."""

    name: str
    secret: bytes = field(repr=False)
    token: Token
    tags: dict[str, str] = field(default_factory=dict)
    may_upload: bool = False
    """Its owner lets raw windows leave it."""
    least_group: int = 0
    """Its owner requires secure aggregation among this many devices; 0 if not."""
    refused_jobs: frozenset[str] = frozenset()
    """The names of those that its owner will have no part in."""
    route: bytes = b""
    """A digest of how it reaches its broker. With another, a refused device tries at once."""
    trust: Trust | None = None
    """What it has learned of the fleet's keys and address since it was given a token."""
    shares_readings: bool = False
    """Its owner lets its neighbours in a job's graph have its readings of the target."""

    @property
    def trusted(self) -> Trust:
        return newer(self.trust, self.token)
