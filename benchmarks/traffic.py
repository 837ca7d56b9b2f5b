"""Accuracy against whole-run traffic, for the model that a fleet really releases.

    python benchmarks/traffic.py RESULTS.jsonl --hapt DIR [--ratios 1 100 default max] [--tenth]

Each run is added to RESULTS, and one that is already there is not repeated. Without --hapt, it
runs on the demo's data. --validate leaves the test devices alone, and scores on a third of the
training devices instead, a different third for each seed: choose settings with that.
Exits 1 if a ratio of 100 is missed, or costs a point or more, with every device in every round.
"""

import argparse
import functools
import itertools
import json
import statistics
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from hapt import HAPT_JOB, WATCH_JOB

from aggregator.monitoring.lineage import render_entry
from aggregator.monitoring.status import read_status
from covey.data import Dataset
from covey.datasets import open_dataset
from covey.evaluation import evaluate
from covey.job import Job
from covey.job_file import parse_job
from covey.predictor import Predictor
from edge_agent.jobs.runtime import Runtime
from edge_agent.session.identity import Identity
from simulations.demo import smartwatch
from simulations.virtual import AggregatorHost, DeviceHost, World

GOOD_ENOUGH = 0.88
RATIO_SETTINGS = {"default": [], "max": ["compression.ratio=1e9"]}
Run = dict[str, Any]


def run_fleet(job: Job, fleet: dict[str, Dataset], test: list[Dataset]) -> Run:
    world, runtime = World(job.train.seed), Runtime()
    aggregator = AggregatorHost(world, job)
    aggregator.start()
    for name, dataset in fleet.items():
        identity = Identity(name, world.secret(name), aggregator.token())
        DeviceHost(world, identity, lambda _, own=dataset: own, runtime).start()
    core, releases = aggregator.core, []
    store, devices = core.run.releases, core.run.participants.by_address.values()

    def accuracy(entry: Any) -> float:
        model = Predictor(render_entry(aggregator.records, entry))
        return evaluate(model, job, *(each.train for each in test))["accuracy"]

    def news() -> bool:
        live = store.live
        fresh = live and (not releases or releases[-1]["round"] != live.round)
        return bool(fresh and all(each.reported.release >= live.number for each in devices))

    while not core.done or news():
        if not world.run(lambda: core.done or news(), 86400):
            sys.exit(f"the fleet is stuck: {core.run.rounds.progress.waiting}")
        if news():
            live, spent = store.live, core.fleet.roster.spent.total()
            releases.append({"round": live.round, "bytes": spent, "accuracy": accuracy(live)})
    traffic = read_status(aggregator.records, running=False).traffic
    return {
        "weights": core.run.revisions.codec.size,
        "up": traffic.up,
        "down": traffic.down,
        "dense": traffic.dense,
        "by_kind": traffic.by_kind,
        "releases": releases,
        "last_round_accuracy": accuracy(list(store.entries.values())[-1]),
    }


def measure(key: Run, text: str, train: Path, test: Path) -> Run:
    logs, seed = sorted(train.iterdir()), key["seed"]
    scored = logs[seed % 3 :: 3] if key["validate"] else [test]
    logs = [each for each in logs if each not in scored]
    settings = [f"train.seed={seed}", f"train.min_devices={len(logs)}", *key["set"]]
    settings += RATIO_SETTINGS.get(key["ratio"], [f"compression.ratio={key['ratio']}"])
    if key["tenth"]:
        settings.append(f"train.devices_per_round={max(1, round(len(logs) / 10))}")
    job = parse_job(tomllib.loads(text), settings)
    fleet = {each.name: opened(each, text, tuple(key["set"]), None) for each in logs}
    return run_fleet(job, fleet, [opened(each, text, tuple(key["set"]), 0) for each in scored])


@functools.cache
def opened(logs: Path, text: str, settings: tuple[str, ...], held_out: float | None) -> Dataset:
    return open_dataset(logs, parse_job(tomllib.loads(text), settings), held_out=held_out)


def ratio_of(run: Run) -> float:
    return run["dense"] / (run["up"] + run["down"])


def accuracy_of(run: Run) -> float:
    return 100 * run["releases"][-1]["accuracy"] if run["releases"] else 0.0


def mean(runs: list[Run], figure: Any) -> float:
    return statistics.mean(map(figure, runs))


def row(runs: list[Run]) -> str:
    firsts = [
        next((each["bytes"] for each in run["releases"] if each["accuracy"] >= GOOD_ENOUGH), None)
        for run in runs
    ]
    reached = [each for each in firsts if each]
    cells = [
        runs[0]["key"]["ratio"],
        f"{mean(runs, ratio_of):.1f}",
        f"{mean(runs, lambda run: run['up']) / 1e6:.3g}",
        f"{mean(runs, lambda run: run['down']) / 1e6:.3g}",
        f"{mean(runs, accuracy_of):.2f}",
        ", ".join(f"{accuracy_of(run):.1f}" for run in runs),
        f"{100 * mean(runs, lambda run: run['last_round_accuracy']):.2f}",
        f"{statistics.mean(reached) / 1e6:.3g} ({len(reached)})" if reached else "never",
    ]
    return f"| {' | '.join(cells)} |"


def read_runs(results: Path) -> list[Run]:
    lines = results.read_text().splitlines() if results.exists() else []
    return [json.loads(line) for line in lines]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--hapt", type=Path, help="a folder with train/ and test/")
    parser.add_argument("--ratios", nargs="+", default=["1", "100"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--tenth", action="store_true", help="choose a tenth of the devices")
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE")
    args = parser.parse_args()
    base = {"data": "hapt" if args.hapt else "demo", "tenth": args.tenth}
    base |= {"validate": args.validate, "set": args.set}
    table: dict[str, list[Run]] = {ratio: [] for ratio in args.ratios}
    with tempfile.TemporaryDirectory() as folder:
        if args.hapt:
            source = HAPT_JOB, args.hapt / "train", args.hapt / "test"
        else:
            smartwatch.write_logs(Path(folder))
            source = WATCH_JOB, Path(folder, "fleet"), Path(folder, "test")
        for ratio, seed in itertools.product(args.ratios, args.seeds):
            key = base | {"ratio": ratio, "seed": seed}
            run = next((each for each in read_runs(args.results) if each["key"] == key), None)
            if run is None:
                run = {"key": key, **measure(key, *source)}
                with args.results.open("a") as file:
                    print(json.dumps(run), file=file)
            table[ratio].append(run)
    print(
        "| Asked | Reached | MB up | MB down | Accuracy | By seed | Last round | MB to 88% (runs) |"
    )
    print("|---" * 8 + "|", *map(row, table.values()), sep="\n")
    if args.tenth or not {"1", "100"} <= table.keys():
        return 0
    lost = mean(table["1"], accuracy_of) - mean(table["100"], accuracy_of)
    return int(lost >= 1 or min(map(ratio_of, table["100"])) < 100)


if __name__ == "__main__":
    sys.exit(main())
