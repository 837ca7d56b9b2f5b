"""Does the slow work: reads logs, trains, scores and installs. The simulator uses it as it is."""

import zlib
from collections.abc import Callable

import numpy as np

from covey import sensors
from covey.data import Dataset
from covey.errors import CoveyError
from covey.job import Job
from covey.plan import Plan, Trainer
from covey.profile import Summary
from covey.queries import KINDS, Asked
from covey.wire.answers import Decline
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
from edge_agent.learning import personal
from edge_agent.learning.assessing import assess
from edge_agent.learning.baseline import Baseline, has_own_baseline
from edge_agent.learning.fitting import Lesson, fit
from edge_agent.learning.installing import Installer
from edge_agent.learning.summary import first_summary
from edge_agent.learning.usable import unknown_classes, usable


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
        self.installer = Installer(self._dataset, swap, installed)
        self._opened: tuple[Job, Dataset] | None = None
        self._summary: Summary | None = None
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
                    return assess(work, self._dataset(work.job), self._units(work.job, work.kit))
                case Measure():
                    return self._measure(work)
                case Install():
                    return self.installer.install(work)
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
        self.installer.on_survey()
        left_out = unknown_classes(dataset.train, work.kit) if work.kit else ()
        return Surveyed(work.job, summary, reason, (*left_out, *dataset.notes))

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

    def _personalise(self, work: Personalise) -> Personalised:
        model = personal.plain_release(work)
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
        served = not self.cancelled and self.installer.serve_instead(work, model)
        return Personalised(text if served else "")


def needs_logs(work: Work) -> bool:
    """Such work must never run beside other such work: windows last only until a refresh."""
    return not isinstance(work, Install) or (work.job is not None and has_own_baseline(work.job))
