"""When a device calls its aggregator unasked, and when it hangs up.

A call is a join request or a hello. It is repeated until it is answered, after the waits that
`retries.py` gives.
"""

import math
import random

from edge_agent.session.retries import ANSWER_SECONDS

_WAKE_JITTER = 3.0
_RECALL_SECONDS = 10.0
_BEATS_A_HELLO = 6


class CallSchedule:
    """The times of a device's calls, heartbeats and naps."""

    def __init__(self, chance: random.Random) -> None:
        self._chance = chance
        self.connected = False
        self.napping = False
        """It hung up because all was well."""
        self.call_at = self.heartbeat_at = self._give_up_at = math.inf
        self._recall_after = 0.0
        self._beats = 0
        self._asleep_until: float | None = None

    @property
    def awake(self) -> bool:
        return self._asleep_until is None

    @property
    def acknowledged(self) -> bool:
        """Whether the aggregator has answered since the link last came up."""
        return self.connected and self.call_at == math.inf

    @property
    def wake_at(self) -> float:
        if self.connected:
            return min(self.call_at, self.heartbeat_at, self._give_up_at)
        return self._asleep_until or math.inf

    def advance(self, now: float) -> None:
        if self.connected and now >= self._give_up_at:
            self.back_off(self.call_at - now, now)
        if self._asleep_until is not None and now >= self._asleep_until:
            self._asleep_until, self.napping = None, False

    def on_connected(self, now: float) -> None:
        self.connected, self.call_at, self._give_up_at = True, now, math.inf

    def on_disconnected(self) -> None:
        self.connected = False

    def call_now(self, now: float) -> None:
        self.call_at = now

    def reported(self, next_at: float) -> None:
        self.heartbeat_at = next_at

    def called(self, wait: float, now: float, *, listening: bool) -> None:
        """Unless it is `listening`, it spends most of a long wait hung up."""
        self.call_at, self.heartbeat_at = now + wait, math.inf
        self._give_up_at = math.inf if listening or wait <= ANSWER_SECONDS else now + ANSWER_SECONDS

    def answered(self) -> None:
        self.call_at = self._give_up_at = math.inf

    def recall(self, now: float) -> None:
        """Call now, on a hint that anyone could replay, and so not often."""
        if now >= self._recall_after:
            self.call_at, self._recall_after = now, now + _RECALL_SECONDS

    def beat(self, now: float) -> bool:
        """A heartbeat gets no answer, so now and then a hello takes its place; false if so."""
        self._beats += 1
        if self._beats % _BEATS_A_HELLO == 0:
            self.call_at = now
        return self.call_at > now

    def nap(self, rest: int) -> int:
        """How long to hang up for, so as to wake a little after the aggregator has work."""
        return rest + math.ceil(self._chance.uniform(0, _WAKE_JITTER))

    def hang_up(self, seconds: int, now: float) -> None:
        self.connected, self._asleep_until = False, now + seconds if seconds else math.inf
        self.napping = True

    def back_off(self, seconds: float, now: float) -> None:
        self.connected, self._asleep_until = False, now + seconds
