"""Forecasts the speed at 207 road sensors 15 minutes ahead, with and without their graph.

    python -m benchmarks.roads DATA/roads [METHOD…] [--validate] [--seeds 0 1 2] [--set KEY=VALUE]

The last fifth of the rows is the test. --validate leaves that alone, and tests on the last fifth of
the rest: choose settings with that. Each method runs as `covey simulate` runs it.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from covey.data import Windows
from covey.evaluation import evaluate_each
from covey.job import Job
from covey.job_file import parse_job
from covey.predictor import Predictor
from simulations.engine.run import Run, running
from simulations.fleet.corpus import open_tests, read_sources
from simulations.fleet.graph import among_neighbours
from simulations.fleet.splits import Partition, Split

DATA = {"channels": ["speed"], "target": "speed", "window": 12, "stride": 1, "horizon": 3}
SPATIAL = "model.architecture=spatial"
METHODS = {
    "fleet": (SPATIAL,),
    "personal": (SPATIAL, 'personal.layers=["*"]'),
    "alone": (SPATIAL, "graph.mix=0", "graph.fleet=0"),
    "mixed": (SPATIAL, "graph.readings=false"),
    "readings": ("graph.readings=true",),
    "linear": ("graph.readings=true", "model.architecture=autoregressive"),
}
_SILENT, _DRAWS = 0.1, 5


def write_roads(roads: Path, folder: Path, *, validate: bool, sensors: int = 207) -> None:
    """A log for each sensor, in train/ and test/. A few sensors are ones that lie together."""
    names = (roads / "los_speed.csv").read_text().partition("\n")[0].split(",")
    speeds = np.loadtxt(roads / "los_speed.csv", delimiter=",", skiprows=1)
    speeds = speeds[: len(speeds) * 4 // 5] if validate else speeds
    weights = np.loadtxt(roads / "los_adj.csv", delimiter=",")
    nearest = np.argsort(-weights[(weights > 0).sum(1).argmax()], kind="stable")[:sensors]
    times, cut = 1_330_560_000 + 300 * np.arange(len(speeds)), len(speeds) * 4 // 5
    for part, rows in (("train", slice(cut)), ("test", slice(cut, None))):
        (folder / part).mkdir()
        for at in nearest:
            table, path = np.c_[times[rows], speeds[rows, at]], folder / part / f"{names[at]}.csv"
            np.savetxt(path, table, ["%d", "%.4f"], ",", header="time,speed", comments="")


def roads_job(roads: Path, settings: Sequence[str]) -> Job:
    graph = {"edges": str(roads / "los_adj.csv"), "names": str(roads / "los_speed.csv")}
    table = {"name": "roads", "data": DATA, "model": {"task": "forecast"}}
    has_graph = any(each.startswith("graph.") for each in settings)
    return parse_job(table | {"graph": graph} if has_graph else table, settings)


def scores(run: Run, tests: dict[str, Windows], silent: float = 0, seed: int = 0) -> dict:
    """Each device's model, on its own test rows. A silent one is still scored."""
    job, newest = run.aggregator.core.run.settings.job, run.newest_model()
    mute = random.Random(seed).sample(sorted(tests), round(silent * len(tests)))
    given = among_neighbours(job, tests, {k: [x] for k, x in tests.items() if k not in mute})
    pairs = [(Predictor(run.served(x) or newest), given[x.name]) for x in run.devices]
    return evaluate_each(job, pairs)


def rehearse(roads: Path, logs: Path, settings: Sequence[str]) -> dict[str, float]:
    job, began = roads_job(roads, settings), time.process_time()
    fleet = Partition(read_sources(logs / "train", job), Split(), job.train.seed)
    with running(job, fleet) as run:
        run.finish()
        cpu, count = time.process_time() - began, len(run.devices)
        tests = open_tests(logs / "test", run.aggregator.core.run.settings.job, fleet.names)
        found = scores(run, tests)
        if job.graph.readings:
            draws = (scores(run, tests, _SILENT, seed)["rmse"] for seed in range(_DRAWS))
            found |= {"some": statistics.mean(draws), "all": scores(run, tests, 1)["rmse"]}
        uplink = run.aggregator.core.fleet.roster.spent.total() / count
        direct = sum(each.direct for each in run.devices) / count
        return found | {"uplink": uplink, "direct": direct, "seconds": run.seconds, "cpu": cpu}


def rows(args: argparse.Namespace, logs: Path) -> Iterator[str]:
    yield "| Method | RMSE | By seed | kB with the aggregator | kB to neighbours | CPU s |"
    for name in args.methods or METHODS:
        basics = *METHODS[name], "train.devices_per_round=207", *args.set
        runs = [rehearse(args.roads, logs, (*basics, f"train.seed={x}")) for x in args.seeds]
        mean = {key: statistics.mean(each[key] for each in runs) for key in runs[0]}
        each = ", ".join(f"{x['rmse']:.3f}" for x in runs)
        costs = f"{mean['uplink'] / 1e3:.0f} | {mean['direct'] / 1e3:.0f} | {mean['cpu']:.0f}"
        yield f"| {name} | {mean['rmse']:.3f} | {each} | {costs} |"
        if "some" in mean:
            yield f"| {name}, 10% silent; all | {mean['some']:.3f}; {mean['all']:.3f} | | | | |"
    yield f"| persistence | {mean['persistence_rmse']:.3f} | | | | |"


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
