"""Counts what the carrier bills, over a window that rolls, so it holds for any billing date."""

import math

import msgspec

from covey.events import LinkLimits, Overhead
from covey.job.traffic import LinkSettings
from covey.state.records import Records
from covey.wire import cost
from covey.wire.fragments import payload_sizes
from covey.wire.messages import Usage

_HOUR = 3600
_NO_LIMITS = LinkLimits()
_CREDIBLE_SINCE = 1_735_689_600  # 2025. An earlier clock has not been set.


class _Counts(msgspec.Struct):
    age: float = 0.0
    """Seconds that the meter has seen pass."""
    stamp: float = 0.0
    """The clock when it last looked."""
    hours: dict[int, tuple[int, int]] = {}
    """Billed bytes for work and for the idle link, by hour of age."""
    link_up: int = 0
    link_down: int = 0
    jobs: dict[int, dict[int, int]] = {}
    """Billed bytes for the work of each job but job 0, by hour of age."""
    born: float = 0.0
    """When its age was 0, by the last clock that was believable."""


class Meter:
    """A device's count of its own traffic."""

    def __init__(self, records: Records, now: float) -> None:
        self._records = records
        self.total = 0
        """Billed bytes since the agent started."""
        self.limits = _NO_LIMITS
        self._counts = records.get("meter", _Counts) or _Counts()
        # Time while the agent was down counts only between clocks that were believable.
        if min(now, (counts := self._counts).stamp) < _CREDIBLE_SINCE:
            counts.age, counts.stamp = max(counts.age, counts.born and now - counts.born), now

    def _advance(self, now: float) -> None:
        counts = self._counts
        counts.age += max(0.0, now - counts.stamp)
        counts.stamp = now
        if now >= _CREDIBLE_SINCE:
            counts.born = now - counts.age

    def age(self, now: float) -> float:
        self._advance(now)
        return self._counts.age

    def save(self, now: float) -> None:
        self._add(0, 0, now)

    def _add(self, work: int, idle: int, now: float) -> None:
        self._advance(now)
        self.total += work + idle
        hours, hour = self._counts.hours, int(self._counts.age // _HOUR)
        if hour not in hours:
            for old in [old for old in hours if old < hour - cost.SECONDS_A_MONTH // _HOUR]:
                del hours[old]
                for spent in self._counts.jobs.values():
                    spent.pop(old, None)
        before = hours.get(hour, (0, 0))
        hours[hour] = before[0] + work, before[1] + idle
        self._records.put("meter", self._counts)

    def message(self, topic: str, payload: bytes, now: float, job: int | None) -> None:
        """With no job, it is of the idle link."""
        billed = 0
        for size in payload_sizes(topic, len(payload), self.limits.packet):
            billed += cost.billed_publish(topic, size)
        self._add(0 if job is None else billed, billed if job is None else 0, now)
        if job:
            spent, hour = self._counts.jobs.setdefault(job, {}), int(self._counts.age // _HOUR)
            spent[hour] = spent.get(hour, 0) + billed
            self._records.put("meter", self._counts)

    def overhead(self, event: Overhead, now: float) -> None:
        self._counts.link_up += event.up
        self._counts.link_down += event.down
        self._add(0, event.billed, now)

    def must_hang_up(self, link: LinkSettings) -> bool:
        """Whether the pings that its path needs would take over half of its budget."""
        budget = (link.budget_mb or math.inf) * 1e6
        return bool(self.limits.keepalive) and self._idle_bytes(link, link.disconnect) > budget / 2

    def _idle_bytes(self, link: LinkSettings, disconnect: bool) -> int:
        keepalive = self.limits.keepalive or link.keepalive
        month = cost.idle_bytes_a_month(keepalive, link.heartbeat, disconnect)
        return month * link.period_seconds // cost.SECONDS_A_MONTH

    def room_in(self, link: LinkSettings, now: float) -> float:
        """Seconds until enough of the past has left the period for the budget to cover a call."""
        hours, start = self._counts.hours, self.age(now) - link.period_seconds
        recent = sorted(hour for hour in hours if hour >= start // _HOUR)
        billed = sum(sum(hours[hour]) for hour in recent)
        excess = billed + cost.billed_call() - (link.budget_mb or math.inf) * 1e6
        wait = 0.0
        for hour in recent:
            if excess <= 0:
                break
            excess, wait = excess - sum(hours[hour]), (hour + 1) * _HOUR - start
        return wait

    def usage(self, link: LinkSettings, now: float, job: int = 0, jobs: int = 1) -> Usage:
        """Each of so many `jobs` has an equal share of what the budget leaves for work."""
        self._advance(now)
        counts = self._counts
        first = (counts.age - link.period_seconds) // _HOUR
        work = idle = 0
        for hour, spent in counts.hours.items():
            if hour >= first:
                work, idle = work + spent[0], idle + spent[1]
        spare = None
        if link.budget_mb is not None:
            # The link goes on costing whether or not the device works, and a rollback is a call.
            at_rest = self._idle_bytes(link, link.disconnect or self.must_hang_up(link))
            ahead = at_rest * max(0.0, 1 - counts.age / link.period_seconds)
            owed = max(idle + ahead, at_rest) + cost.billed_call()
            by_job = {
                number: sum(billed for hour, billed in hours.items() if hour >= first)
                for number, hours in counts.jobs.items()
            }
            own = by_job.get(job, 0) if job else work - sum(by_job.values())
            room = link.budget_mb * 1e6 - owed
            spare = max(0, int(min(room - work, room / jobs - own)))
        return Usage(counts.link_up, counts.link_down, work + idle, spare)
