"""How often to ping: as seldom as the broker and the path to it allow.

A broker may refuse a keepalive over its limit, so a refused one is offered again, shorter. A NAT or
a load balancer drops a flow that is idle for too long, often in silence. So pings start close
together, and move apart each time that the path has borne the gap. A gap that loses the connection
is left alone for a while, and for longer each time, as the loss may have been chance.
"""

import math

# Each is a little under a usual limit.
_STEPS = 2, 5, 10, 25, 55, 110, 230, 470, 870, 1750
_HARMLESS_GAP = 10
_FIRST_HOLD, _LONGEST_HOLD = 60.0, 86400.0


def _below(seconds: float) -> int:
    return max((step for step in _STEPS if step < seconds), default=_STEPS[0])


class Keepalive:
    """What has been learned of one broker and the path to it. It does no I/O."""

    def __init__(self, wanted: int) -> None:
        self.wanted = self.offered = wanted
        self._borne = 0.0
        """The longest gap that the path has kept a connection through."""
        self._fatal, self._fatal_until, self._losses = math.inf, 0.0, 0

    def interval(self, now: float) -> int:
        """Seconds of silence after which to ping."""
        borne = max(self._borne, _HARMLESS_GAP + 1)
        longer = min((step for step in _STEPS if step > borne), default=self.offered)
        return min(self.offered, longer, _below(self._fatal) if now < self._fatal_until else longer)

    @property
    def limit(self) -> int:
        """The interval that the broker or the path is known to force, or 0."""
        seconds = min(self.offered, _below(self._fatal)) if self._losses > 1 else self.offered
        return seconds if seconds < self.wanted else 0

    def on_refused(self) -> bool:
        """False if no shorter one is worth offering: the refusal has another cause."""
        shorter = self.offered > _STEPS[1]
        self.offered = _below(self.offered) if shorter else self.wanted
        return shorter

    def on_heard(self, gap: float) -> None:
        """The broker has been heard, after the flow was idle for so long."""
        self._borne = max(self._borne, gap)
        if gap > _below(self._fatal) + 1 and gap >= self._fatal - 1:
            self._fatal, self._fatal_until, self._losses = math.inf, 0.0, 0

    def on_lost(self, gap: float, now: float) -> None:
        if gap + 1 < min(_HARMLESS_GAP, self.interval(now)):
            return
        if gap <= self._borne + 1:  # By chance, or on another path than before.
            self._borne = 0.0
            return
        hold = min(_FIRST_HOLD * 4.0 ** min(self._losses, 10), _LONGEST_HOLD)
        # A ping is a moment off its time, and its own step must not pass for one below the gap.
        self._fatal, self._fatal_until, self._losses = gap - 1, now + hold, self._losses + 1
