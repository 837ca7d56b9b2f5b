"""How long a device waits after a try that came to nothing, as each try costs data.

| The try | The wait |
|---|---|
| found no broker, which costs little | 30 s at most; after a day of that, 5 minutes |
| was cut off, or got no answer | grows by a quarter or so, to 6 hours |
| was refused | doubles, to 6 hours |

Under `link.budget_mb`, tries may not cost more than the budget has for them. The waits outlive the
agent, but not its token, its broker's settings or its version. Whoever restarts an agent has most
likely mended something, so a start tries at once, if the budget allows and none has just done so.
"""

import hashlib
import math
import random

import msgspec

from covey.backoff import backoff
from covey.events import Failure
from covey.job.traffic import LinkSettings
from covey.state.records import Records
from covey.version import VERSION
from covey.wire import cost
from edge_agent.session.identity import Identity
from edge_agent.session.meter import Meter

ANSWER_SECONDS = 30.0
_LONGEST = 6 * 3600.0
_DAY = 86400.0
_EAGER_CALLS = 24
_CALLS_TO_DOUBLE = 3
_CUTS_TO_DOUBLE = 4
_UNREACHED_IN_A_DAY = 4000
_UNPACED_TRIES = 30
_STABLE_SECONDS = 60.0
_FIRST_CHECKPOINT = 10.0


class _Setbacks(msgspec.Struct):
    """Since the aggregator last answered."""

    terms: bytes
    calls: int = 0
    cuts: int = 0
    refusals: int = 0
    rejoining: bool = False
    in_lane: int = 0
    """Calls and refusals since `rejoining` last changed."""
    held_until: float = 0.0
    """By the meter's age, which no wrong clock can move."""
    affordable_at: float = 0.0
    pardon_at: float = 0.0
    """From then on, a start ends the wait."""


class Retries:
    """Counts the tries that failed, and says how many seconds to wait before the next."""

    def __init__(
        self, identity: Identity, meter: Meter, records: Records, chance: random.Random, now: float
    ) -> None:
        self._meter, self._records, self._chance = meter, records, chance
        given = VERSION, identity.name, identity.token, identity.route
        terms = hashlib.sha256(msgspec.msgpack.encode(given)).digest()[:8]
        stored = records.get("setbacks", _Setbacks)
        self._state = stored if stored and stored.terms == terms else _Setbacks(terms)
        self._unreached = self._brief = 0
        self._answered_at = math.inf
        """The first answer since the link last failed."""
        self._paid: int | None = None
        """The meter's total at the last try."""
        state = self._state
        if self.held_for(now) and meter.age(now) >= state.pardon_at:
            state.held_until, state.pardon_at = state.affordable_at, meter.age(now) + _LONGEST
            records.put("setbacks", state)
        self._held_at, self.wake_at = now, math.inf
        self._watch_hold(now)

    @property
    def calls(self) -> int:
        return self._state.calls

    @property
    def rejoining(self) -> bool:
        """Now and then, hellos give way to a join request.

        An aggregator that was restored from a backup may not know the device. One that does
        know it welcomes it again, whatever has become of its token.
        """
        return self._state.rejoining

    def held_for(self, now: float) -> float:
        return max(0.0, self._state.held_until - self._meter.age(now))

    def advance(self, now: float) -> None:
        """Save how far a wait has got, so that it ends even on a device with no clock."""
        if now >= self.wake_at:
            self._meter.save(now)
            self._watch_hold(now)

    def answered(self, now: float) -> None:
        self._answered_at, self._paid, self._unreached = min(self._answered_at, now), None, 0
        if self._state != (fresh := _Setbacks(self._state.terms)):
            self._state = fresh
            self._records.delete("setbacks")

    def change_lane_if_due(self) -> None:
        state = self._state
        eager = state.calls < _EAGER_CALLS and not state.refusals
        hellos, joins = (10, 2) if eager else (2, 1)
        if state.in_lane >= (joins if state.rejoining else hellos):
            state.rejoining, state.in_lane = not state.rejoining, 0

    def welcomed_again(self) -> None:
        """The waits stay as long, as its hellos may still be refused."""
        self._state.rejoining, self._state.in_lane = False, 0
        self._state.held_until = 0.0
        self._records.put("setbacks", self._state)

    def may_listen(self, link: LinkSettings, now: float) -> bool:
        """Whether it can afford to stay connected until the aggregator comes back and pings."""
        stays = not (link.disconnect or self._meter.must_hang_up(link))
        return stays and self._spare(link, now) != 0

    def after_call(self, link: LinkSettings, now: float, *, listening: bool) -> float:
        state = self._state
        if state.calls < _EAGER_CALLS or state.rejoining:
            wait = backoff(state.calls, 4.0, ANSWER_SECONDS, self._chance)
        else:
            doublings = (state.calls - _EAGER_CALLS) / _CALLS_TO_DOUBLE
            wait = backoff(doublings, ANSWER_SECONDS, _LONGEST, self._chance)
        state.calls, state.in_lane = state.calls + 1, state.in_lane + 1
        wait = max(wait, self._pace(link, now))
        self._hold(0.0 if listening or wait <= ANSWER_SECONDS else wait, now)
        return wait

    def after_failure(self, how: Failure, link: LinkSettings, now: float) -> float:
        state, pause, hold = self._state, 0.0, 0.0
        if self._answered_at < math.inf:
            # An answer proves little if the broker hangs up soon after each one.
            self._brief = self._brief + 1 if now < self._answered_at + _STABLE_SECONDS else 0
            self._answered_at = math.inf
        if how is Failure.UNREACHED:
            longest = 30.0 if self._unreached < _UNREACHED_IN_A_DAY else 300.0
            pause = backoff(self._unreached // 2, 0.5, longest, self._chance)
            self._unreached += 1
        else:
            if how is Failure.REFUSED:
                state.refusals, state.in_lane = state.refusals + 1, state.in_lane + 1
            else:
                state.cuts += 1
            doublings = state.refusals + (state.cuts + self._brief) / _CUTS_TO_DOUBLE
            hold = backoff(doublings, 0.5, _LONGEST, self._chance)
        hold = max(hold, self._pace(link, now), self.held_for(now))
        self._hold(hold, now)
        return max(pause, hold)

    def _spare(self, link: LinkSettings, now: float) -> int | None:
        return None if link.budget_mb is None else self._meter.usage(link, now).spare

    def _pace(self, link: LinkSettings, now: float) -> float:
        """How long the budget takes to pay for the last try.

        Tries may have what the idle link would have cost, and half of what is spare. The first
        few don't wait while anything is spare, so that a short outage stays short.
        """
        state, total, spare = self._state, self._meter.total, self._spare(link, now)
        paid, self._paid, state.affordable_at = self._paid, total, 0.0
        tries = state.calls + state.cuts + state.refusals + self._unreached + self._brief
        if spare is None or (spare and tries <= _UNPACED_TRIES):
            return 0.0
        billed = cost.billed_call() if paid is None else total - paid
        share = min(1.0, billed / (1 + link.idle_bytes_a_period + spare / 2))
        # A budget that was lowered below what is spent must not keep a rollback away for weeks.
        wait = max(share * link.period_seconds, min(self._meter.room_in(link, now), _DAY))
        state.affordable_at = self._meter.age(now) + wait
        return wait

    def _hold(self, seconds: float, now: float) -> None:
        self._state.held_until = self._meter.age(now) + seconds if seconds else 0.0
        self._records.put("setbacks", self._state)
        self._held_at = now
        self._watch_hold(now)

    def _watch_hold(self, now: float) -> None:
        step = max(_FIRST_CHECKPOINT, now - self._held_at)
        self.wake_at = now + step if self.held_for(now) > step else math.inf
