"""Scores candidate settings of one job, with cross-validation over devices.

`covey sweep` gives it a user's candidates, and `covey tune` its own.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import tomlkit

from covey.errors import InputError, did_you_mean
from covey.job import Job
from covey.tasks import task_of
from simulations.engine.pools import Pool
from simulations.engine.run import check_job
from simulations.fleet.corpus import DataSource, read_sources, readable
from simulations.fleet.scenario import Scenario
from simulations.fleet.splits import Partition, Split
from simulations.job_source import JobBundle, JobSource, as_settings
from simulations.scorecard import own_model_notes
from simulations.studies.space import Candidate
from simulations.studies.trials import (
    Trial,
    TrialLog,
    TrialResult,
    deal_folds,
    fingerprint,
    key_of,
    run_trial,
)


class CandidateScore(msgspec.Struct, frozen=True):
    """How one candidate's settings did. One that could not run has a note and no score."""

    settings: dict[str, Any]
    score: float | None = None
    """The mean over the folds."""
    folds: list[float] = []
    bytes: int = 0
    note: str = ""


class CostedScore(CandidateScore, frozen=True):
    """With what it asks of a device, which differs from run to run."""

    device_seconds: float = 0.0
    """One device's CPU time, on this machine."""
    memory_bytes: int = 0
    """What a device's work takes, beyond the agent itself: an estimate from the model's graph."""


@dataclass
class _Entry:
    candidate: Candidate
    job: Job | None = None
    refusal: InputError | None = None
    keys: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Pending:
    key: str
    candidate: Candidate
    trial: Trial
    sources: object
    """The pool's handle to them."""


@dataclass
class _Corpus:
    sources: Sequence[DataSource]
    fingerprint: bytes
    shared: object = None


def job_file(source: JobSource, candidate: Candidate) -> bytes:
    return tomlkit.dumps(source.table(as_settings(candidate))).encode()


def metric_for(job: Job, metric: str | None) -> str:
    known = task_of(job).ranking
    metric = metric or next(iter(known))
    if metric not in known:
        raise InputError(
            f'the task "{job.model.task}" has no metric "{metric}" to sweep on',
            f"Choose one of: {', '.join(known)}.{did_you_mean(metric, known)}",
        )
    return metric


@dataclass
class Search:
    """The devices' folds and logs, which every candidate shares."""

    source: JobSource
    fleet: Path
    pool: Pool
    log: TrialLog
    folds: int
    metric: str
    split: Split
    scenario: Scenario
    vet: Callable[[Sequence[DataSource]], None] = lambda sources: None
    """Raises `InputError` for windows that no candidate may be scored on."""

    def __post_init__(self) -> None:
        self._base, self._corpora = self.source.load(), dict[bytes, _Corpus]()
        self.resumed = 0
        """Trials that an earlier run had finished."""

    def sources(self) -> Sequence[DataSource]:
        """As the job itself reads them."""
        return self._corpus(self._base).sources

    def ranked(self, rows: Sequence[CostedScore]) -> list[CostedScore]:
        """The best first, and of two that are level, the one with less traffic."""
        sign = task_of(self._base).ranking[self.metric]
        return sorted(
            rows, key=lambda x: (math.inf if x.score is None else -sign * x.score, x.bytes)
        )

    def final_ranking(self, rows: Sequence[CostedScore]) -> list[CostedScore]:
        """As `ranked`, but it is an error if the first has no score."""
        ranked = self.ranked(rows)
        if ranked[0].score is None:
            raise InputError("no candidate could be scored", ranked[0].note)
        return ranked

    def check_any(self, candidates: Sequence[Candidate]) -> None:
        entries = map(self._entry, candidates)
        if (refusal := next(entries).refusal) and all(each.refusal for each in entries):
            raise refusal

    def score(
        self,
        candidates: Sequence[Candidate],
        on_trial: Callable[[int, int], None],
        until: float = math.inf,
    ) -> list[CostedScore]:
        """A trial that is still running at the time `until` is given up."""
        seed, entries = self._base.train.seed, [*map(self._entry, candidates)]
        self.scenario.assign(Partition(self.sources(), self.split, seed).names, 0)
        folds = deal_folds([each.name for each in self.sources()], self.folds, seed)
        tasks: dict[str, _Pending] = {}
        for entry in entries:
            try:
                tasks |= self._tasks(entry, entry.job, folds) if entry.job else {}
            except InputError as error:
                entry.refusal = error
        total = len({key for each in entries for key in each.keys})
        pending, self.resumed = list(tasks.values()), total - len(tasks)
        on_trial(self.resumed, total)
        finished = self.pool.each(run_trial, [(x.sources, x.trial, until) for x in pending])
        for done, (index, result) in enumerate(finished, self.resumed + 1):
            task = pending[index]
            self.log.add(task.key, task.candidate, task.trial, result)
            on_trial(done, total)
        return [self._row(each, [self.log.results[key] for key in each.keys]) for each in entries]

    def _entry(self, candidate: Candidate) -> _Entry:
        try:
            job = self.source.load(as_settings(candidate))
            check_job(job, self.scenario)
        except InputError as error:
            return _Entry(candidate, refusal=error)
        return _Entry(candidate, job)

    def _corpus(self, job: Job) -> _Corpus:
        key = msgspec.json.encode([job.data, job.model.task, job.upload.bytes > 0], order="sorted")
        if key not in self._corpora:
            sources = readable(read_sources(self.fleet, job))
            self._corpora[key] = _Corpus(sources, fingerprint(sources))
        return self._corpora[key]

    def _tasks(self, entry: _Entry, job: Job, folds: list[tuple[str, ...]]) -> dict[str, _Pending]:
        """Its trials that are not in the log yet, by key."""
        corpus, bundle, tasks = self._corpus(job), JobBundle.of(job), {}
        self.vet(corpus.sources)
        for held_back in folds:
            trial = Trial(bundle, self.split, self.scenario, held_back)
            entry.keys.append(key := key_of(trial, corpus.fingerprint))
            if key not in self.log.results:
                corpus.shared = corpus.shared or self.pool.share(corpus.sources)
                tasks[key] = _Pending(key, entry.candidate, trial, corpus.shared)
        return tasks

    def _row(self, entry: _Entry, results: Sequence[TrialResult]) -> CostedScore:
        if entry.refusal:
            return CostedScore(entry.candidate, note=entry.refusal.one_line)
        if errors := [each.error for each in results if each.error]:
            return CostedScore(entry.candidate, note=errors[0])
        values = [each.metrics.get(self.metric) for each in results]
        scores = [each for each in values if each is not None and math.isfinite(each)]
        if len(scores) < len(values):
            note = f"a fold has no {self.metric}. Choose another --metric."
            return CostedScore(entry.candidate, note=note)
        lost = sum(not each.released for each in results)
        notes = [f"nothing passed the gate in {lost} of {len(results)} folds"] * (lost > 0)
        assert entry.job is not None
        return CostedScore(
            entry.candidate,
            statistics.mean(scores),
            scores,
            round(statistics.mean(each.traffic for each in results)),
            "; ".join(notes + own_model_notes(entry.job)),
            statistics.mean(each.device_seconds for each in results),
            max(each.memory_bytes for each in results),
        )
