"""The jobs that a device holds: it takes on each that an order names, and drops it when told."""

import math
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from covey.events import Connected, Disconnected, FromSite, Notice, Publish, ToSite
from covey.job.traffic import LinkSettings
from covey.state.records import Records
from covey.wire.messages import Order
from edge_agent.jobs.models import FollowedPath
from edge_agent.jobs.run import DeviceJobRun
from edge_agent.jobs.talk import TalkEffect
from edge_agent.jobs.work import Dropped, ForJob, Hold, JobEvent, Work

JobEffect = TalkEffect | Work | FollowedPath | Dropped
_LINK = LinkSettings()


def job_records(records: Records, number: int) -> Records:
    return records.within(f"job/{number}/")


def stored_jobs(records: Records) -> list[int]:
    return sorted({int(key.split("/")[1]) for key in records.names("job/")})


class HeldJobs:
    """Each job has its own records, and knows nothing of the others."""

    def __init__(self, records: Records, make: Callable[[int, Records], DeviceJobRun]) -> None:
        self._records, self._make = records, make
        self.runs = {n: make(n, job_records(records, n)) for n in stored_jobs(records) or [0]}
        """With none, there is an empty job 0 to say hello for."""
        self._ordered: set[int] = set()
        self._leaving: set[int] = set()
        """Those to drop once their work has ended, so that no outcome finds another run."""
        self._standing: dict[str, Hold | FromSite] = {}
        """What a job that comes later must be told too."""
        self._effects: list[JobEffect] = []
        self._dropped: list[Dropped] = []

    @property
    def link(self) -> LinkSettings:
        """The aggregator gives every job the same."""
        for run in self.runs.values():
            if run.models.job:
                return run.models.job.link
        return _LINK

    @property
    def sharing(self) -> int:
        return max(1, sum([not run.refused for run in self.runs.values()]))

    @property
    def wake_at(self) -> float:
        at = math.inf
        for number, run in self.runs.items():
            if number not in self._leaving:
                at = min(at, run.wake_at)
        return at

    @property
    def has_peers(self) -> bool:
        return any(run.models.has_peers for run in self.runs.values())

    def take_wish_to_call(self) -> bool:
        """Whether some job wants to know if the aggregator is still there."""
        wishing = [run.talk for run in self.runs.values() if run.talk.wants_hello]
        for talk in wishing:
            talk.wants_hello = False
        return bool(wishing)

    def on_order(self, order: Order) -> None:
        if order.drop:
            self._leaving |= {order.job} & self.runs.keys()
            return
        if order.job not in self.runs:
            if 0 in self.runs and not (0 in self._ordered or self.runs[0].models.job):
                del self.runs[0]
            self._add(order.job)
        self._ordered.add(order.job)
        self._leaving.discard(order.job)
        self.runs[order.job].on_order(order)

    def _add(self, number: int) -> None:
        run = self._make(number, job_records(self._records, number))
        self.runs = dict(sorted({**self.runs, number: run}.items()))
        for event in self._standing.values():
            run.take(event, 0.0)

    def on_connected(self) -> None:
        for run in self.runs.values():
            run.on_connected()

    def take(self, event: JobEvent | ForJob, now: float) -> None:
        if isinstance(event, ForJob):
            if run := self.runs.get(event.owner):
                run.take(event.event, now)
            return
        if isinstance(event, Hold):
            self._standing[event.source] = event
        elif isinstance(event, FromSite) and isinstance(event.event, Connected | Disconnected):
            self._standing["site"] = event
        for run in self.runs.values():
            run.take(event, now)

    def advance(self, now: float, is_fetching: Callable[[int], bool]) -> None:
        for number, run in [*self.runs.items()]:
            if number not in self._leaving:
                run.advance(now, fetching=is_fetching(number))
            if effects := run.drain():
                self._effects += self._owned(effects, number, run)
            if number in self._leaving and not run.at_work:
                self._drop(number)

    def _owned(
        self, effects: list[Work | FollowedPath | TalkEffect], number: int, run: DeviceJobRun
    ) -> Iterator[JobEffect]:
        for effect in effects:
            if isinstance(effect, Notice):
                named = run.models.job and len(self.runs) > 1 and f"{run.models.job.name}: "
                yield Notice(f"{named or ''}{effect.text}", effect.warning)
            elif isinstance(effect, Publish | ToSite):
                yield effect
            elif isinstance(effect, FollowedPath):
                yield FollowedPath(effect.graph, effect.start, effect.steps, number)
            else:
                yield replace(effect, owner=number)

    def _drop(self, number: int) -> None:
        if job := self.runs.pop(number).models.job:
            self._effects.append(Notice(f"{job.name} is retired, or no longer for this device"))
        job_records(self._records, number).delete_all()
        self._dropped.append(Dropped(number))
        self._leaving.discard(number)
        self._ordered.discard(number)
        if not self.runs:
            self._add(0)

    def drain_dropped(self) -> list[Dropped]:
        dropped, self._dropped = self._dropped, []
        return dropped

    def drain(self) -> list[JobEffect]:
        effects, self._effects = self._effects, []
        return effects
