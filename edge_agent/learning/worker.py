"""Does the slow work: reads logs, trains, scores and installs. The simulator uses it as it is."""

import threading
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from covey.errors import CoveyError
from covey.job import Job
from covey.plan import Plan, Trainer
from covey.predictor import Predictor, outputs_for
from covey.profile import Summary
from covey.queries import KINDS, Asked
from covey.reuse import reusable
from covey.scoring import SCORING
from covey.sketch import sketch_of
from covey.state.files import write_atomically
from covey.windows import Dataset, Windows
from covey.wire.messages import Decline, Scores, Tally
from covey.wire.setup import Kit
from edge_agent.core.work import (
    Assess,
    Fit,
    Fitted,
    Install,
    Installed,
    Measure,
    Measured,
    Outcome,
    Personalise,
    Personalised,
    Survey,
    Surveyed,
    Work,
)
from edge_agent.learning import personal, sensors
from edge_agent.learning.baseline import Baseline, has_own_baseline, is_calibrated
from edge_agent.learning.fitting import Lesson, fit
from edge_agent.learning.summary import first_summary
from edge_agent.learning.usable import thinned, usable

_SWAPPING = threading.Lock()  # Installs and personal models come from different threads.
_WORTH_OPTIMISING = 1 << 19


@reusable
def _loaded(model: bytes) -> Predictor:
    """A small model scores its windows in less time than it would take to optimise it."""
    return Predictor(model, optimise=len(model) > _WORTH_OPTIMISING)


class Trainers:
    """Keeps the loaded plan. Simulated devices share one."""

    def __init__(self, provider: str | None = None, threads: int = 1) -> None:
        self._provider, self._threads = provider, threads
        self._loaded: tuple[Plan, Trainer] | None = None

    def get(self, plan: Plan) -> Trainer:
        if self._loaded is None or self._loaded[0] != plan:
            self._loaded = plan, Trainer(plan, self._provider, self._threads)
        return self._loaded[1]


class Worker:
    def __init__(
        self,
        name: str,
        open_data: Callable[[Job], Dataset],
        trainers: Trainers,
        swap: Callable[[bytes | None], None],
        installed: Callable[[], bytes | None] = lambda: None,
    ) -> None:
        self._salt = zlib.crc32(name.encode())
        self._open_data = open_data
        self._trainers = trainers
        self._swap = swap
        self._opened: tuple[Job, Dataset] | None = None
        self._summary: Summary | None = None
        self._installed = installed
        self._uncalibrated: Install | None = None
        self.cancelled = False
        """Set from another thread to end training early."""

    def run(self, work: Work) -> Outcome:
        try:
            match work:
                case Survey():
                    return self._survey(work)
                case Fit():
                    return self._fit(work)
                case Assess():
                    return self._assess(work)
                case Measure():
                    return self._measure(work)
                case Install():
                    return self._install(work)
                case Personalise():
                    return self._personalise(work)
        except CoveyError as error:
            reason = error.one_line
        except OSError as error:
            reason = f"{error.filename or 'the disk'}: {error.strerror}. Check the device's disk."
        except MemoryError:
            reason = "out of memory. Lower optimiser.batch_size, or use a smaller model."
        match work:
            case Survey():
                return Surveyed(work.job, None, reason)
            case Install():
                return Installed(work.release, reason)
            case Personalise():
                return Personalised(f"the served model stays as it is: {reason}")
        return Decline(work.task.task, reason[:1000])

    def _dataset(self, job: Job) -> Dataset:
        if (
            self._opened is None
            or self._opened[0].data != job.data
            or self._opened[0].model != job.model
        ):
            self._opened = self._summary = None
            self._opened = job, self._open_data(job)
        return self._opened[1]

    def _survey(self, work: Survey) -> Surveyed:
        dataset = self._dataset(work.job)
        summary, self._summary, reason = self._summary, None, ""
        if dataset.refresh() or summary is None:
            dataset.check()
            summary = dataset.summary() if work.kit else first_summary(dataset, work.job)
        self._summary = summary
        if work.kit is not None:
            self._trainers.get(work.kit.plan)
            usable(dataset.train, work.kit)
            if not has_own_baseline(work.job):
                reason = sensors.logs_out_of_range(dataset.train, work.job.data, work.kit.profile)
        if self._uncalibrated:
            self._calibrate(self._uncalibrated)
        return Surveyed(work.job, summary, reason, dataset.notes)

    def _units(self, job: Job, kit: Kit) -> Callable[[np.ndarray], np.ndarray]:
        """From the device's windows to what the fleet's model is given."""
        if has_own_baseline(job):
            return Baseline.of(self._dataset(job).summary(), kit.profile)
        return lambda windows: windows

    def _fit(self, work: Fit) -> Fitted:
        windows = self._dataset(work.job).train
        indices, targets = usable(windows, work.kit)
        random = np.random.default_rng([work.job.train.seed, work.task.round, self._salt])
        trainer, units = self._trainers.get(work.kit.plan), self._units(work.job, work.kit)
        return fit(
            Lesson(work, trainer, windows, indices, targets, units, random, lambda: self.cancelled)
        )

    def _measure(self, work: Measure) -> Measured:
        kind = KINDS.get(work.task.kind)
        if kind is None:
            raise CoveyError(f'this agent knows no query "{work.task.kind}"', "Upgrade it.")
        dataset = self._dataset(work.job)
        asked = Asked(work.task, work.job, work.kit, work.weights, dataset, work.memory)
        return Measured(work.task, *kind.answer(asked))

    def _assess(self, work: Assess) -> Scores:
        dataset = self._dataset(work.job)
        scores = self._score(work, dataset.held_out)
        if work.rival is not None or not SCORING[work.job.model.task].lead:
            return scores
        seen = self._score(work, dataset.train)
        return replace(scores, fit=(seen.candidate.loss, seen.baseline))

    def _score(self, work: Assess, windows: Windows) -> Scores:
        profile = work.kit.profile
        indices, targets = usable(windows, work.kit)
        indices, units = thinned(indices), self._units(work.job, work.kit)
        truth = np.zeros(len(indices)) if targets is None else targets[indices]
        scoring = SCORING[work.job.model.task]

        def counts(labels: np.ndarray) -> tuple[int, ...]:
            return tuple(np.bincount(labels, minlength=len(profile.classes)).tolist())

        def tally(predict: Callable[[np.ndarray], np.ndarray]) -> Tally:
            outputs = outputs_for(lambda x: predict(units(x)), windows, indices)
            loss = scoring.total(outputs, truth, profile)
            if not profile.classes:
                return Tally(loss)
            said = outputs.argmax(1)
            return Tally(loss, counts(truth[truth == said]), counts(said))

        candidate, sketch = _loaded(work.kit.render(work.weights, 0, {})), None
        if work.job.model.task == "anomaly":  # Of the fleet's file, which takes raw readings.
            sketch = sketch_of(outputs_for(candidate, windows, indices))
        return Scores(
            work.task.task,
            counts(truth) if profile.classes else (len(indices),),
            tally(lambda x: scoring.baseline(x, work.job.data, profile)).loss,
            tally(candidate),
            None if work.rival is None else tally(_loaded(work.kit.render(work.rival, 0, {}))),
            sketch,
        )

    def _install(self, work: Install) -> Installed:
        if work.model is not None:
            _smoke_test(work.model, work.kit)
        self._uncalibrated = None
        own = work.model is not None and needs_logs(work)
        # After a restart its own model stays as it is, or a standing fault would become normal.
        if own and (is_calibrated(self._installed(), work.release) or self._calibrate(work)):
            return Installed(work.release)
        with _SWAPPING:
            tunes = work.job is not None and work.job.personal.layers
            if not (tunes and personal.is_personal(self._installed(), work.release)):
                self._swap(work.model)
        return Installed(work.release)

    def _personalise(self, work: Personalise) -> Personalised:
        model = plain = personal.plain_release(work)
        text = f"personal models are off; serving release {work.release.number}"
        if work.job.personal.layers:
            random = np.random.default_rng([work.job.train.seed, work.release.number, self._salt])
            trainer = self._trainers.get(work.kit.plan)
            try:
                model, text = personal.contest(
                    work, self._dataset(work.job), trainer, random, lambda: self.cancelled
                )
            except CoveyError as error:
                text = f"no personal model is served: {error.one_line}"
        with _SWAPPING:
            served = self._installed()
            # A rollback does not wait for the tuning, and the tuning must not undo it.
            if self.cancelled or not (
                served == plain or personal.is_personal(served, work.release)
            ):
                return Personalised("")
            if model != served:
                self._swap(model)
        return Personalised(text)

    def _calibrate(self, work: Install) -> bool:
        """False if the logs are not yet enough. Each survey then tries again."""
        assert work.job is not None and work.weights is not None
        self._uncalibrated = work
        try:
            dataset = self._dataset(work.job)
            normal = dataset.held_out, thinned(usable(dataset.held_out, work.kit)[0])
        except CoveyError:
            return False
        baseline = Baseline.of(dataset.summary(), work.kit.profile)
        self._swap(baseline.calibrate(work.kit, work.weights, work.release, normal, work.job))
        self._uncalibrated = None
        return True


def needs_logs(work: Work) -> bool:
    """Such work must never run beside other such work: windows last only until a refresh."""
    return not isinstance(work, Install) or (work.job is not None and has_own_baseline(work.job))


@reusable
def _smoke_test(model: bytes, kit: Kit) -> None:
    """The release must load on this device's onnxruntime, and give numbers for typical input."""
    predictor = Predictor(model, "the release")
    shape = (2, int(predictor.metadata["covey.window"]), len(kit.profile.mean))
    windows = np.random.default_rng(0).normal(kit.profile.mean, kit.profile.scale, shape)
    try:
        outputs = predictor(windows.astype(np.float32))
    except Exception as error:  # onnxruntime's errors share no other base.
        raise CoveyError(f"its smoke test failed: {error}", "Upgrade onnxruntime.") from None
    if len(outputs) != len(windows) or not np.isfinite(outputs).all():
        raise CoveyError("its smoke test gave outputs that are not numbers")


def read_file(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def swap_file(path: Path, model: bytes | None) -> None:
    """Puts a release at `path`. A reader sees the old file or the new one, never a mixture."""
    if model is None:
        path.unlink(missing_ok=True)
    elif not path.exists() or path.read_bytes() != model:
        write_atomically(path, model)
