"""The Python API's functions. `covey simulate`, `sweep` and `tune` are thin shells over them."""

import math
import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from aggregator.job_file import JobFile
from aggregator.notifying.tracking import Tracker
from covey.errors import InputError
from simulations import rehearsal
from simulations.engine.pools import Pool, local_pool
from simulations.fleet.scenario import Scenario, load_scenario, split_settings
from simulations.fleet.splits import Split
from simulations.fleet.tables import as_logs, settings_for
from simulations.job_source import JobSource, as_settings
from simulations.progress import Bars
from simulations.report.records import SimulationReport
from simulations.steps import parse_step
from simulations.studies import sweep as search
from simulations.studies import tune as tuning
from simulations.studies.space import candidates, parse_space
from simulations.studies.sweep import Ranking
from simulations.studies.tune import Tuning

PathName = str | os.PathLike[str]
Table = Mapping[str, Any]


def simulate(
    job: PathName | Table,
    fleet: PathName | Any,
    *,
    test: PathName | Any | None = None,
    out: PathName = "covey-simulation",
    settings: Table | Iterable[str] = (),
    devices: int | None = None,
    split: str = "file",
    alpha: float | None = None,
    windows: int | None = None,
    scenario: PathName | Table | None = None,
    compare: bool = False,
    then: Iterable[str] = (),
    processes: int | None = None,
    cluster: str | None = None,
    progress: bool = False,
    mlflow: str | None = None,
) -> SimulationReport:
    """Rehearse a job, as `covey simulate` does. In a notebook, the result shows as its report.

    `job` and `scenario` are paths, or dictionaries with the file's tables. `fleet` and `test` are
    folders of logs; or a table; or a dictionary with a table for each device. A table is a data
    frame, an array of rows or of windows, or a pair of such and its targets. `settings` are
    `--set`, as `{"train.seed": 1}`. The result's attributes are the keys of `--json`.
    """
    source, conditions = _load(job, scenario, settings)
    source = JobSource(source.given, [*source.settings, *settings_for(source.load(), fleet, test)])
    tracker = Tracker(mlflow) if mlflow else None
    loaded, dealing = source.load(), Split(devices, split, alpha, windows)
    steps, overrides = [*map(parse_step, [then] if isinstance(then, str) else then)], {}
    if steps and (dealing != Split() or cluster):
        raise InputError(
            "with --then, each device reads its own logs",
            "Leave out --devices, --split, --windows and --cluster.",
        )
    if steps and isinstance(source.given, Path):
        overrides = JobFile(source.given, tuple(source.settings)).start({}).overrides
    with (
        tempfile.TemporaryDirectory(prefix="covey-") as scratch,
        open_pool(processes, cluster) as pool,
        Bars(shown=progress) as bars,
    ):
        bars.update("round", 0, loaded.train.rounds)
        report = rehearsal.simulate(
            loaded,
            as_logs(fleet, loaded, Path(scratch, "fleet")),
            Path(out),
            None if test is None else as_logs(test, loaded, Path(scratch, "test")),
            bars.warn,
            lambda round: bars.update("round", round, loaded.train.rounds),
            split=dealing,
            scenario=conditions,
            pool=pool,
            on_compared=(lambda *count: bars.update("compare", *count)) if compare else None,
            steps=steps,
            overrides=overrides,
        )
    if tracker:
        curve = {f"curve/{report.curve.metric}": report.curve.points} if report.curve else {}
        series = {name: [(x.round, x.value) for x in points] for name, points in curve.items()}
        scores = {**report.metrics, "megabytes": (report.traffic.up + report.traffic.down) / 1e6}
        tracker.log_rehearsal(loaded, scores, series, Path(report.model), Path(report.page or ""))
    return report


def sweep(
    job: PathName | Table,
    fleet: PathName,
    space: Mapping[str, str | Iterable[Any]],
    *,
    random: int | None = None,
    folds: int = 3,
    metric: str | None = None,
    out: PathName = "covey-sweep",
    settings: Table | Iterable[str] = (),
    devices: int | None = None,
    split: str = "file",
    alpha: float | None = None,
    windows: int | None = None,
    scenario: PathName | Table | None = None,
    processes: int | None = None,
    cluster: str | None = None,
    progress: bool = False,
) -> Ranking:
    """Search a job's settings, as `covey sweep` does, on a folder of logs.

    `space` is `--try`: each key's list of values, or a range as text, `"0.001..0.1"`. The result's
    attributes are the keys of `--json`.
    """
    source, conditions = _load(job, scenario, settings)
    tried = candidates(parse_space(space), random, source.load().train.seed)
    dealing = Split(devices, split, alpha, windows)
    with open_pool(processes, cluster) as pool, Bars(shown=progress) as bars:
        return search.sweep(
            source,
            Path(fleet),
            Path(out),
            tried,
            pool,
            folds=folds,
            metric=metric,
            split=dealing,
            scenario=conditions,
            on_trial=lambda *count: bars.update("trial", *count),
        )


def tune(
    job: PathName | Table,
    fleet: PathName,
    *,
    out: PathName = "tuned.toml",
    minutes: float = 10,
    metric: str | None = None,
    settings: Table | Iterable[str] = (),
    devices: int | None = None,
    split: str = "file",
    alpha: float | None = None,
    windows: int | None = None,
    scenario: PathName | Table | None = None,
    processes: int | None = None,
    cluster: str | None = None,
    progress: bool = False,
) -> Tuning:
    """What `covey tune` runs."""
    source, conditions = _load(job, scenario, settings)
    if not 0 < minutes < math.inf:
        raise InputError(f"--minutes is {minutes}", "Give a time above 0.")
    dealing, limit = Split(devices, split, alpha, windows), math.ceil(60 * minutes)
    with open_pool(processes, cluster) as pool, Bars(shown=progress) as bars:
        return tuning.tune(
            source,
            Path(fleet),
            Path(out),
            pool,
            minutes=minutes,
            metric=metric,
            split=dealing,
            scenario=conditions,
            on_trial=lambda seconds, name: bars.update(
                "second", min(int(seconds), limit), limit, name
            ),
        )


def open_pool(processes: int | None, cluster: str | None) -> AbstractContextManager[Pool]:
    if cluster is None:
        return local_pool(processes)
    if processes is not None:
        raise InputError("--processes has no effect with --cluster", "Leave one of them out.")
    from simulations.engine.cluster import connect  # Dask is an extra.

    return connect(cluster)


def _load(
    job: PathName | Table, scenario: PathName | Table | None, settings: Table | Iterable[str]
) -> tuple[JobSource, Scenario]:
    words = as_settings(settings) if isinstance(settings, Mapping) else settings
    jobs, scenarios = split_settings([words] if isinstance(words, str) else words)
    given = scenario if scenario is None or isinstance(scenario, Mapping) else Path(scenario)
    source = JobSource(job if isinstance(job, Mapping) else Path(job), jobs)
    return source, load_scenario(given, scenarios)
