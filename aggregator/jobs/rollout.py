"""From candidate to live release, one candidate at a time, while training goes on.

scoring → rejected
    ↓
  held (for approval) → canary: install, soak, check, for each stage → live
                           ↓
                      rolled back
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import msgspec
import numpy as np

from aggregator.fleet.hosted import Reviews
from aggregator.jobs.canaries import (
    CanaryWatch,
    default_soak,
    failure,
    reason_to_roll_back,
    recruit,
    went_silent,
)
from aggregator.jobs.gate import Evaluation, harm
from aggregator.jobs.history import History
from aggregator.jobs.participants import Participant, Participants
from aggregator.jobs.polls import Poll, Polls
from aggregator.jobs.records import Participation, Phase, Progress, RolloutState
from aggregator.jobs.releases import ReleaseRecord, ReleaseStore, job_hash
from aggregator.jobs.settings import JobSettings
from covey.algorithms import algorithm_of
from covey.codec import weights_id
from covey.errors import InputError
from covey.events import Clock
from covey.job.traits import Trait
from covey.operator_log import OperatorLog
from covey.revision import RevisionStore
from covey.state.records import Records

_RETRIES = 3
_LOOK_SECONDS = 0.05
_NO_WEIGHTS = np.zeros(0, np.float32)


@dataclass(eq=False)
class Rollout:
    """The state machine of the candidate that is on its way."""

    _settings: JobSettings
    _participants: Participants
    _polls: Polls
    _revisions: RevisionStore
    _history: History
    _releases: ReleaseStore
    _reviews: Reviews
    _records: Records
    _clock: Clock
    _log: OperatorLog

    def __post_init__(self) -> None:
        self.state = self._records.get("rollout", RolloutState) or RolloutState()
        self._gate = Evaluation(
            self._settings,
            self._participants,
            self._polls,
            self._revisions,
            self._releases,
            self._log,
        )
        self._canaries = set(self.state.canaries)
        self._missed = {
            each for each in self.state.missed if not self._participants[each].device.revoked
        }
        self._watched: CanaryWatch | None = None
        self._saved: tuple[object, ...] = ()
        self._look_at = self._clock.now
        self.restart_clock()

    @property
    def poll(self) -> Poll | None:
        return self._gate.poll

    @property
    def current(self) -> ReleaseRecord | None:
        return self._releases.entries.get(self.state.current)

    @property
    def wake_at(self) -> float:
        if not self.state.current or self.state.phase == "held":
            return math.inf
        return self.poll.deadline if self.poll else min(self._look_at, self.state.until)

    def is_canary(self, address: str) -> bool:
        return address in self._canaries

    def is_due(self, round: int, *, ended: bool = False) -> bool:
        job, last = self._settings.job, self.state.last_round
        final = ended or 0 < self._settings.last_round <= round
        crossed = round // job.release.every > last // job.release.every
        return round > last and (final or crossed or self.state.due_again) and not self.state.pinned

    def save(self) -> None:
        if (fields := msgspec.structs.astuple(self.state)) != self._saved:
            self._saved = fields
            self._records.put("rollout", self.state)

    # What the devices and the link do.

    def give_time(self, address: str) -> None:
        """It is only now told of its release. A second to spare saves a write for each canary."""
        until = self._clock.now + self._settings.job.train.deadline
        if self.state.phase == "install" and address in self._canaries and self.state.until < until:
            self.state.until = until + 1

    def restart_clock(self) -> None:
        now, job, state = self._clock.now, self._settings.job, self.state
        self._watched = None
        if state.phase == "install":
            state.until = now + job.train.deadline
        self.shorten_soak()

    def shorten_soak(self) -> None:
        """So that a lower `release.soak` applies to the stage that is under way."""
        if self.state.phase == "soak" and self.current:
            self.state.until = min(self.state.until, self._clock.now + self._soak(self.current))

    def reconsider(self, participant: Participant) -> None:
        """Once all the missed canaries speak, it was their links that failed, not the release."""
        state = self.state
        self._look_at = min(self._look_at, self._clock.now + _LOOK_SECONDS)
        if self._watched and participant.address in self._canaries:
            self._watched.reconsider(participant)
        if (
            state.wants_scorers
            and state.retries < _RETRIES
            and participant.can_score(self._clock.now)
        ):
            scorers = self._participants.device_count(self._participants.scorers())
            if scorers >= state.wants_scorers:
                state.wants_scorers, state.retries = 0, state.retries + 1
                self.reopen()
        if state.missed and not went_silent(participant):
            self._missed.discard(participant.address)
            if not self._missed:
                state.missed = ()
                if state.retries < _RETRIES:
                    state.retries += 1
                    self.reopen()

    # What an operator does.

    def reopen(self) -> None:
        """The newest candidate was dropped through no fault of its own, so one is due again."""
        self.state.last_round -= 1
        self.state.due_again = True

    def skip_to(self, round: int) -> None:
        """No candidate is due until a later round."""
        self.state.last_round, self.state.due_again = round, False

    def forgive(self) -> None:
        """The candidates that have lost so far no longer count against `train.patience`."""
        self.state.losses = 0

    def pin(self, pinned: bool) -> None:
        self.state.pinned = pinned

    def approve(self) -> ReleaseRecord:
        entry = self.current
        if entry is None or self.state.phase != "held":
            raise InputError("no release waits for approval", "`covey releases` shows each one.")
        self._start(entry)
        return entry

    def try_out(self, entry: ReleaseRecord, overruled: str) -> None:
        """Send a release to the canaries, in place of any other that is on its way."""
        if self.current is not entry:
            self.withdraw(overruled)
        self.state.current, self.state.missed = entry.serial, ()
        self._start(entry)

    def withdraw(self, reason: str) -> None:
        """Drop the candidate that is on its way, if there is one."""
        if current := self.current:
            self._end(current, "rolled back" if current.release else "rejected", reason)

    def go_live(self, entry: ReleaseRecord | None, overruled: str = "") -> None:
        """`overruled` says why, if an operator chose it."""
        if self.current is not entry:
            self.withdraw(overruled)
        self._releases.make_live(entry, overruled, self._log)
        self.state.missed = ()
        self._clear()
        self._reviews.add_everyone()

    # A candidate's way.

    def _is_in(self, record: Participation, cohort: str) -> bool:
        """Whether a device's data has gone into the next candidate."""
        if cohort:
            return bool(record.merged)
        if algorithm_of(self._settings.job).keeps_answers:
            return record.contributed and not record.left_out
        return record.last_merged > self.state.last_round

    def propose(self, round: int, trained: Progress) -> None:
        """`round` is the fleet's, also for a cohort's model."""
        state, cohort, newest = self.state, trained.cohort, self._releases.newest
        contributors = sorted(
            each.name
            for each in self._participants.members(cohort)
            if self._is_in(each.record, cohort)
        )
        if newest is None or newest.round != round:
            state.retries = 0
        if not cohort:
            self.skip_to(round)
        entry = ReleaseRecord(
            serial=self._releases.catalogue.serials + 1,
            round=round,
            weights=trained.head,
            job_hash=job_hash(self._settings.job),
            contributors=contributors,
            created=self._clock.now,
            revision=trained.revision,
            cohort=cohort,
            revision_number=trained.revision_number,
        )
        self._submit(entry)

    def propose_model(self, round: int, revision: bytes, number: int, file: str) -> ReleaseRecord:
        """A finished model, in place of any candidate that is on its way."""
        if (current := self.current) and not (current.cohort or current.proposed):
            self.reopen()
        self.withdraw(f"an operator proposed {file}")
        entry = ReleaseRecord(
            serial=self._releases.catalogue.serials + 1,
            round=round,
            weights=self._history.store(weights_id(_NO_WEIGHTS), _NO_WEIGHTS),
            job_hash=job_hash(self._settings.job),
            contributors=[],
            created=self._clock.now,
            revision=revision,
            revision_number=number,
            proposed=file,
            reserved=self._releases.next_number(),
        )
        self._submit(entry)
        return entry

    def _submit(self, entry: ReleaseRecord) -> None:
        state = self.state
        state.current, state.missed, state.wants_scorers = entry.serial, (), 0
        state.since = state.since or self._clock.now
        self._releases.add(entry, self._revisions[entry.revision].profile.classes)
        self._enter("gate")

    def advance(self) -> None:
        now = self._clock.now
        while (entry := self.current) and (self.poll.over() if self.poll else now >= self.wake_at):
            self._look_at = math.inf
            match self.state.phase:
                case "gate":
                    self._judge(entry)
                case "install" | "soak":
                    self._watch(entry)
                case "check":
                    self._check(entry)

    def _enter(self, phase: Phase, seconds: float = math.inf) -> None:
        self.state.phase, self.state.tries, self._watched = phase, 0, None
        self.state.until, self._look_at = self._clock.now + seconds, self._clock.now
        if self._settings.job.link.disconnect:
            self._reviews.add_everyone()

    def _judge(self, entry: ReleaseRecord) -> None:
        objection = self._gate.verdict(entry, self.state.tries)
        self.state.tries += self.poll is not None
        if objection is not None and entry.evidence and not (entry.cohort or entry.proposed):
            self.state.wants_scorers = self._gate.wants_scorers
            self.state.losses = self.state.losses + 1 if objection else 0
        if objection:
            self._end(entry, "rejected", objection)
        elif objection is not None:
            self._pass(entry)

    def _pass(self, entry: ReleaseRecord) -> None:
        render = partial(
            self._revisions[entry.revision].render, self._history.weights(entry.weights)
        )
        stated = {} if entry.proposed else self._polls.stages.release_metadata()
        self._releases.issue(entry, stated, render)
        # Without exact sums the gate is a noisy vote, which a far worse model can win.
        voted = Trait.EXACT_SUMS in self._polls.stages.hides
        if self._settings.job.release.approval or (entry.proposed and voted):
            self._releases.mark(entry, "held", "it waits for `covey approve`")
            self._log.notice(
                f"release {entry.number} passed the gate, and waits for `covey approve`"
            )
            self._enter("held")
        else:
            self._start(entry)

    def _start(self, entry: ReleaseRecord) -> None:
        self._releases.mark(entry, "canary")
        self.state.stage = 0
        self._widen(entry)

    def _widen(self, entry: ReleaseRecord) -> None:
        """Give the release to the first remaining stage that adds a canary, or to all."""
        job, state = self._settings.job, self.state
        by = self._clock.now + self._settings.timing.patience
        stages = job.release.stages if self._polls.halves.is_served(entry.revision) else ()
        for share in stages[state.stage :]:
            revision = self._revisions[entry.revision]
            added = recruit(self._participants, self._canaries, share, entry, revision, by)
            if added == [] or (added is None and entry.cohort):
                state.stage += 1
                continue
            self._enter("install", job.train.deadline)
            if added is None:
                self._look_at = math.inf  # Until some device is there to try it on.
            else:
                state.canaries += tuple(added)
                # With no release to compare, nothing shows that this one is the cause.
                state.stopped_before += tuple(
                    each.address
                    for each in map(self._participants.__getitem__, added)
                    if each.reported.stopped or not each.reported.release
                )
                self._canaries.update(added)
                self._reviews.add(added)
            return
        self.go_live(entry)

    def _soak(self, entry: ReleaseRecord) -> float:
        if (soak := self._settings.job.release.soak) is not None:
            return soak
        now, state = self._clock.now, self.state
        fleet = sum(not each.device.revoked for each in self._participants.members(entry.cohort))
        return default_soak(max(0.0, now - (state.since or now)), fleet - len(state.canaries))

    def _group(self) -> list[Participant]:
        return [self._participants[address] for address in self.state.canaries]

    def _undecided(self, entry: ReleaseRecord) -> bool:
        state = self.state
        if self._watched is None:
            self._watched = CanaryWatch(
                self._group(), entry.number, state.until, set(state.stopped_before)
            )
        bearable = len(self._watched.lost) <= self._settings.job.release.margin * len(
            state.canaries
        )
        waits = state.phase == "soak" or bool(self._watched.awaited)
        return bearable and waits and self._clock.now < state.until

    def _watch(self, entry: ReleaseRecord) -> None:
        if self._undecided(entry):
            return
        state, now, number, group = self.state, self._clock.now, entry.number, self._group()
        overdue, installing = now >= state.until, state.phase == "install"
        expected = [each for each in group if each.present(state.until if installing else now)]
        lagging = [c for c in expected if c.reported.release != number and not c.refuses(number)]
        serving = [each.address for each in group if each.reported.release == number]
        if self._lost(entry, lagging if overdue else []):
            return
        if installing and (overdue or not lagging):
            if serving:
                self._enter("soak", self._soak(entry))
            else:  # Each was stopped, or is out of budget.
                self._widen(entry)
        elif overdue and Trait.EACH_ANSWER in self._polls.stages.hides:
            # The canaries' scores, taken from the gate's, would show those of the other devices.
            state.stage += 1
            self._widen(entry)
        elif overdue:
            self._enter("check")
            self._gate.ask(entry, serving)

    def _lost(self, entry: ReleaseRecord, late: list[Participant]) -> bool:
        group, margin = self._group(), self._settings.job.release.margin
        excused = set(self.state.stopped_before)
        failures = {c.name: text for c in group if (text := failure(c, entry.number, excused))}
        if reason := reason_to_roll_back(group, late, failures, margin):
            if not (entry.cohort or entry.proposed or failures):
                self._missed = {c.address for c in (*late, *(c for c in group if c.device.silent))}
                self.state.missed = tuple(sorted(self._missed))
            self._end(entry, "rolled back", reason)
        return bool(reason)

    def _check(self, entry: ReleaseRecord) -> None:
        assert self.poll is not None
        settings = self._settings.job.release
        late = [self._participants[address] for address in self.poll.waiting]
        scores, _ = self._gate.close()
        if self._lost(entry, late):
            return
        if scores and settings.rule != "always" and (worse := harm(scores, settings.margin)):
            self._end(entry, "rolled back", f"its canaries did worse: {worse}")
        else:
            self.state.stage += 1
            self._widen(entry)

    def _end(
        self, entry: ReleaseRecord, state: Literal["rejected", "rolled back"], reason: str
    ) -> None:
        self._releases.mark(entry, state, reason)
        self._log.notice(f"{entry.title} was {state}: {reason}", warning=state != "rejected")
        self._clear()

    def _clear(self) -> None:
        self._gate.close()
        if self._settings.job.link.disconnect:
            self._reviews.add_everyone()
        else:
            self._reviews.add(self.state.canaries)
        self.state.current, self.state.canaries, self._canaries = 0, (), set()
        self.state.stopped_before = ()
        if 0 < self._settings.last_round <= self.state.last_round:
            self.state.since = 0.0  # More rounds would be a new run, however much later.
        self._releases.prune(self._settings.job.release.keep)
