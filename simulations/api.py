"""The Python API's functions. `covey simulate` and `covey sweep` are thin shells over them."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from simulations import rehearsal
from simulations.commands.progress import Bars
from simulations.engine.pools import open_pool
from simulations.fleet.scenario import Scenario, load_scenario, part_settings
from simulations.fleet.splits import Split
from simulations.job_source import JobSource
from simulations.report.records import Report
from simulations.studies import sweep as search
from simulations.studies.space import as_settings, candidates, parse_space
from simulations.studies.sweep import Ranking

Place = str | os.PathLike[str]
Table = Mapping[str, Any]


def simulate(
    job: Place | Table,
    fleet: Place,
    *,
    test: Place | None = None,
    out: Place = "covey-simulation",
    settings: Table | Iterable[str] = (),
    devices: int | None = None,
    split: str = "file",
    alpha: float | None = None,
    windows: int | None = None,
    scenario: Place | Table | None = None,
    compare: bool = False,
    processes: int | None = None,
    cluster: str | None = None,
    progress: bool = False,
) -> Report:
    """Rehearse a job on a folder of logs, as `covey simulate` does. See docs/python.md."""
    source, conditions = _load(job, scenario, settings)
    loaded, division = source.load(), Split(devices, split, alpha, windows)
    with ExitStack() as stack:
        pool = stack.enter_context(open_pool(processes, cluster))
        bars = stack.enter_context(Bars(shown=progress))
        bars.update("round", 0, loaded.train.rounds)
        return rehearsal.simulate(
            loaded,
            Path(fleet),
            Path(out),
            None if test is None else Path(test),
            bars.warn,
            lambda round: bars.update("round", round, loaded.train.rounds),
            split=division,
            scenario=conditions,
            pool=pool,
            on_compared=(lambda *count: bars.update("compare", *count)) if compare else None,
        )


def sweep(
    job: Place | Table,
    fleet: Place,
    space: Mapping[str, str | Iterable[Any]],
    *,
    random: int | None = None,
    folds: int = 3,
    metric: str | None = None,
    out: Place = "covey-sweep",
    settings: Table | Iterable[str] = (),
    devices: int | None = None,
    split: str = "file",
    alpha: float | None = None,
    windows: int | None = None,
    scenario: Place | Table | None = None,
    processes: int | None = None,
    cluster: str | None = None,
    progress: bool = False,
) -> Ranking:
    """Search a job's settings, as `covey sweep` does. See docs/python.md."""
    source, conditions = _load(job, scenario, settings)
    tried = candidates(parse_space(space), random, source.load().train.seed)
    division = Split(devices, split, alpha, windows)
    with open_pool(processes, cluster) as pool, Bars(shown=progress) as bars:
        return search.sweep(
            source,
            Path(fleet),
            Path(out),
            tried,
            pool,
            folds=folds,
            metric=metric,
            split=division,
            scenario=conditions,
            on_trial=lambda *count: bars.update("trial", *count),
        )


def _load(
    job: Place | Table, scenario: Place | Table | None, settings: Table | Iterable[str]
) -> tuple[JobSource, Scenario]:
    words = as_settings(settings) if isinstance(settings, Mapping) else settings
    jobs, scenarios = part_settings([words] if isinstance(words, str) else words)
    given = scenario if scenario is None or isinstance(scenario, Mapping) else Path(scenario)
    source = JobSource(job if isinstance(job, Mapping) else Path(job), jobs)
    return source, load_scenario(given, scenarios)
