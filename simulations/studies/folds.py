"""One trial of a sweep: train without a fold of the devices, then score on that fold."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from aggregator.monitoring.status import read_status
from covey.errors import CoveyError, InputError
from covey.evaluation import evaluate
from covey.predictor import Predictor
from simulations.engine.run import running
from simulations.fleet.corpus import Source
from simulations.fleet.scenario import Scenario
from simulations.fleet.splits import Division, Split
from simulations.report.measures import final_model
from simulations.studies.luggage import Luggage
from simulations.studies.recipes import for_fleet_of


class Result(msgspec.Struct, frozen=True):
    metrics: dict[str, float | None] = {}
    traffic: int = 0
    released: bool = False
    error: str = ""


@dataclass(frozen=True)
class Trial:
    luggage: Luggage
    split: Split
    scenario: Scenario
    held_back: tuple[str, ...]


def deal_folds(names: Sequence[str], folds: int, seed: int) -> list[tuple[str, ...]]:
    if not 2 <= folds <= len(names):
        raise InputError(
            f"can't make {folds} folds of {len(names)} device(s) with readable logs",
            "Cross-validation needs at least 2 folds, and a sub-folder or file for each.",
        )
    shuffled = random.Random(f"{seed} folds").sample(sorted(names), len(names))
    return [tuple(sorted(shuffled[first::folds])) for first in range(folds)]


def run_trial(sources: Sequence[Source], trial: Trial) -> Result:
    try:
        return _run(sources, trial)
    except CoveyError as error:
        return Result(error=error.one_line)


def _run(sources: Sequence[Source], trial: Trial) -> Result:
    unseen = [each for each in sources if each.name in trial.held_back]
    kept = [each for each in sources if each.name not in trial.held_back]
    if not kept or not unseen:
        raise InputError("with these settings, too few devices have windows")
    with trial.luggage.opened() as job:
        fleet = Division(kept, trial.split, job.train.seed)
        job = for_fleet_of(job, len(fleet.names))
        with running(job, fleet, trial.scenario.lenient()) as run:
            run.finish()
    status = read_status(run.aggregator.records, running=False)
    model = Predictor(final_model(run.aggregator.records, status))
    parts = [each.sets[key] for each in unseen for key in ("train", "held_out")]
    traffic = status.traffic.up + status.traffic.down
    return Result(dict(evaluate(model, job, *parts)), traffic, status.release is not None)
