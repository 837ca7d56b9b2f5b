"""From candidate to live release, one candidate at a time, while training goes on.

scoring → rejected
    ↓
  held (for approval) → canary: install, soak, check, for each stage → live
                           ↓
                      rolled back
"""

import hashlib
import math
from typing import Literal

import msgspec

from aggregator.context import Context
from aggregator.devices.poll import Poll
from aggregator.devices.roster import Device
from aggregator.privacy.ledger import release_metadata
from aggregator.releases import canaries, gate
from aggregator.releases.catalogue import Catalogue, Entry, job_hash
from aggregator.releases.jury import Jury
from aggregator.stored import Phase, Pipeline
from covey.errors import InputError
from covey.wire.messages import Release

_RETRIES = 3
_LOOK_SECONDS = 0.05


class Rollout:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.catalogue = Catalogue(context.records)
        self.pipeline = context.records.get("pipeline", Pipeline) or Pipeline()
        self._jury = Jury(context, self.pipeline)
        self._canaries = set(self.pipeline.canaries)
        self._missed = {a for a in self.pipeline.missed if not context.roster.devices[a].revoked}
        self._watched: canaries.Watch | None = None
        self._saved: tuple[object, ...] = ()
        self._look_at = context.now
        self.restart_clock()

    @property
    def poll(self) -> Poll | None:
        return self._jury.poll

    @property
    def live(self) -> Entry | None:
        return self.catalogue.entries.get(self.pipeline.live)

    @property
    def current(self) -> Entry | None:
        return self.catalogue.entries.get(self.pipeline.current)

    @property
    def wake_at(self) -> float:
        if not self.pipeline.current or self.pipeline.phase == "held":
            return math.inf
        return self.poll.deadline if self.poll else min(self._look_at, self.pipeline.until)

    def save(self) -> None:
        if (fields := msgspec.structs.astuple(self.pipeline)) != self._saved:
            self._saved = fields
            self._context.records.put("pipeline", self.pipeline)

    def give_time(self, device: Device) -> None:
        """It is only now told of its release. A second to spare saves a write for each canary."""
        until = self._context.now + self._context.job.train.deadline
        installing = self.pipeline.phase == "install" and device.address in self._canaries
        if installing and self.pipeline.until < until:
            self.pipeline.until = until + 1

    def restart_clock(self) -> None:
        now, job, pipeline = self._context.now, self._context.job, self.pipeline
        self._watched = None
        if pipeline.phase == "install":
            pipeline.until = now + job.train.deadline
        elif pipeline.phase == "soak":
            pipeline.until = min(pipeline.until, now + job.release.soak)

    def look_soon(self) -> None:
        self._look_at = min(self._look_at, self._context.now + _LOOK_SECONDS)

    def release_for(self, device: Device) -> Release | None:
        pipeline, entries = self.pipeline, self.catalogue.entries
        own = pipeline.cohorts and pipeline.cohorts.get(self._context.cohort_of(device))
        canary = device.address in self._canaries
        entry = entries.get(pipeline.current if canary else own or pipeline.live)
        return entry.release if entry else None

    def is_due(self, round: int) -> bool:
        job, last = self._context.job, self.pipeline.last_round
        final = 0 < job.train.rounds <= round
        crossed = round // job.release.every > last // job.release.every
        due = final or crossed or self.pipeline.due_again
        return round > last and due and not self.pipeline.pinned

    def reconsider(self, device: Device) -> None:
        """Once all the missed canaries speak, it was their links that failed, not the release."""
        pipeline = self.pipeline
        if self._watched and device.address in self._canaries:
            self._watched.reconsider(device)
        if pipeline.missed and (device.revoked or not device.silent):
            self._missed.discard(device.address)
            if not self._missed:
                pipeline.missed = ()
                if pipeline.retries < _RETRIES:
                    pipeline.retries += 1
                    self.reopen()

    def reopen(self) -> None:
        """The newest candidate was dropped through no fault of its own, so one is due again."""
        self.pipeline.last_round -= 1
        self.pipeline.due_again = True

    def propose(self, round: int, weights: bytes, cohort: str = "") -> None:
        context, pipeline = self._context, self.pipeline
        contributors = sorted(
            each.name
            for each in context.members(cohort)
            if (each.merged if cohort else each.last_round > pipeline.last_round)
        )
        newest = self.catalogue.entries.get(pipeline.serials)
        if newest is None or newest.round != round:
            pipeline.retries = 0
        pipeline.serials, pipeline.missed = pipeline.serials + 1, ()
        pipeline.current = pipeline.serials
        if not cohort:
            pipeline.last_round, pipeline.due_again = round, False
        lineage = job_hash(context.job), contributors, context.now
        self.catalogue.save(Entry(pipeline.current, round, weights, *lineage, cohort=cohort))
        self._enter("gate")

    def _enter(self, phase: Phase, seconds: float = math.inf) -> None:
        self.pipeline.phase, self.pipeline.tries, self._watched = phase, 0, None
        self.pipeline.until, self._look_at = self._context.now + seconds, self._context.now
        if self._context.job.link.disconnect:
            self._context.review()

    def advance(self) -> None:
        now = self._context.now
        while (entry := self.current) and (self.poll.over() if self.poll else now >= self.wake_at):
            self._look_at = math.inf
            match self.pipeline.phase:
                case "gate":
                    self._gate(entry)
                case "install" | "soak":
                    self._watch(entry)
                case "check":
                    self._check(entry)

    def _gate(self, entry: Entry) -> None:
        objection = self._jury.verdict(entry, self.live)
        if objection:
            self._end(entry, "rejected", objection)
        elif objection is not None:
            self._pass(entry)

    def _pass(self, entry: Entry) -> None:
        context = self._context
        assert context.kit is not None
        entry.metadata = entry.metadata | release_metadata(context)
        self.pipeline.numbers += 1
        number = self.pipeline.numbers
        model = context.kit.render(context.history.weights(entry.weights), number, entry.metadata)
        entry.release = Release(
            number, entry.weights, hashlib.sha256(model).digest(), entry.metadata
        )
        if context.job.release.approval:
            self.catalogue.mark(entry, "held", "it waits for `covey approve`")
            context.notice(f"release {number} passed the gate, and waits for `covey approve`")
            self._enter("held")
        else:
            self._start(entry)

    def _start(self, entry: Entry) -> None:
        self.catalogue.mark(entry, "canary")
        self.pipeline.stage = 0
        self._widen(entry)

    def _widen(self, entry: Entry) -> None:
        """Give the release to the first remaining stage that adds a canary, or to all."""
        context, pipeline = self._context, self.pipeline
        for share in context.job.release.stages[pipeline.stage :]:
            added = canaries.recruit(context, self._canaries, share, entry)
            if added == [] or (added is None and entry.cohort):
                pipeline.stage += 1
                continue
            self._enter("install", context.job.train.deadline)
            if added is None:
                self._look_at = math.inf  # Until some device is there to try it on.
            else:
                pipeline.canaries += tuple(added)
                self._canaries.update(added)
                context.review(added)
            return
        self.go_live(entry)

    def _group(self) -> list[Device]:
        return [self._context.roster.devices[address] for address in self.pipeline.canaries]

    def _undecided(self, entry: Entry) -> bool:
        context, pipeline = self._context, self.pipeline
        if self._watched is None:
            self._watched = canaries.Watch(self._group(), entry.number, pipeline.until)
        bearable = len(self._watched.lost) <= context.job.release.margin * len(pipeline.canaries)
        waits = pipeline.phase == "soak" or bool(self._watched.awaited)
        return bearable and waits and context.now < pipeline.until

    def _watch(self, entry: Entry) -> None:
        if self._undecided(entry):
            return
        context, pipeline, number, group = self._context, self.pipeline, entry.number, self._group()
        overdue, installing = context.now >= pipeline.until, pipeline.phase == "install"
        expected = canaries.present(group, pipeline.until if installing else context.now)
        lagging = [each for each in expected if each.release != number and not each.refuses(number)]
        serving = [each.address for each in group if each.release == number]
        if self._lost(entry, lagging if overdue else []):
            return
        if installing and (overdue or not lagging):
            if serving:
                self._enter("soak", context.job.release.soak)
            else:  # Each was stopped, or is out of budget.
                self._widen(entry)
        elif overdue and context.job.privacy.on:
            # The canaries' scores, taken from the gate's, would show those of the other devices.
            pipeline.stage += 1
            self._widen(entry)
        elif overdue:
            self._enter("check")
            self._jury.ask(entry, self.live, serving)

    def _lost(self, entry: Entry, late: list[Device]) -> bool:
        context, group = self._context, self._group()
        if reason := canaries.losses(group, late, entry.number, context.job.release.margin):
            if not entry.cohort and not any(each.refuses(entry.number) for each in group):
                self._missed = {d.address for d in (*late, *(d for d in group if d.silent))}
                self.pipeline.missed = tuple(sorted(self._missed))
            self._end(entry, "rolled back", reason)
        return bool(reason)

    def _check(self, entry: Entry) -> None:
        assert self.poll is not None
        settings = self._context.job.release
        late = [self._context.roster.devices[address] for address in self.poll.waiting]
        ballots = self._jury.ballots()
        if self._lost(entry, late):
            return
        if ballots and settings.rule != "always" and (worse := gate.harm(ballots, settings.margin)):
            self._end(entry, "rolled back", f"its canaries did worse: {worse}")
        else:
            self.pipeline.stage += 1
            self._widen(entry)

    def _end(self, entry: Entry, state: Literal["rejected", "rolled back"], reason: str) -> None:
        self.catalogue.mark(entry, state, reason)
        self._context.notice(f"{entry.title} was {state}: {reason}", warning=state != "rejected")
        self._clear()

    def _clear(self) -> None:
        self._jury.ballots()
        self._context.review(None if self._context.job.link.disconnect else self.pipeline.canaries)
        self.pipeline.current, self.pipeline.canaries, self._canaries = 0, (), set()
        self.catalogue.prune(self._context.job.release.keep)

    def withdraw(self, reason: str) -> None:
        """Drop the candidate that is on its way, if there is one."""
        if current := self.current:
            self._end(current, "rolled back" if current.release else "rejected", reason)

    def go_live(self, entry: Entry | None, overruled: str = "") -> None:
        """`overruled` says why, if an operator chose it: newer releases are then rolled back."""
        if self.current is not entry:
            self.withdraw(overruled)
        pipeline, cohort = self.pipeline, entry.cohort if entry else ""
        # The cohorts' models were made from the fleet's, and go with it.
        replaced = (
            [pipeline.cohorts.get(cohort, 0)]
            if cohort
            else [pipeline.live, *pipeline.cohorts.values()]
        )
        for live in filter(None, map(self.catalogue.entries.get, replaced)):
            older = entry is None or entry.serial < live.serial
            self.catalogue.mark(
                live, "rolled back" if older else "superseded", overruled if older else ""
            )
        if entry and cohort:
            pipeline.cohorts = pipeline.cohorts | {cohort: entry.serial}
        else:
            pipeline.live, pipeline.cohorts = entry.serial if entry else 0, {}
            pipeline.overruled = bool(overruled)
        pipeline.missed = ()
        if entry:
            self.catalogue.mark(entry, "live")
            self._context.notice(f"{entry.title} is live (round {entry.round})")
        self._clear()
        self._context.review()

    def approve(self) -> Entry:
        entry = self.current
        if entry is None or self.pipeline.phase != "held":
            raise InputError("no release waits for approval", "`covey releases` shows each one.")
        self._start(entry)
        return entry
