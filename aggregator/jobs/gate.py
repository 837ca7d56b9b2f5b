"""The gate: devices score a candidate on their held-out windows, and it ships only if it wins.

Each rule returns its objection, or nothing.
"""

import enum
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from aggregator.jobs.evidence import Evidence, weigh
from aggregator.jobs.participants import Participant, Participants
from aggregator.jobs.polls import Polls
from aggregator.jobs.releases import ReleaseRecord, ReleaseStore
from aggregator.jobs.settings import JobSettings
from covey.algorithms import algorithm_of
from covey.errors import CoveyError
from covey.job import Job
from covey.operator_log import OperatorLog
from covey.profile import Profile, credible
from covey.revision import RevisionStore
from covey.stages.stage import GateVerdict
from covey.tasks import task_of
from covey.tasks.classify import f1_by_class
from covey.wire.answers import DeviceScore, Tally
from covey.wire.instructions import Score

_TRIES = 3
_UNSURE = "unsure"
_MORE = 4
"""When unsure, it asks so many times as many devices."""
_LUCK = 2.5
_LONGEST_LEAD = 0.4


@dataclass(eq=False)
class Evaluation:
    """Puts a candidate to devices that have held-out windows, and judges it by their scores."""

    _settings: JobSettings
    _participants: Participants
    _polls: Polls
    _revisions: RevisionStore
    _releases: ReleaseStore
    _log: OperatorLog

    def __post_init__(self) -> None:
        self.poll = self._polls.resume("score")
        self.wants_scorers = 0
        """After a verdict that was unsure only as devices were away: how many it needs."""

    def ask(self, entry: ReleaseRecord, chosen: list[str]) -> None:
        """Each of the candidate and the live release is scored with its own revision."""
        instruction = Score(self._polls.new_id(), entry.weights, revision=entry.revision)
        if (rival := self._releases.live) and (entry.cohort or not self._must_go(rival)):
            instruction = replace(instruction, rival=rival.weights, rival_revision=rival.revision)
        self.poll = self._polls.open("score", instruction, chosen)

    def _must_go(self, live: ReleaseRecord) -> bool:
        """A head that was solved with a device that is now out gives way to any sound one."""
        if not algorithm_of(self._settings.job).keeps_answers:
            return False
        within = {x.name for x in self._participants.enrolled() if not x.record.passed_over}
        return not within.issuperset(live.contributors)

    def close(self) -> tuple[list[DeviceScore], str]:
        """The open poll's scores, or why it has none."""
        poll, self.poll = self.poll, None
        if poll is None:
            return [], ""
        try:
            return self._polls.stages.scores(poll), poll.failure
        except CoveyError as error:
            return [], error.cause
        finally:
            poll.close()

    def verdict(self, entry: ReleaseRecord, tries: int) -> str | None:
        """The objection, which is empty if there is none. None until there is a verdict."""
        job, participants, stages = self._settings.job, self._participants, self._polls.stages
        devices = sum(each.device_count for each in self.poll.contributors()) if self.poll else 0
        scores, failure = self.close()
        scorers, self.wants_scorers = participants.scorers(entry.cohort), 0
        if scores:
            evidence = weigh(scores, devices, self._could_score(entry))
            if (objection := self._judge(entry, scores, evidence)) != _UNSURE:
                return objection
            if tries >= _TRIES or participants.device_count(scorers) <= devices:
                self.wants_scorers = min(evidence.fleet, 2 * devices) * (devices < evidence.fleet)
                way = "More held-out windows would settle it"
                way = "It is tried again when more devices can score" if self.wants_scorers else way
                return f"there is too little evidence that it is no worse. {way}"
        elif job.release.rule == "always" and not task_of(job).has_threshold:
            return ""
        if tries >= _TRIES:
            return failure or "no device scored it; `covey status` says why"
        if len(scorers) >= (least := stages.least_devices):
            count = max(stages.scorer_count(len(scorers)), _MORE * devices)
            self.ask(entry, participants.sample(scorers, count, f"gate {entry.serial} {tries}"))
            return None
        if entry.cohort:
            return "none of its devices is there to score it"
        if participants.trainers() and sum(map(_might_score, participants.enrolled())) < least:
            return (
                f"{'no device has' if least == 1 else 'too few devices have'} held-out windows to "
                'score it. Raise data.held_out, collect more data, or set release.rule = "always"'
            )
        return None

    def _could_score(self, entry: ReleaseRecord) -> int:
        """How many devices have windows for it, in reach or not."""
        members = (x for x in self._participants.members(entry.cohort) if not x.device.revoked)
        able = (x for x in members if (x.reported.windows or (0, 0))[1] and not x.record.left_out)
        return sum(each.device_count for each in able)

    def _judge(self, entry: ReleaseRecord, scores: list[DeviceScore], evidence: Evidence) -> str:
        revision = self._revisions[entry.revision]
        job = replace(self._settings.job, data=revision.data)
        if (verdict := self._polls.stages.verdict(scores, entry.round)) is None:
            task, gated = task_of(job), job.release.rule != "always"
            self._log.note("threshold", task.release_warning(scores, job))
            live = self._releases.live
            edited = live is not None and live.revision != entry.revision
            level = Level.NO_WORSE if entry.proposed else Level.TIE if edited else Level.AHEAD
            objection = judge(scores, job, revision.profile, evidence, level) if gated else ""
            verdict = GateVerdict(objection, task.release_metadata(scores, job))
        metrics = totals(scores).metrics() if evidence.windows else {}
        self._releases.score(entry, metrics, verdict.metadata, str(evidence))
        return verdict.objection


def _might_score(participant: Participant) -> bool:
    said = participant.reported
    return said.windows[1] > 0 if said.windows else not said.reason


@dataclass(frozen=True)
class Totals:
    """One model over some devices' held-out windows."""

    windows: np.ndarray
    loss: float
    baseline: float
    hits: np.ndarray
    said: np.ndarray
    squares: tuple[float, ...] = ()
    """As in `Scores`. Masks and classes give none."""

    @property
    def f1(self) -> np.ndarray:
        return f1_by_class(self.windows.tolist(), self.hits.tolist(), self.said.tolist())

    def metrics(self) -> dict[str, float]:
        count = float(self.windows.sum())
        metrics = {"loss": self.loss / count, "baseline_loss": self.baseline / count}
        if len(self.hits):
            metrics["accuracy"] = float(self.hits.sum() / count)
            metrics["macro_f1"] = float(np.nanmean(self.f1))
        if self.squares:
            metrics["rmse"] = math.sqrt(self.squares[0] / count)
        return metrics | {"windows": round(count)}

    def in_units(self, job: Job, rival: str) -> str:
        """How the two compare, in words for whoever knows the target."""
        if not self.squares:
            return ""
        ours, theirs = np.sqrt(np.array(self.squares) / self.windows.sum())
        target, unit = job.data.target, job.life.unit or job.data.units.get(job.data.target or "")
        about = f" {unit}" * bool(unit) + f' in "{target}"' * bool(target and not job.life.cap)
        return f"it is off by {ours:.3g}{about} (RMSE), and {rival} by {theirs:.3g}; "


def totals(scored: Sequence[DeviceScore], *, rival: bool = False) -> Totals:
    scores = [each.scores for each in scored]
    counts = [sum(each.windows) for each in scores]
    weights = credible(counts, [each.device_count for each in scored]) / counts
    tallies: list[Tally] = [(each.rival if rival else None) or each.candidate for each in scores]
    squares = [each.squares for each in scores]
    return Totals(
        weights @ np.array([each.windows for each in scores], float),
        float(weights @ [each.loss for each in tallies]),
        float(weights @ [each.baseline for each in scores]),
        weights @ np.array([each.hits for each in tallies], float),
        weights @ np.array([each.said for each in tallies], float),
        tuple((weights @ squares).tolist()) if all(squares) and not rival else (),
    )


class Level(enum.Enum):
    """What a candidate must reach. In every case the evidence must show that it is no worse."""

    AHEAD = enum.auto()
    TIE = enum.auto()
    """For one that carries an edit, or an exact method could never ship that."""
    NO_WORSE = enum.auto()
    """For a proposal, which may be wanted for its size."""


def judge(
    scored: Sequence[DeviceScore],
    job: Job,
    profile: Profile,
    evidence: Evidence,
    level: Level = Level.AHEAD,
) -> str:
    new = totals(scored)
    if scored[0].scores.rival is None:
        return _against_baseline(scored, new, job)
    old, rule, margin = totals(scored, rival=True), job.release.rule, job.release.margin
    ours, theirs = new.metrics()[rule], old.metrics()[rule]
    ahead = ours < theirs if rule == "loss" else (ours, -new.loss) > (theirs, -old.loss)
    tied = level is Level.TIE and (ours, new.loss) == (theirs, old.loss)
    sure = evidence.is_no_worse or tied or (level is not Level.AHEAD and evidence.agrees)
    if not (ahead or tied or (level is Level.NO_WORSE and sure)):
        if ours == theirs:
            return f"its {rule} is {ours:.4g}, no better than the live release's"
        plain = new.in_units(job, "the live release")
        return f"{plain}its {rule} is {ours:.4g}, and the live release's is {theirs:.4g}"
    for index, name in enumerate(profile.classes):
        after, before = new.f1[index], old.f1[index]
        if _fell(before, after, new.windows[index], margin):
            return f'it harms the class "{name}": F1 {after:.2f} against {before:.2f}'
    cohorts: dict[str, list[DeviceScore]] = defaultdict(list)
    for device in scored:
        for key, value in device.tags.items():
            cohorts[f"{key}={value}"].append(device)
    for name, members in sorted(cohorts.items()):
        if worse := harm(members, margin):
            return f"it harms the cohort {name}: {worse}"
    return "" if sure else _UNSURE


def _against_baseline(scored: Sequence[DeviceScore], new: Totals, job: Job) -> str:
    """A model of shuffled labels can lean the right way by luck, above all on few windows.

    So a few windows call for a longer lead, and it must also have learned its own labels.
    """
    metrics, task = new.metrics(), task_of(job)
    luck = min(_LONGEST_LEAD, _LUCK / metrics["windows"] ** 0.5)
    lead = max(task.lead, luck) if task.lead > 0 else task.lead
    if new.loss >= (1 - lead) * new.baseline:
        return (
            f"it does not clearly beat {task.baseline_name}: {new.in_units(job, 'that')}"
            f"its loss is {metrics['loss']:.4g}, and a first release needs under "
            f"{(1 - lead) * metrics['baseline_loss']:.4g}. It may need more rounds or more data"
        )
    fits = [fit for each in scored if (fit := each.scores.fit) and fit[1] > 0]
    if fits and statistics.median(loss / baseline for loss, baseline in fits) >= 1 - task.lead:
        return (
            f"on its own training windows it is no better than {task.baseline_name}. "
            "Check the labels"
        )
    return ""


def harm(scored: Sequence[DeviceScore], margin: float) -> str:
    """Whether these devices do worse than before, or with no release, than the baseline."""
    new, first = totals(scored), scored[0].scores.rival is None
    old = totals(scored, rival=True)
    after, before, count = new.metrics(), old.metrics(), float(new.windows.sum())
    if len(new.hits) and not first:
        fell = _fell(before["accuracy"], after["accuracy"], count, margin)
        return f"accuracy {after['accuracy']:.2f} against {before['accuracy']:.2f}" if fell else ""
    limit = after["baseline_loss"] if first else before["loss"]
    slack = margin * after["baseline_loss"] + 2 * limit / math.sqrt(count)
    return f"loss {after['loss']:.4g} against {limit:.4g}" if after["loss"] > limit + slack else ""


def _fell(before: float, after: float, count: float, margin: float) -> bool:
    """A drop beyond the margin that is also more than two standard errors, so not just luck."""
    if not count:
        return False
    share = min(1.0, (before + after) / 2)
    return before - after > max(margin, 2 * math.sqrt(2 * share * (1 - share) / count))
