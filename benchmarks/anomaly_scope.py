"""Compares the two values of `anomaly.scope`, on fleets of unlike and of alike devices.

    python benchmarks/anomaly_scope.py DATA/skab [--seeds 3] [--rounds 20]

Only SKAB's validation files are used. Each figure is the mean over the seeds. "Served" is the model
that each device runs, and "exported" is the fleet's one file, scored on the same logs.
"""

import argparse
import statistics
import tempfile
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import covey
from covey.datasets import open_dataset
from covey.evaluation import evaluate, job_of
from covey.predictor import Predictor
from simulations.examples import skab

MADE_UP = {
    "name": "pumps",
    "data": {"channels": ["flow", "heat"], "target": "fault", "window": 16, "stride": 4},
    "model": {"task": "anomaly"},
}


def experiments(data: Path, prefix: str, out: Path, seed: int) -> dict:
    """The validation experiments whose names start with `prefix`."""
    skab.lay_out(data, out, "validation")
    for path in (out / "fleet").iterdir():
        if not (path.name.startswith(prefix) and (out / "test" / path.name).exists()):
            path.unlink()
            (out / "test" / path.name).unlink(missing_ok=True)
    return tomllib.loads(skab.JOB)


def identical_pumps(rows: int, out: Path, seed: int) -> dict:
    """Eight draws from one process. Faults take turns: a shake, and a rise in heat."""
    random = np.random.default_rng(seed)
    for device in range(8):
        for part, count in (("fleet", rows), ("test", 4000)):
            steps = np.arange(count) + random.integers(10_000)
            fault = (part == "test") & (steps % 500 >= 400)
            shakes = fault & (steps // 500 % 2 == 0)
            swing = (2 + np.sin(steps / 70)) * np.sin(steps / 2)
            flow = swing + random.normal(0, 0.1 + 0.6 * shakes)
            heat = 300 + 5 * np.cos(steps / 2) + random.normal(4 * (fault & ~shakes), 0.5)
            path, columns = out / part / f"pump-{device}.csv", np.c_[flow, heat, fault]
            np.savetxt(path, columns, "%.7g", ",", header="flow,heat,fault", comments="")
    return MADE_UP


def figures(lay_out: Callable[[Path, int], dict], settings: dict, seed: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        fleet, test, out = (Path(folder, name) for name in ("fleet", "test", "out"))
        fleet.mkdir()
        test.mkdir()
        job, settings = lay_out(Path(folder), seed), {**settings, "train.seed": seed}
        report = covey.simulate(job, fleet, test=test, out=out, settings=settings, processes=1)
        model = Predictor.from_file(Path(report.model))
        exported = evaluate(model, job_of(model), open_dataset(test, job_of(model), None, 0).train)
    return [
        each[name] for each in (report.metrics, exported) for name in ("f1", "false_alarm_rate")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("skab", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    fleets = {
        "SKAB, pca": (partial(experiments, arguments.skab, ""), "pca"),
        "SKAB, autoencoder": (partial(experiments, arguments.skab, ""), "autoencoder"),
        "SKAB's valve runs, pca": (partial(experiments, arguments.skab, "valve"), "pca"),
        "identical, 4,000 rows": (partial(identical_pumps, 4000), "autoencoder"),
        "identical, 600 rows": (partial(identical_pumps, 600), "autoencoder"),
    }
    print(f"{'':32}served: F1  false alarms   exported: F1  false alarms")
    for name, (lay_out, architecture) in fleets.items():
        for scope in ("fleet", "device"):
            settings = {
                "anomaly.scope": scope,
                "model.architecture": architecture,
                "train.rounds": arguments.rounds,
            }
            runs = [figures(lay_out, settings, seed) for seed in range(arguments.seeds)]
            means = map(statistics.mean, zip(*runs, strict=True))
            row = "{:10.2f}{:14.1%}{:15.2f}{:14.1%}".format(*means)
            print(f"{name:25}{scope:7}{row}", flush=True)


if __name__ == "__main__":
    main()
