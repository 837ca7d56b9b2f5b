"""What one masked round costs a device, by the size of its group, beside Flower's SecAgg+.

    python benchmarks/masking_cost.py [--devices 10 100 1000] [--flower PYTHON --flower-devices 10]

The real cores run one round of the default model in virtual time, with real signatures. Time is the
CPU that a core takes, without training. Bytes are MQTT's, without the plan that is sent once.
Exits 1 if either grows faster than the square of the logarithm.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from hapt import WATCH_JOB

from covey.data import Dataset
from covey.datasets import open_dataset
from covey.job_file import parse_job
from covey.privacy.graph import graph_for
from edge_agent.jobs.runtime import Runtime
from edge_agent.session.identity import Identity
from simulations.demo import smartwatch
from simulations.virtual import AggregatorHost, DeviceHost, World

Costs = dict[str, Any]


def timed(host: AggregatorHost | DeviceHost, clock: dict[str, float], side: str) -> None:
    handle = host.core.handle

    def handling(*arguments: Any) -> Any:
        began = time.process_time()
        effects = handle(*arguments)
        clock[side] += time.process_time() - began
        return effects

    host.core.handle = handling


def covey_round(devices: int, data: Dataset) -> Costs:
    summary, channels = data.summary(), tomllib.loads(WATCH_JOB)["data"]["channels"]
    table = tomllib.loads(WATCH_JOB) | {
        "train": {"min_devices": devices, "devices_per_round": devices, "steps": 1},
        "privacy": {
            "secure_aggregation": True,
            "classes": list(summary.classes),
            "normalisation": {name: [0, 1] for name in channels},
        },
    }
    job, world, runtime, clock = parse_job(table), World(0), Runtime(), Counter[str]()
    aggregator = AggregatorHost(world, job)
    aggregator.start()
    timed(aggregator, clock, "aggregator")
    for index in range(devices):
        identity = Identity(f"d{index}", world.secret(f"d{index}"), aggregator.token())
        host = DeviceHost(world, identity, lambda _: data, runtime)
        host.start()
        timed(host, clock, "device")
    run, roster = aggregator.core.run, aggregator.core.fleet.roster
    progress = run.rounds.progress

    def spent() -> list[int]:
        kinds = [ways for each in roster.devices.values() for ways in each.traffic.values()]
        return [sum(way) for way in zip(*kinds, strict=True)]

    world.run(lambda: bool(run.rounds.open) and not run.reviews)
    clock.clear()
    before = spent()
    assert world.run(lambda: progress.round == 1, 3600), progress.waiting
    up, down = (after - then for after, then in zip(spent(), before, strict=True))
    return {"up": up, "down": down, "weights": run.revisions.codec.size, **clock}


def flower_round(python: str, devices: int, weights: int, degree: int, threshold: int) -> Costs:
    script = Path(__file__).with_name("masking_cost_flower.py")
    quiet = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    words = [python, "-P", script, *map(str, (devices, weights, degree + 1, threshold))]
    done = subprocess.run(words, env=os.environ | quiet, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", nargs="+", type=int, default=[10, 100, 1000])
    parser.add_argument("--flower", metavar="PYTHON", help="of an environment that has flwr")
    parser.add_argument("--flower-devices", nargs="+", type=int, default=[10])
    args = parser.parse_args()
    print("| | Devices | Neighbours | Threshold | Device ms | kB up | kB down | Aggregator ms |")
    each: dict[int, tuple[float, float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        smartwatch.write_logs(Path(folder))
        job = parse_job(tomllib.loads(WATCH_JOB))
        data = open_dataset(Path(folder, "fleet", "wearer-01"), job)
        for devices in args.devices:
            graph = graph_for(devices, job.privacy.corrupt, job.privacy.dropouts)
            assert graph is not None
            ours, shape = covey_round(devices, data), (graph.degree, graph.threshold)
            rows = {"Covey": ours}
            if args.flower and devices in args.flower_devices:
                rows["Flower"] = flower_round(args.flower, devices, ours["weights"], *shape)
            for name, costs in rows.items():
                parts = [1e3 * costs["device"], costs["up"] / 1e3, costs["down"] / 1e3]
                figures = (f"{x / devices:.1f}" for x in (*parts, 1e3 * costs["aggregator"]))
                print("", name, devices, *shape, *figures, "", sep=" | ", flush=True)
            each[devices] = ours["device"] / devices, (ours["up"] + ours["down"]) / devices
    least, most = min(each), max(each)
    growth = max(large / small for large, small in zip(each[most], each[least], strict=True))
    return int(growth > (math.log(most) / math.log(least)) ** 2)


if __name__ == "__main__":
    sys.exit(main())
