"""Forecasts the speed at 207 road sensors over the next 15 minutes, with and without their graph.

    python -m benchmarks.roads DATA/roads [METHOD…] [--validate] [--seeds 0 1 2] [--set KEY=VALUE]

The last fifth of the rows is the test. --validate leaves that alone, and tests on the last fifth of
the rest: choose settings with that. Each method runs as `covey simulate` runs it. The RMSE is
over all three steps of 5 minutes, as T-GCN reports it, and then of the last alone.
"""

import argparse
import random
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from aggregator.monitoring.lineage import read_model
from covey.data import Windows
from covey.evaluation import evaluate_each
from covey.job import Job
from covey.job_file import parse_job
from covey.predictor import Predictor
from simulations.engine.run import Run, running
from simulations.fleet.corpus import open_tests, read_sources
from simulations.fleet.graph import among_neighbours
from simulations.fleet.scenario import load_scenario
from simulations.fleet.splits import Partition, Split

DATA = {"channels": ["speed"], "target": "speed", "window": 12, "stride": 1}
GRAPH = "graph.readings=true"
METHODS = {
    "readings": (GRAPH,),
    "mixed": (GRAPH,),
    "unmixed": (GRAPH, "graph.mix=0"),
    "alone": (GRAPH, "graph.mix=0", "graph.fleet=0"),
    "plain": (),
}
"""Only in the first do devices share their readings. The last has no graph, and is solved."""
_SILENT, _DRAWS = 0.1, 5


def write_roads(roads: Path, folder: Path, *, validate: bool) -> None:
    """A log for each sensor, in train/ and test/."""
    names = (roads / "los_speed.csv").read_text().partition("\n")[0].split(",")
    speeds = np.loadtxt(roads / "los_speed.csv", delimiter=",", skiprows=1)
    speeds = speeds[: len(speeds) * 4 // 5] if validate else speeds
    times, cut = 1_330_560_000 + 300 * np.arange(len(speeds)), len(speeds) * 4 // 5
    for part, rows in (("train", slice(cut)), ("test", slice(cut, None))):
        (folder / part).mkdir()
        for at, name in enumerate(names):
            table, path = np.c_[times[rows], speeds[rows, at]], folder / part / f"{name}.csv"
            np.savetxt(path, table, ["%d", "%.4f"], ",", header="time,speed", comments="")


def roads_job(roads: Path, settings: Sequence[str]) -> Job:
    graph = {"edges": str(roads / "los_adj.csv"), "names": str(roads / "los_speed.csv")}
    table = {"name": "roads", "data": DATA, "model": {"task": "forecast"}, "forecast": {"steps": 3}}
    has_graph = any(each.startswith("graph.") for each in settings)
    return parse_job(table | {"graph": graph} if has_graph else table, settings)


def scores(
    run: Run, tests: dict[str, Windows], silent: float, seed: int = 0, *, own: bool = True
) -> dict:
    """Each device's model, or else the fleet's, on its test rows. A silent one is still scored."""
    job, fleets = run.aggregator.core.run.settings.job, read_model(run.aggregator.records)
    mute = random.Random(seed).sample(sorted(tests), round(silent * len(tests)))
    given = among_neighbours(job, tests, {k: [x] for k, x in tests.items() if k not in mute})
    pairs = [(Predictor(run.served(x) if own else fleets), given[x.name]) for x in run.devices]
    last = [model(x.take(np.arange(len(x))))[:, -1] - x.targets[:, -1] for model, x in pairs]
    return evaluate_each(job, pairs) | {"last": float(np.sqrt(np.mean(np.square(last))))}


def rehearse(roads: Path, logs: Path, settings: Sequence[str], *, shared: bool) -> dict[str, float]:
    job, scenario = roads_job(roads, settings), load_scenario({"shares_readings": shared})
    fleet = Partition(read_sources(logs / "train", job), Split(), job.train.seed)
    with running(job, fleet, scenario) as run:
        run.finish()
        tests = open_tests(logs / "test", run.aggregator.core.run.settings.job, fleet.names)
        found, count = scores(run, tests, not shared), len(run.devices)
        found |= {"fleet": scores(run, tests, not shared, own=False)["rmse"]}
        if shared:
            draws = (scores(run, tests, _SILENT, seed)["rmse"] for seed in range(_DRAWS))
            found |= {"some": statistics.mean(draws), "all": scores(run, tests, 1)["rmse"]}
        uplink = run.aggregator.core.fleet.roster.spent.total() / count
        direct = sum(each.direct for each in run.devices) / count
        return found | {"uplink": uplink, "direct": direct, "seconds": run.seconds}


def rows(args: argparse.Namespace, logs: Path) -> Iterator[str]:
    yield "| Method | RMSE | By seed | Last step | Fleet's model | Uplink kB | To neighbours, kB |"
    for name in args.methods or METHODS:
        keys, shared = (
            (*METHODS[name], "train.devices_per_round=207", *args.set),
            name == "readings",
        )
        runs = [
            rehearse(args.roads, logs, (*keys, f"train.seed={x}"), shared=shared)
            for x in args.seeds
        ]
        mean = {key: statistics.mean(each[key] for each in runs) for key in runs[0]}
        each = ", ".join(f"{x['rmse']:.3f}" for x in runs)
        errors = f"{mean['rmse']:.3f} | {each} | {mean['last']:.3f} | {mean['fleet']:.3f}"
        yield f"| {name} | {errors} | {mean['uplink'] / 1e3:.0f} | {mean['direct'] / 1e3:.0f} |"
        if shared:
            yield f"| {name}, 10% silent; all silent | {mean['some']:.3f}; {mean['all']:.3f} |"
    yield f"| persistence | {mean['persistence_rmse']:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roads", type=Path)
    parser.add_argument("methods", nargs="*", help=f"of: {', '.join(METHODS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--validate", action="store_true")
    args = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        write_roads(args.roads, Path(folder), validate=args.validate)
        for row in rows(args, Path(folder)):
            print(row, flush=True)


if __name__ == "__main__":
    main()
