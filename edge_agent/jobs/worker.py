"""Does the slow work: reads logs, trains, scores and installs. The simulator uses it as it is."""

import dataclasses
import zlib
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np
from msgspec.structs import replace

from covey import least_counts, sensors
from covey.algorithms import algorithm_of, kind_of
from covey.algorithms.algorithm import Change, Interim, UpdateAlgorithm
from covey.algorithms.training import LocalTraining
from covey.classes import ENOUGH_WINDOWS, other_classes
from covey.codec import Codec, Vector
from covey.data import Dataset, Windows
from covey.data.changes import sketch_examples
from covey.data.neighbours import TargetSeries, series_of
from covey.errors import CoveyError, GarbageError
from covey.faults import Code, Fault, fault_of
from covey.job import Job
from covey.job.data import Data
from covey.job.traits import Trait
from covey.least_counts import LEAST_WINDOWS
from covey.logs.names import listed
from covey.plan.features import FeatureCache
from covey.profile import Profile, Summary
from covey.queries.kind import LocalQuery, QueryAnswer
from covey.revision import Revision
from covey.sources import source_of
from covey.tasks import has_range, task_of
from covey.wire.answers import MOST_NAMES, Scores
from covey.wire.instructions import ScoreTurn, Train
from edge_agent.jobs.installer import Installer, is_calibrated_here, lacking
from edge_agent.jobs.live_scoring import rescore
from edge_agent.jobs.personal import better_of
from edge_agent.jobs.runtime import Runtime
from edge_agent.jobs.scoring import assess
from edge_agent.jobs.split_scoring import assess_turn
from edge_agent.jobs.views import Datasets, RevisionView
from edge_agent.jobs.work import (
    Assess,
    Failed,
    Fit,
    Install,
    Installed,
    Measure,
    Outcome,
    Personalise,
    Personalised,
    Survey,
    Surveyed,
    Watch,
    Watched,
    Work,
)


class Worker:
    """Turns each piece of work into its outcome. A fault becomes an outcome too."""

    def __init__(
        self,
        name: str,
        open_data: Callable[[Job], Dataset],
        runtime: Runtime,
        swap: Callable[[bytes | None], None],
        installed: Callable[[], bytes | None] = lambda: None,
    ) -> None:
        self._salt, self._runtime = zlib.crc32(name.encode()), runtime
        self._datasets = Datasets(open_data)
        self.installer = Installer(self._datasets, swap, installed, runtime.memo)
        self._surveyed: tuple[tuple[Data, bool, bool], Summary] | None = None
        self._sketch, self._installed = b"", installed
        self._series: TargetSeries | None = None
        self._watched: tuple[int, Windows] | None = None
        self.cancelled = False
        """Set from another thread to end training early."""

    def close(self) -> None:
        self._datasets.close()

    def run(self, work: Work) -> Outcome:
        try:
            match work:
                case Survey():
                    return self._with_unknown(self._survey(work), work)
                case Fit():
                    return self._fit(work)
                case Assess():
                    return self._assess(work)
                case Measure():
                    return self._measure(work)
                case Install():
                    return self.installer.install(work)
                case Personalise():
                    return self._personalise(work)
                case Watch():
                    return self._watch(work)
        except (CoveyError, GarbageError, OSError, MemoryError) as error:
            reason = fault_of(error, Code.UNUSABLE_LOGS if isinstance(work, Survey) else Code.OTHER)
        match work:
            case Survey():
                served = work.served.data.channels if work.served else ()
                lacks = lacking(reason, work.job.data.channels, served)
                notices = self._datasets.losses + ((lacks,) if lacks else ())
                failed = Surveyed(work.job, None, reason, notices=notices)
                return (
                    self._with_unknown(failed, work)
                    if reason.code is Code.NO_KNOWN_CLASS
                    else failed
                )
            case Watch():
                return Watched()
            case Install():
                return Installed(work.release, reason)
            case Personalise():
                return Personalised(f"the served model stays as it is: {reason}")
        return Failed(reason)

    def _survey(self, work: Survey) -> Surveyed:
        job, revision, task = work.job, work.revision, task_of(work.job)
        self._datasets.labels, self._datasets.neighbours = work.labels, work.neighbours
        dataset, last, self._surveyed = self._datasets.of(job), self._surveyed, None
        changed, terms = dataset.refresh(), (job.data, work.profiling, job.graph.readings)
        dataset.check()
        if changed or last is None or last[0] != terms:
            summary, self._sketch = dataset.summary(), b""
            self._series = (
                series_of((dataset.train, dataset.held_out), job.data)
                if job.graph.readings
                else None
            )
            least_counts.require_enough_to_train(summary, job.data)
            if work.profiling:
                if Trait.ROWS in source_of(job.data).gives:
                    summary = replace(summary, stillest=sensors.stillest(dataset.train, job.data))
                summary = task.summarise(summary, dataset.train, job.data)
        else:
            summary = last[1]
        self._surveyed, reason, notes = (terms, summary), None, dataset.notes
        notices = self._datasets.losses + dataset.notices
        if lost := dataset.windowless:
            notices += (Fault(Code.CLASS_WITHOUT_WINDOW, lost, len(lost)),)
        if revision is not None:
            self._runtime.trainer(revision.plan)
            found = RevisionView(job, revision, dataset).examples(dataset.train)
            if algorithm_of(job).keeps_answers and not self._sketch:
                self._sketch = sketch_examples(found.windows, found.indices, found.targets)
            if has_range(job) and not task.has_device_units(job):
                reason = sensors.logs_out_of_range(dataset.train, job.data, revision.profile)
            notices += _unknown_labels(dataset.train, revision.profile)
        self.installer.on_survey(job)
        return Surveyed(
            job,
            summary,
            reason,
            notes,
            notices,
            0,
            dataset.conventions,
            self._sketch,
            series=self._series,
        )

    def _with_unknown(self, surveyed: Surveyed, work: Survey) -> Surveyed:
        dataset = self._datasets.of(work.job)
        broken = surveyed.reason and surveyed.reason.code is not Code.NO_KNOWN_CLASS
        if broken or not dataset.train.classes:
            return surveyed
        counts = Counter[str]()
        for part in (dataset.train, dataset.held_out):
            assert part.targets is not None
            counts.update(dict(zip(part.classes, np.bincount(part.targets).tolist(), strict=False)))
        served, trained = (
            other_classes(counts, x.profile.classes) if x else []
            for x in (work.served, work.revision)
        )
        # A label on very few windows may be a note that slipped into the column, so it stays here.
        named = Counter(
            {x[:100]: counts[x] for x in (*served, *trained) if counts[x] >= LEAST_WINDOWS}
        )
        new_class = any(counts[name] >= ENOUGH_WINDOWS for name in trained)
        return replace(surveyed, unknown=dict(named.most_common(MOST_NAMES)), new_class=new_class)

    def _watch(self, work: Watch) -> Watched:
        if not task_of(work.job).gives & (Trait.CLASSES | Trait.VALUES):
            return Watched()
        view = self._datasets.view(work.job, work.revision)
        if self._watched == (watched := (work.release, view.dataset.train)):
            return Watched()
        if (model := self._installed()) is None or view.dataset.train.targets is None:
            return Watched()
        self._watched = watched
        return Watched(rescore(work.marks, work.release, view, model))

    def _training(
        self, round: Train, view: RevisionView, weights: Vector, turn: int
    ) -> LocalTraining:
        return LocalTraining(
            round,
            view.job,
            view.revision.profile,
            weights,
            self._runtime.trainer(view.revision.plan),
            self._runtime.memo(Codec.for_plan, view.revision.plan, self._runtime.memo),
            view.examples(view.dataset.train),
            np.random.default_rng([view.job.train.seed, turn, self._salt]),
            units=view.units(),
            cancelled=lambda: self.cancelled,
        )

    def _fit(self, work: Fit) -> Change | Interim:
        round, algorithm = work.instruction, algorithm_of(work.job)
        if not isinstance(algorithm, UpdateAlgorithm):
            raise CoveyError(f"it was told to train, and {algorithm.title} takes no steps")
        view = self._datasets.view(work.job, work.model.revision)
        training = self._training(round, view, work.model.weights, round.round)
        return algorithm.local(
            dataclasses.replace(training, memory=work.memory, reply=work.reply, heard=work.heard)
        )

    def _assess(self, work: Assess) -> Scores | Interim:
        score, load = partial(assess, work, self._datasets), self._runtime.predictor
        if isinstance(work.instruction, ScoreTurn):
            return assess_turn(work, work.instruction.turn, load, score)
        return score(load)

    def _measure(self, work: Measure) -> QueryAnswer:
        query, view = work.instruction, self._datasets.view(work.job, work.revision)
        load, revision = self._runtime.predictor, work.revision

        def extractor() -> FeatureCache:
            assert work.weights is not None
            return self._runtime.trainer(revision.plan).features(work.weights)

        asked = LocalQuery(
            query, view.job, revision, work.weights, view.dataset, load, work.memory, extractor
        )
        return kind_of(query).answer(asked)

    def _personalise(self, work: Personalise) -> Personalised:
        release, revision, weights = work.release, work.model.revision, work.model.weights
        model = plain = self._runtime.memo(
            Revision.render, revision, weights, release.number, release.metadata
        )
        text = f"it has no personal model; serving release {release.number}"
        if work.job.personal.layers or work.own is not None:
            round = Train(0, 0, release.weights, work.job.personal.rate or 0.0, 0)
            try:
                view = self._datasets.view(work.job, revision)
                model, text = better_of(
                    work, plain, view, self._training(round, view, weights, release.number)
                )
            except CoveyError as error:
                text = f"no personal model is served: {error.one_line}"
        served = not self.cancelled and self.installer.serve_instead(release, plain, model)
        return Personalised(text if served else "")


def _unknown_labels(windows: Windows, profile: Profile) -> tuple[Fault, ...]:
    if not (others := other_classes(windows.classes, profile.classes)):
        return ()
    assert windows.targets is not None
    count = np.isin(windows.targets, [windows.classes.index(name) for name in others]).sum()
    detail = (
        f"its windows that are labelled {listed(others)} are left out: the model's classes are "
        f"{listed(profile.classes)}"
    )
    return (Fault(Code.UNKNOWN_LABELS, count=int(count), detail=detail),)


def needs_logs(work: Work) -> bool:
    """Such work must never run beside other such work: windows last only until a refresh."""
    return not isinstance(work, Install) or is_calibrated_here(work) or work.adds_channels
