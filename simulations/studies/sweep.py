"""Scores the settings that a user lists, and writes the best job file."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from covey.errors import InputError
from covey.outputs import Outputs
from simulations.engine.pools import Pool
from simulations.fleet.scenario import Scenario
from simulations.fleet.splits import Split
from simulations.job_source import JobSource
from simulations.outputs import check_apart
from simulations.studies.search import CandidateScore, Search, job_file, metric_for
from simulations.studies.space import Candidate
from simulations.studies.trials import TrialLog

_BEST = "best.toml"
_HEADING = "# Written by `covey sweep`:"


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
    metric = metric_for(source.load(), metric)
    search = Search(source, fleet, pool, log, folds, metric, split, scenario)
    search.check_any(candidates)
    costed = search.final_ranking(search.score(candidates, on_trial))
    rows = msgspec.convert(msgspec.to_builtins(costed, enc_hook=str), list[CandidateScore])
    heading = f"{_HEADING} {metric} {rows[0].score:.4g} over {folds} folds.\n"
    outputs.write({_BEST: heading.encode() + job_file(source, rows[0].settings)})
    return Ranking(metric, rows[0].settings, str((out / _BEST).resolve()), rows, search.resumed)


def _outputs(out: Path, source: JobSource, fleet: Path, tried: Sequence[Candidate]) -> Outputs:
    def before_manifests(path: Path) -> bool:
        heading, _, text = path.read_bytes().partition(b"\n")
        for candidate in tried if heading.startswith(_HEADING.encode()) else ():
            with contextlib.suppress(InputError):
                if text == job_file(source, candidate):
                    return True
        return False

    return Outputs(out, "sweep", [_BEST], inputs=[fleet, *source.files], is_ours=before_manifests)
