"""One of the aggregator's jobs as a gateway hosts it for its site.

It opens no round and makes no release of its own. Each piece of work that the gateway's agent asks
for is put to the site's devices, and their sum is its outcome.
"""

import math
import statistics
import zlib
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
from msgspec.structs import astuple, replace

from aggregator.fleet.roster import FleetView, refused_lately
from aggregator.jobs.contributions import is_kept
from aggregator.jobs.host import JobHost
from aggregator.jobs.live_quality import pooled, reports_on, unknown_classes
from aggregator.jobs.participants import Participant
from aggregator.jobs.polls import Poll
from aggregator.jobs.profiling import conventions_of, forget_summaries, read_summary
from aggregator.jobs.records import Progress
from aggregator.jobs.releases import ReleaseRecord, job_hash
from covey.algorithms import algorithm_of, kind_of
from covey.algorithms.algorithm import Change, SumAlgorithm
from covey.codec import Vector, apply_steps, from_bytes, to_bytes, weights_id
from covey.data.changes import sketch_of_version
from covey.events import Clock
from covey.faults import Code, Fault
from covey.job import Job
from covey.job.traffic import LinkSettings
from covey.operator_log import OperatorLog
from covey.plan import seeded_weights
from covey.privacy.strictness import stricter_keys
from covey.profile import Summary, pool
from covey.queries.kind import QueryAnswer, Sums
from covey.revision import RevisionStore
from covey.sketch import merged
from covey.state.records import Records
from covey.wire.answers import MOST_NAMES, Scores, Tally
from covey.wire.instructions import DataInstruction, Query, Score, Train, TrainShare, revisions_of
from edge_agent.jobs.models import FollowedPath, ModelStore
from edge_agent.jobs.work import (
    Failed,
    Install,
    Installed,
    Outcome,
    Personalise,
    Personalised,
    Survey,
    Surveyed,
    Watch,
    Watched,
    Work,
)

DEADLINE_SHARE = 0.8  # So that the site's answer is upstream before the poll closes there.
_LOOK_SECONDS = 0.25
_SURVEY_SECONDS_A_DEVICE = 0.001
_LEAST_SCORERS = 30  # The gate takes their sum to speak for the whole site.
_LATE = "late mean"
_NOBODY = Fault(Code.EMPTY_SITE)


@dataclass(frozen=True, slots=True)
class _Installing:
    work: Install
    before: ReleaseRecord | None
    until: float


def _is_amiss(member: Participant) -> bool:
    return member.device.silent or member.back_at == math.inf or bool(member.reported.stopped)


def for_site(job: Job) -> Job:
    """The limits of the uplink are not those of the site's own network."""
    train = replace(job.train, deadline=max(1.0, DEADLINE_SHARE * job.train.deadline), rounds=0)
    return replace(job, train=train, link=LinkSettings())


class SiteJob(JobHost):
    """`answer` takes each outcome to the gateway's agent."""

    def __init__(
        self,
        number: int,
        job: Job,
        fleet: FleetView,
        records: Records,
        clock: Clock,
        log: OperatorLog,
        answer: Callable[[Outcome], None],
    ) -> None:
        super().__init__(number, job, fleet, records, clock, log)
        self._answer, self._fleet = answer, fleet
        if not self.polls.last_id:
            # Instructions keep the ids that they come with, so the site's own must lie far away.
            self.polls.new_id(at_least=(1 << 45) + (zlib.crc32(fleet.id.encode()) >> 8 << 20))
        self._progress = records.get("progress", Progress) or Progress()
        # After a restart the poll goes on, and its result waits until the work is given again.
        self._poll = self.polls.resume("relayed")
        self._instruction: DataInstruction | None = None
        self._void, self._labels_id, self.keep = False, b"", b""
        self._installing: _Installing | None = None
        self._look_at = math.inf
        self._surveyed: tuple[object, float, Surveyed] | None = None
        self._sketch = records.get("sketch", bytes) or b""
        """It changes whenever the site has sums that the aggregator lacks."""

    @property
    def wake_at(self) -> float:
        relayed = self._poll.deadline if self._poll else self._clock.now
        return min(self._look_at, self.stats.wake_at, relayed if self._instruction else math.inf)

    @property
    def candidate_weights(self) -> bytes:
        return self.keep

    def save(self) -> None:
        super().save()
        self._records.put_if_changed("progress", self._progress)
        self._records.put_if_changed("sketch", self._sketch)

    def apply_settings(self, job: Job, notice: str = "applied the edited job") -> None:
        if stricter_keys(job, self.settings.job):
            self.stats.abandon()
            self.contributions.forget()
            self._records.delete(_LATE)
            if self._poll:
                self._abandon(self._poll)
        super().apply_settings(job, notice)

    def retire(self) -> None:
        """Ask the site no more. Work that is waited for fails."""
        self.stats.abandon()
        if self._poll:
            self._abandon(self._poll)
        self._void = self._instruction is not None

    def on_forgotten(self, address: str) -> str:
        super().on_forgotten(address)
        solved = algorithm_of(self.settings.job).keeps_answers
        until = ", until the aggregator next solves it" * solved
        return f"The weights of {self.name} keep what it gave{until}"

    def wait_for(self, reason: str) -> None:
        self._progress = replace(self._progress, waiting=reason)

    # What the gateway has been sent is kept where the site can be served from it.

    def copy_revisions(self, held: RevisionStore) -> None:
        revisions = self.revisions
        if held.graph != revisions.graph:
            self.retire()
            self.use_graph(held.graph)
        new = [name for name in held if name not in revisions]
        if not (new := new + [name for name in held.trunks if name not in revisions.trunks]):
            return
        for name in new:
            (revisions.add if name else revisions.begin)(held.content(name) or b"")
        released = (entry.revision for entry in self.releases.entries.values())
        asked = (name for poll in self.polls.by_id.values() for name in revisions_of(poll.subject))
        revisions.keep_only([*held, *released, *asked])
        if held.current and held.graph in new:
            forget_summaries(self._records)
            if (seeded := seeded_weights(held.current.plan)) is not None:
                self.history.begin(seeded, seeded=True)

    def copy_labels(self, held: ModelStore) -> None:
        if held.labels_id != self._labels_id:
            self._labels_id = held.labels_id
            self.labels.add(held.labels)
            self.reviews.add_everyone()

    def copy_path(self, path: FollowedPath, held: Collection[bytes]) -> None:
        """The very same steps go down, so every device holds the broadcast copy bit for bit."""
        weights = path.start
        parent = self.history.store(weights_id(weights), weights)
        for step in path.steps:
            weights = apply_steps(self.revisions.codec_of(path.graph), weights, [step])
            parent = self.history.extend(parent, step, weights)
            self.keep_weights([parent, *held])
        self.keep_weights(held)

    # The agent's work.

    def take(self, work: Work) -> Outcome | None:
        """Its outcome, unless that must wait for the site."""
        if isinstance(work, Survey):
            return self._recent_survey(work)
        if isinstance(work, Watch):
            reports = reports_on(
                (each.record for each in self.participants.enrolled()), {work.release}
            )
            return Watched(site=pooled([*reports.values()], self._clock.now), release=work.release)
        if isinstance(work, Personalise):  # Its devices each do that for themselves.
            return Personalised("")
        if isinstance(work, Install):
            self._begin_install(work)
            return None
        self._instruction = work.instruction
        if self._poll and self._poll.id != work.instruction.id:
            self._carry_over(self._poll)
        return None

    def _carry_over(self, poll: Poll) -> None:
        """Its round has closed without it, so its updates go with the next, as a residual does."""
        self.screening.screen([poll])
        if isinstance(round := poll.subject, Train) and poll.useful:
            late = self._merge(poll, round).delta
            self._records.put(_LATE, (self.revisions.graph, round.restart, to_bytes(late)))
        poll.close()
        self._poll = None

    def _late(self, round: Train) -> Vector | float:
        if (stored := self._records.get(_LATE, tuple[bytes | None, int, bytes])) is None:
            return 0.0
        self._records.delete(_LATE)
        graph, restart, late = stored
        still_applies = graph == self.revisions.graph and restart == round.restart
        return from_bytes(late) if still_applies else 0.0

    def _abandon(self, poll: Poll) -> None:
        if isinstance(poll.subject, Train):
            self.participants.count_discarded(poll.contributors())
        poll.close()
        self._poll = None

    def advance(self) -> bool:
        outcomes = [
            self._relay(),
            self._watch_install() if self._clock.now >= self._look_at else None,
        ]
        for outcome in filter(None, outcomes):
            self._answer(outcome)
        self.stats.advance()
        return any(outcomes)

    def _recent_survey(self, work: Survey) -> Surveyed:
        """A survey walks the whole site, so a large one repeats its last for a while."""
        terms, now = (work.job, work.revision, self.revisions.profiling), self._clock.now
        if self._surveyed is None or self._surveyed[0] != terms or now >= self._surveyed[1]:
            rest = _SURVEY_SECONDS_A_DEVICE * len(self.participants.by_address)
            self._surveyed = terms, now + rest * (rest > 1), self._survey(work)
        return self._surveyed[2]

    def _survey(self, work: Survey) -> Surveyed:
        ready, summary = list(self.participants.trainers()), None
        if self.revisions.profiling:
            ready = [each for each in ready if each.reported.setup.startswith(self.settings.id)]
            found = {each: s for each in ready if (s := read_summary(self._records, each))}
            ready = list(found)
            summary = (
                pool(list(found.values()), [each.device_count for each in ready]) if ready else None
            )
        elif ready:
            windows = [each.reported.windows or (0, 0) for each in ready]
            summary = Summary(sum(w[0] for w in windows), sum(w[1] for w in windows), (), ())
        elif self.contributions.unsolved:  # It must be asked, if only to say that none are left.
            summary = Summary(1, 0, (), ())
        behind = sum(each.device_count for each in ready)
        reason, usual = None if summary else _NOBODY, conventions_of(ready)
        if algorithm_of(work.job).keeps_answers and (
            self.contributions.unsolved or self.participants.trainers(with_news=True)
        ):
            self._sketch = sketch_of_version(round(1000 * self._clock.now))
        enrolled = self.participants.enrolled()
        amiss = sum(max(_is_amiss(x), x.reported.site_trouble) for x in enrolled)
        amiss += len(refused_lately(self._fleet.refused_at, self._clock.now))
        notices = (Fault(Code.SITE_TROUBLE, count=amiss),) if amiss else ()
        unknown = Counter(unknown_classes(each.record for each in enrolled)).most_common(MOST_NAMES)
        new_class = any(each.reported.new_class for each in enrolled)
        return Surveyed(
            work.job,
            summary,
            reason,
            (),
            notices,
            behind,
            usual,
            self._sketch,
            dict(unknown),
            new_class,
        )

    def _relay(self) -> Outcome | None:
        if (instruction := self._instruction) is None:
            return None
        if self._void:
            self._instruction, self._void = None, False
            return Failed(_NOBODY)
        poll = self._poll = self._poll or self._open(instruction)
        trains = isinstance(instruction, Train)
        if poll and not poll.over(self.settings.job.train.quorum if trains else 1.0):
            return None
        if poll:
            self.screening.screen([poll])
        if is_kept(instruction):
            outcome = self._sum_kept(poll, instruction)
        else:
            outcome = self._sum(poll) if poll and poll.useful else Failed(_NOBODY)
        if poll and trains:
            self.participants.had_turn(poll.answered, poll.id)
            if self._clock.now >= poll.deadline:
                self.participants.missed_turn(poll.waiting, poll.id)
        if poll:
            poll.close()
        self._instruction = self._poll = None
        return outcome

    def _open(self, instruction: DataInstruction) -> Poll | None:
        if self.gateway_objection:
            return None
        participants = self.participants
        most = self.settings.job.train.devices_per_round
        seconds = None
        if isinstance(instruction, TrainShare):
            most, instruction = instruction.devices, Train(*astuple(instruction)[:-1])
        if isinstance(instruction, Train):
            chosen = participants.choose(participants.trainers(), most, f"relay {instruction.id}")
        elif isinstance(instruction, Score):
            chosen = participants.sample(
                participants.scorers(), max(most, _LEAST_SCORERS), f"gate {instruction.id}"
            )
        elif is_kept(instruction):
            self.contributions.follow(instruction.revision)
            chosen = [each.address for each in participants.trainers(with_news=True)]
        else:
            by = self._clock.now + self.timing.patience
            chosen = [each.address for each in participants.members() if each.can_answer(by)]
            seconds = DEADLINE_SHARE * instruction.seconds or None
            instruction = replace(instruction, seconds=seconds or 0.0)
        return self.polls.open("relayed", instruction, chosen, seconds) if chosen else None

    def _sum_kept(self, poll: Poll | None, query: Query) -> Outcome:
        """Of all the site's devices, whether they were asked this time or not."""
        kind, revision = kind_of(query), self.revisions[query.revision]
        assert isinstance(kind, SumAlgorithm)
        kept = self.contributions.including(poll, query)
        left_out = kind.screen(kept, revision, self.settings.job)
        self.participants.leave_out(left_out)
        self.contributions.on_solved()
        if not (used := [read for address, read in kept.items() if address not in left_out]):
            return Failed(_NOBODY)
        total = np.asarray(sum(read() for read in used))
        return QueryAnswer(kind.pack(total, query, revision), self._sketch or sketch_of_version(0))

    def _sum(self, poll: Poll) -> Outcome:
        subject, stages = poll.subject, self.polls.stages
        if isinstance(subject, Score):
            return _added([each.scores for each in stages.scores(poll)])
        if isinstance(subject, Query):
            kind = kind_of(subject)
            assert isinstance(kind, Sums)  # A gateway never offers to upload windows.
            total = np.asarray(sum(stages.sums(poll)))
            return QueryAnswer(kind.pack(total, subject, self.revisions[subject.revision]))
        return self._merge(poll, subject)

    def _merge(self, poll: Poll, round: Train) -> Change:
        merged = self.polls.stages.merge([poll], round.round - 1)
        mean = merged.mean
        self.participants.count_doubts(merged.doubts)
        self.journal.count(self._progress, round.round, mean.loss, poll.contributors(), poll.asked)
        self._progress = replace(self._progress, round=round.round, loss=mean.loss)
        return Change(mean.delta + self._late(round), mean.examples, mean.loss or 0.0)

    def _begin_install(self, work: Install) -> None:
        release, now = work.release, self._clock.now
        before, entry = self.releases.live, self.releases.entries.get(release.number)
        if release.number and (entry is None or entry.release != release):
            entry = ReleaseRecord(
                serial=release.number,
                round=self._progress.round,
                weights=release.weights,
                job_hash=job_hash(self.settings.job),
                contributors=[],
                created=now,
                revision=release.revision,
                release=release,
                metadata=release.metadata,
            )
            self.releases.add(entry, self.revisions[release.revision].profile.classes)
        if entry is not before:
            self._serve(entry, "the aggregator took it back")
        self._installing, self._look_at = _Installing(work, before, now + self.timing.patience), now

    def _serve(self, entry: ReleaseRecord | None, reason: str) -> None:
        self.releases.make_live(entry, reason, self.log)
        self.releases.prune(self.settings.job.release.keep)
        self.reviews.add_everyone()

    def _watch_install(self) -> Installed | None:
        """The site has the release once its devices do, and refuses it if most of them do."""
        assert self._installing is not None
        installing, now = self._installing, self._clock.now
        release = installing.work.release
        present = [each for each in self.participants.members() if each.device.reachable(now)]
        if release.number:
            present = [x for x in present if x.can_run(self.revisions[release.revision])]
        refusals = [
            (p.name, p.reported.refused[1])
            for p in present
            if p.reported.refused and p.refuses(release.number)
        ]
        serving = sum(each.reported.release == release.number for each in present)
        if len(refusals) + serving < len(present) and now < installing.until:
            self._look_at = now + _LOOK_SECONDS
            return None
        self._installing, self._look_at = None, math.inf
        if 2 * len(refusals) <= len(present):
            return Installed(release)
        fault = "most of its site refused it; {} says: {}".format(*min(refusals))
        self._serve(installing.before, fault)
        return Installed(release, Fault(Code.SITE_REFUSED, detail=fault))


def _added(scores: list[Scores]) -> Scores:
    def counts(parts: list[tuple[int, ...]]) -> tuple[int, ...]:
        return tuple(map(sum, zip(*parts, strict=True)))

    def tally(parts: list[Tally]) -> Tally:
        hits, said = [each.hits for each in parts], [each.said for each in parts]
        return Tally(sum(each.loss for each in parts), counts(hits), counts(said))

    rivals = [each.rival for each in scores if each.rival]
    fits = [each.fit[0] / each.fit[1] for each in scores if each.fit and each.fit[1] > 0]
    sketches = [each.sketch or {} for each in scores]
    return Scores(
        scores[0].id,
        counts([each.windows for each in scores]),
        sum(each.baseline for each in scores),
        tally([each.candidate for each in scores]),
        tally(rivals) if rivals else None,
        merged(sketches) if all(sketches) else None,
        (statistics.median(fits), 1.0) if fits else None,
        (sum(each.spread[0] for each in scores), sum(each.spread[1] for each in scores)),
        tuple(map(sum, zip(*(each.squares for each in scores), strict=False))),
    )
