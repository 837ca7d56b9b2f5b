"""Tries front ends, windows and models within a time limit, and writes the best job.

The search is greedy, and goes from cheap to dear: first the recipes that are solved in one round,
then other windows for the best so far, then the recipes that take long, at the best window.
"""

import glob
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from covey.errors import InputError
from covey.job import Job
from covey.job.traits import Trait
from covey.job_file import named_files, with_settings
from covey.logs.names import listed
from covey.outputs import Outputs, refuse_input, write_output
from covey.tasks import task_of
from simulations.engine.pools import Pool
from simulations.fleet.corpus import DataSource, classes_of
from simulations.fleet.scenario import Scenario
from simulations.fleet.splits import Split
from simulations.job_source import JobSource
from simulations.studies.search import CostedScore, Search, job_file, metric_for
from simulations.studies.space import Candidate
from simulations.studies.trials import TrialLog

_RECIPE_KEYS = "model.architecture", "model.options", "train.method", "train.warm_start"
_WINDOW_FACTORS = 2, 0.5, 4
_MOST_FOLDS = 3


class Tuning(msgspec.Struct, frozen=True):
    """The result of `covey tune`, as `--json` prints it."""

    metric: str
    best: dict[str, Any]
    job: str
    """The path of the best job file."""
    trials: list[CostedScore]
    """The best first."""
    out_of_time: bool
    """Whether some candidates were left untried."""


def _recipe(architecture: str, method: str = "", /, **options: int) -> Candidate:
    keys = {"model.architecture": architecture, "train.method": method}
    return {k: v for k, v in keys.items() if v} | {
        f"model.options.{k}": v for k, v in options.items()
    }


def _recipes(job: Job) -> tuple[list[Candidate], list[Candidate]]:
    """The quick ones, and the slow ones."""
    task = task_of(job)
    default = task.architecture_for(job.data)
    hybrid = _recipe("features", "local", width=64) | {"train.rounds": 20}
    if Trait.CLASSES in task.gives:
        options = [{}, {"spectrum": 32}, {"spectrum": 64, "envelope": 32}, {"kernels": 100}]
        slow = [hybrid, _recipe("features", kernels=500), *map(_recipe, (default, "tcn", "gru"))]
        return [_recipe("features", **each) for each in options], slow
    if Trait.VALUES in task.gives:
        solved = "linear", "features", *["autoregressive"] * task.predicts_channels
        slow = [_recipe(default), hybrid, *map(_recipe, ("mlp", "tcn", "gru"))]
        return [_recipe(each, "ridge") for each in solved], slow
    others = ("pca", "autoencoder") if task.has_threshold else ()
    return [], [*map(_recipe, others)]


def _apart(source: JobSource) -> tuple[JobSource, Candidate]:
    """The job without its recipe, and that recipe."""
    table = {k: dict(v) if isinstance(v, Mapping) else v for k, v in source.table().items()}
    own: Candidate = {}
    for section, _, key in (each.partition(".") for each in _RECIPE_KEYS):
        if (value := table.get(section, {}).pop(key, None)) is not None:
            inner = value.items() if isinstance(value, Mapping) else ()
            own |= {f"{section}.{key}.{k}": v for k, v in inner}
            own |= {} if isinstance(value, Mapping) else {f"{section}.{key}": value}
    return JobSource(table), own


def _candidates(
    job: Job, own: Candidate, keep: bool, best: Callable[[], Candidate]
) -> Iterator[list[Candidate]]:
    """In stages. Each is made once the one before has been scored. It may `keep` the model."""
    quick, slow = ([], []) if keep else _recipes(job)
    yield quick or [own]
    data, least = job.data, task_of(job).least_window
    yield [
        best()
        | {"data.window": window}
        | ({"data.stride": math.ceil(data.stride * factor)} if data.stride else {})
        for factor in _WINDOW_FACTORS
        if max(least, 1) <= (window := round(data.window * factor)) != data.window
    ]
    windows = {key: value for key, value in best().items() if key.startswith("data.")}
    yield [own, *(each | windows for each in slow)]


def tune(
    source: JobSource,
    fleet: Path,
    out: Path,
    pool: Pool,
    *,
    minutes: float,
    metric: str | None,
    split: Split,
    scenario: Scenario,
    on_trial: Callable[[float, str], None],
) -> Tuning:
    """`on_trial` is told the seconds that have passed, and what is being tried."""
    began, job, (bare, own) = time.time(), source.load(), _apart(source)
    until, metric, inputs = began + 60 * minutes, metric_for(job, metric), [fleet, *source.files]
    refuse_input(out, inputs, "-o")
    if not out.parent.is_dir():
        raise InputError(f"the folder of {out} does not exist", "Give -o another path.")
    Outputs(
        out.parent, "tune", [glob.escape(out.name)], flag="-o"
    )  # Refuses now, and not at the end.
    # An endless job is tried for its recipe's usual rounds.
    table = bare.table()
    if not job.train.rounds:
        table["train"] = {k: v for k, v in table["train"].items() if k != "rounds"}
    given = with_settings({}, source.settings).get("model", {})
    keep = "architecture" in given or any(section == "model" for section, _ in named_files(job))
    rows: list[CostedScore] = []
    with tempfile.TemporaryDirectory(prefix="covey-") as folder:
        log = TrialLog(Path(folder, "trials.jsonl"))
        search = Search(JobSource(table), fleet, pool, log, _MOST_FOLDS, metric, split, scenario)
        search.folds, search.vet = min(_MOST_FOLDS, max(2, len(search.sources()))), _vet(search)
        wave, untried = math.ceil(pool.workers / search.folds), False
        for stage in _candidates(job, own, keep, lambda: search.ranked(rows)[0].settings):
            fresh = [each for each in stage if each not in [row.settings for row in rows]]
            for at in range(0, len(fresh), wave):
                # Until there is a score to write, the limit does not hold.
                limit = until if any(row.score is not None for row in rows) else math.inf
                if untried := untried or time.time() >= limit:
                    break
                tried = fresh[at : at + wave]

                def show(done: int, total: int, name: str = describe(tried[0])) -> None:
                    on_trial(time.time() - began, name)

                rows.extend(search.score(tried, show, limit))
    ranked = search.final_ranking(rows)
    best = ranked[0]
    kept = {k: v for k, v in best.settings.items() if job.train.rounds or k != "train.rounds"}
    heading = f"# Written by `covey tune`: {metric} {best.score:.4g} on devices left out.\n"
    write_output(out, heading.encode() + job_file(bare, kept), "tune", "-o")
    return Tuning(
        metric, best.settings, str(out.resolve()), ranked, untried or time.time() >= until
    )


def describe(candidate: Candidate) -> str:
    words = (f"{key.rpartition('.')[2]}={value}" for key, value in candidate.items())
    return " ".join(words).replace("architecture=", "") or "the job as it is"


def _vet(search: Search) -> Callable[[Sequence[DataSource]], None]:
    """A window that loses a hard class, or a device, would win by that."""

    def vet(sources: Sequence[DataSource]) -> None:
        usual = search.sources()
        lost = {*classes_of(usual), *(each.name for each in usual)}
        if lost := lost - {*classes_of(sources), *(each.name for each in sources)}:
            raise InputError(f"it gives no window of {listed(sorted(lost))}")

    return vet
