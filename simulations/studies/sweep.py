"""Searches a job's settings, with cross-validation over devices, and writes the best job file."""

import contextlib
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
from covey.outputs import Outputs
from covey.tasks import task_of
from simulations.engine.pools import Pool
from simulations.engine.run import check_job
from simulations.fleet.corpus import DataSource, read_sources, readable
from simulations.fleet.scenario import Scenario
from simulations.fleet.splits import Partition, Split
from simulations.job_source import JobBundle, JobSource, as_settings
from simulations.outputs import check_apart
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

_BEST = "best.toml"
_HEADING = "# Written by `covey sweep`:"


class CandidateScore(msgspec.Struct, frozen=True):
    """How one candidate's settings did. One that could not run has a note and no score."""

    settings: dict[str, Any]
    score: float | None = None
    """The mean over the folds."""
    folds: list[float] = []
    bytes: int = 0
    note: str = ""


class Ranking(msgspec.Struct, frozen=True):
    """A sweep's result, as `--json` prints it and the Python API returns it."""

    metric: str
    best: dict[str, Any]
    job: str
    """The path of the best job file."""
    candidates: list[CandidateScore]
    """The best first."""
    resumed: int
    """Trials that an earlier run had finished."""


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


def sweep(
    source: JobSource,
    fleet: Path,
    out: Path,
    candidates: Sequence[Candidate],
    pool: Pool,
    *,
    folds: int,
    metric: str | None,
    split: Split,
    scenario: Scenario,
    on_trial: Callable[[int, int], None],
) -> Ranking:
    check_apart(out, fleet)
    outputs, log = _outputs(out, source, fleet, candidates), TrialLog(out / "trials.jsonl")
    base = source.load()
    metric = _metric_for(base, metric)
    sign = task_of(base).ranking[metric]
    entries = [_entry(source, each, scenario) for each in candidates]
    if all(each.refusal for each in entries) and entries[0].refusal:
        raise entries[0].refusal
    corpora = {_reading(base): readable(read_sources(fleet, base))}
    scenario.assign(Partition(corpora[_reading(base)], split, base.train.seed).names, 0)
    held_back = deal_folds([each.name for each in corpora[_reading(base)]], folds, base.train.seed)
    out.mkdir(parents=True, exist_ok=True)

    tasks: dict[str, _Pending] = {}
    for reading, alike in _by_reading(entries).items():
        try:
            assert alike[0].job is not None
            sources = corpora.pop(reading, None) or readable(read_sources(fleet, alike[0].job))
        except InputError as error:
            for entry in alike:
                entry.refusal = error
        else:
            tasks |= _tasks(alike, sources, held_back, split, scenario, log, pool)
    total = len({key for each in entries for key in each.keys})
    pending, resumed = list(tasks.values()), total - len(tasks)
    on_trial(resumed, total)
    finished = pool.each(run_trial, [(each.sources, each.trial) for each in pending])
    for done, (index, result) in enumerate(finished, resumed + 1):
        task = pending[index]
        log.add(task.key, task.candidate, task.trial, result)
        on_trial(done, total)

    rows = [_row(each, [log.results[key] for key in each.keys], metric) for each in entries]
    rows.sort(key=lambda row: (math.inf if row.score is None else -sign * row.score, row.bytes))
    if rows[0].score is None:
        raise InputError("no candidate could be scored", rows[0].note)
    heading = f"{_HEADING} {metric} {rows[0].score:.4g} over {folds} folds.\n"
    outputs.write({_BEST: heading.encode() + _job_file(source, rows[0].settings)})
    return Ranking(metric, rows[0].settings, str((out / _BEST).resolve()), rows, resumed)


def _job_file(source: JobSource, candidate: Candidate) -> bytes:
    return tomlkit.dumps(source.table(as_settings(candidate))).encode()


def _outputs(out: Path, source: JobSource, fleet: Path, tried: Sequence[Candidate]) -> Outputs:
    def before_manifests(path: Path) -> bool:
        heading, _, text = path.read_bytes().partition(b"\n")
        for candidate in tried if heading.startswith(_HEADING.encode()) else ():
            with contextlib.suppress(InputError):
                if text == _job_file(source, candidate):
                    return True
        return False

    return Outputs(out, "sweep", [_BEST], inputs=[fleet, *source.files], is_ours=before_manifests)


def _metric_for(job: Job, metric: str | None) -> str:
    known = task_of(job).ranking
    metric = metric or next(iter(known))
    if metric not in known:
        raise InputError(
            f'the task "{job.model.task}" has no metric "{metric}" to sweep on',
            f"Choose one of: {', '.join(known)}.{did_you_mean(metric, known)}",
        )
    return metric


def _entry(source: JobSource, candidate: Candidate, scenario: Scenario) -> _Entry:
    try:
        job = source.load(as_settings(candidate))
        check_job(job, scenario)
    except InputError as error:
        return _Entry(candidate, refusal=error)
    return _Entry(candidate, job)


def _reading(job: Job) -> bytes:
    """A key that is equal for jobs that read the logs alike."""
    return msgspec.json.encode([job.data, job.model.task, job.upload.bytes > 0], order="sorted")


def _by_reading(entries: Sequence[_Entry]) -> dict[bytes, list[_Entry]]:
    groups: dict[bytes, list[_Entry]] = {}
    for entry in entries:
        if entry.job:
            groups.setdefault(_reading(entry.job), []).append(entry)
    return groups


def _tasks(
    entries: Sequence[_Entry],
    sources: Sequence[DataSource],
    folds: Sequence[tuple[str, ...]],
    split: Split,
    scenario: Scenario,
    log: TrialLog,
    pool: Pool,
) -> dict[str, _Pending]:
    """The trials that are not in the log yet, by key."""
    data, shared, tasks = fingerprint(sources), None, {}
    for entry in entries:
        assert entry.job is not None
        bundle = JobBundle.of(entry.job)
        for held_back in folds:
            trial = Trial(bundle, split, scenario, held_back)
            entry.keys.append(key := key_of(trial, data))
            if key not in log.results:
                shared = pool.share(sources) if shared is None else shared
                tasks[key] = _Pending(key, entry.candidate, trial, shared)
    return tasks


def _row(entry: _Entry, results: Sequence[TrialResult], metric: str) -> CandidateScore:
    if entry.refusal:
        return CandidateScore(entry.candidate, note=entry.refusal.one_line)
    if errors := [each.error for each in results if each.error]:
        return CandidateScore(entry.candidate, note=errors[0])
    values = [each.metrics.get(metric) for each in results]
    scores = [each for each in values if each is not None and math.isfinite(each)]
    if len(scores) < len(values):
        return CandidateScore(
            entry.candidate, note=f"a fold has no {metric}. Choose another --metric."
        )
    unreleased = sum(not each.released for each in results)
    notes = [f"nothing passed the gate in {unreleased} of {len(results)} folds"] * (unreleased > 0)
    assert entry.job is not None
    notes += own_model_notes(entry.job)
    return CandidateScore(
        entry.candidate,
        statistics.mean(scores),
        scores,
        round(statistics.mean(each.traffic for each in results)),
        "; ".join(notes),
    )
