"""Each shape of learning side by side: accuracy, bytes and time, by the size of the fleet.

    python -m benchmarks.shapes DATA [SHAPE…] [--devices 1 3 5 21] [--validate] [--set KEY=VALUE]

The job is hapt's, and a fleet is its first so many training subjects. With --validate, the last
seven of those are scored in place of the test subjects. Each device has an LTE link and takes 2 s
for a piece of work. Bytes are MQTT's, both ways, for each device. A site's uplink goes down after
round 1, and is back for the last round. In a graph, the devices stand in a ring, and are scored by
the fleet's model, as the test subjects have none of their own.
"""

import argparse
import json
import statistics
import time
import tomllib
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

from aggregator.monitoring.status import read_status
from benchmarks.hapt import HAPT_JOB
from covey.datasets import open_dataset
from covey.evaluation import evaluate
from covey.job_file import parse_job
from covey.predictor import Predictor
from edge_agent.jobs.work import Survey
from edge_agent.jobs.worker import Worker
from simulations.engine.run import Run, running
from simulations.fleet.corpus import read_sources
from simulations.fleet.scenario import load_scenario
from simulations.fleet.splits import Partition, Split
from simulations.report.measures import final_model

CNN = "model.architecture=cnn", "train.method=local"
SHAPES = {
    "sync": CNN,
    "async": (*CNN, "aggregate.mode=async"),
    "solved": ("model.architecture=features",),
    "split": (CNN[0], "train.method=split"),
    "peer": (CNN[0], "aggregate.mode=peer", "train.rounds=3", "peer.rounds=57", "peer.after=10"),
    "graph": (CNN[0],),
}
_SCENARIO = {"link": "lte", "work_seconds": 2}


def bring_site_back(run: Run) -> None:
    """As soon as it has run its rounds, so that its time is that of the learning."""
    run.world.run(lambda: run.round == 1)
    for device in run.devices:
        device._outage(1)
    done = run.job.peer.rounds
    run.world.run(lambda: all(x.core.run.talk.progress.state.rounds == done for x in run.devices))
    for device in run.devices:
        device._outage(-1)


def rehearse(hapt: Path, shape: str, devices: int, settings: Sequence[str], validate: bool) -> dict:
    names = sorted(each.name for each in (hapt / "train").iterdir())
    ring = [[a, b, 1] for a, b in zip(names, [*names[1:devices], names[0]], strict=False)]
    graph = [f"graph.links={json.dumps(ring)}"] * (shape == "graph")
    keys = *SHAPES[shape], *graph, f"train.min_devices={devices}", *settings
    job, cpu, work = parse_job(tomllib.loads(HAPT_JOB), keys), [0.0], Worker.run

    def timed(worker: Worker, piece: object) -> object:
        began, outcome = time.thread_time(), work(worker, piece)
        cpu[0] += (time.thread_time() - began) * (not isinstance(piece, Survey))
        return outcome

    fleet = Partition(read_sources(hapt / "train", job)[:devices], Split(), job.train.seed)
    with (
        mock.patch.object(Worker, "run", timed),
        running(job, fleet, load_scenario(_SCENARIO), shortcuts=False) as run,
    ):
        if shape == "peer":
            bring_site_back(run)
        run.finish()
        records = run.aggregator.records
        model = Predictor(final_model(records, read_status(records, running=False)))
        tests = [hapt / "train" / x for x in names[-7:]] if validate else (hapt / "test").iterdir()
        parts = (open_dataset(each, job, held_out=0).train for each in tests)
        return {
            "accuracy": evaluate(model, job, *parts)["accuracy"],
            "uplink": run.aggregator.core.fleet.roster.spent.total() / devices,
            "direct": sum(each.direct for each in run.devices) / devices,
            "seconds": run.seconds,
            "cpu": cpu[0] / devices,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that has hapt/")
    parser.add_argument("shapes", nargs="*", help=f"of: {', '.join(SHAPES)}")
    parser.add_argument("--devices", nargs="+", type=int, default=[1, 3, 5, 21])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--validate", action="store_true")
    args = parser.parse_intermixed_args()
    print("| Shape | Devices | Accuracy | Uplink kB | Sent to devices, kB | Minutes | CPU s |")
    for shape in args.shapes or SHAPES:
        for devices in (x for x in args.devices if x > 1 or shape not in ("async", "graph")):
            runs = [
                rehearse(
                    args.data / "hapt",
                    shape,
                    devices,
                    (*args.set, f"train.seed={x}"),
                    args.validate,
                )
                for x in args.seeds
            ]
            mean = {key: statistics.mean(each[key] for each in runs) for key in runs[0]}
            spread = statistics.pstdev(each["accuracy"] for each in runs)
            cells = (
                f"{100 * mean['accuracy']:.1f} ± {100 * spread:.1f}",
                f"{mean['uplink'] / 1e3:,.0f}",
            )
            costs = f"{mean['direct'] / 1e3:,.0f} | {mean['seconds'] / 60:.1f} | {mean['cpu']:.2f}"
            print(f"| {shape} | {devices} | {' | '.join(cells)} | {costs} |", flush=True)


if __name__ == "__main__":
    main()
