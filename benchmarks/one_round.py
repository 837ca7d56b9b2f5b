"""The solved head beside gradient rounds: accuracy on devices that never trained, and MQTT bytes.

    python -m benchmarks.one_round RESULTS.jsonl --hapt DIR --bearings DIR [ROW…] [--plot FILE]

Each run is added to RESULTS, and one that is already there is not repeated. A ROW is a word in the
titles of the rows to run. --validate leaves the test devices alone, and scores on a part of the
training ones, another for each seed: choose settings with that. --plot needs matplotlib.
"""

import argparse
import functools
import itertools
import json
import statistics
import tempfile
import tomllib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.io import wavfile

import covey
from aggregator.monitoring.status import read_status
from benchmarks.hapt import HAPT_JOB
from benchmarks.strategies.harness import VirtualFleet, with_windows
from covey.data import Dataset
from covey.datasets import open_dataset
from covey.drafting.draft import draft_job
from covey.evaluation import evaluate
from covey.job_file import parse_job
from simulations.demo import smartwatch
from simulations.fleet.distortions import mislabelled

Devices = dict[str, Dataset]
FLOWER = 313e6, 93.3
"""Its bytes and accuracy on hapt, from against_flower.py."""
SOLVED, HYBRID, ASYNC = (
    "model.architecture=features",
    "model.architecture=hybrid",
    "aggregate.mode=async",
)
KERNELS = SOLVED, "model.options.kernels=500"


def _keep(dataset: Dataset, chosen: Callable[[np.ndarray], np.ndarray]) -> Dataset:
    parts = dataset.train, dataset.held_out
    return with_windows(dataset, *(each.subset(chosen(each.targets)) for each in parts))


def split_in_pairs(devices: Devices, random: np.random.Generator) -> Devices:
    """All the windows: each subject becomes three devices, of two classes each."""
    return {
        f"{name}-{at}": _keep(each, functools.partial(np.isin, test_elements=pair))
        for name, each in devices.items()
        for at, pair in enumerate(random.permutation(6).reshape(3, 2))
    }


def one_pair(devices: Devices, random: np.random.Generator) -> Devices:
    """A third of the windows: each subject keeps two classes."""
    pairs = itertools.cycle(random.permutation(list(itertools.combinations(range(6), 2))))
    return {
        n: _keep(d, functools.partial(np.isin, test_elements=next(pairs)))
        for n, d in devices.items()
    }


def a_third(devices: Devices, random: np.random.Generator) -> Devices:
    return {
        n: _keep(d, lambda labels: random.random(len(labels)) < 1 / 3) for n, d in devices.items()
    }


def few_labels(devices: Devices, random: np.random.Generator) -> Devices:
    """5% of each subject's windows, and none held out."""
    kept = {}
    for name, each in devices.items():
        count = round(0.05 * (len(each.train) + len(each.held_out)))
        chosen = np.sort(random.choice(len(each.train), count, replace=False))
        kept[name] = with_windows(each, each.train.subset(chosen), each.held_out.subset(chosen[:0]))
    return kept


def flipped(devices: Devices, random: np.random.Generator) -> Devices:
    """A fifth of the devices, rounded up, call each class by the next one's name."""
    changed = dict(devices)
    for name in random.choice(sorted(devices), -(-len(devices) // 5), replace=False).tolist():
        each = changed.pop(name)
        parts = (mislabelled(part, each.train.classes) for part in (each.train, each.held_out))
        changed[f"flipped {name}"] = with_windows(each, *parts)
    return changed


CHANGES = {each.__name__: each for each in (split_in_pairs, one_pair, a_third, few_labels, flipped)}
ROWS = [
    ("solved", "hapt", "", SOLVED),
    ("solved", "watch", "", SOLVED),
    ("solved, lossless", "hapt", "", SOLVED, "compression.ratio=1"),
    ("solved, 1,500 bytes", "hapt", "", SOLVED, "compression.update_bytes=1500"),
    ("solved, kernels", "hapt", "", *KERNELS),
    ("solved, kernels", "watch", "", *KERNELS),
    ("solved, from init", "bearings", ""),
    *(
        (f"solved, {name}", "hapt", name, SOLVED)
        for name in ("split_in_pairs", "one_pair", "a_third")
    ),
    ("solved, few labels", "hapt", "few_labels", SOLVED, "release.rule=always"),
    (
        "solved, few labels, kernels",
        "hapt",
        "few_labels",
        SOLVED,
        "model.options.kernels=200",
        "release.rule=always",
    ),
    ("solved, flipped", "hapt", "flipped", SOLVED),
    ("solved, masked", "hapt", "", SOLVED, "privacy.secure_aggregation=true"),
    *(
        (title, data, change, *settings)
        for data in ("watch", "hapt")
        for title, change, *settings in (
            (
                "solved, then trained",
                "",
                SOLVED,
                "model.options.width=64",
                "train.method=local",
                "train.rounds=20",
            ),
            ("neural, cnn", "", "model.architecture=cnn"),
            ("neural, hybrid", "", HYBRID),
            ("neural, async", "", HYBRID, ASYNC),
            ("neural, async, uneven", "uneven", HYBRID, ASYNC),
        )
    ),
]


@functools.cache
def _opened(logs: Path, text: str, held_out: float | None) -> Dataset:
    return open_dataset(logs, parse_job(tomllib.loads(text)), held_out=held_out)


def measure(text: str, train: list[Path], test: list[Path], seed: int, row: tuple) -> dict:
    (_, _, change, *settings), random = row, np.random.default_rng(seed)
    devices = {each.name: _opened(each, text, None) for each in train}
    devices = CHANGES[change](devices, random) if change in CHANGES else devices
    settings += [f"train.seed={seed}", f"train.min_devices={len(devices)}"]
    settings += [f"model.options.seed={seed}"] * any("kernels" in each for each in settings)
    fleet = VirtualFleet(parse_job(tomllib.loads(text), settings), devices)
    speeds = random.permutation(np.geomspace(1, 10, len(devices))) if change == "uneven" else ()
    for host, seconds in zip(fleet.hosts.values(), speeds, strict=False):
        host.work_seconds = float(seconds)
    status = read_status(fleet.finish().aggregator.records, running=False)
    windows = [_opened(each, text, 0).train for each in test]
    model, named = fleet.released(), {each.id for each in status.devices if each.reason}
    said = np.concatenate([model(each.take(np.arange(len(each)))) for each in windows])
    return {
        "accuracy": 100 * evaluate(model, fleet.job, *windows)["accuracy"],
        "bytes": status.traffic.up + status.traffic.down,
        "confidence": 100 * float(said.max(1).mean()),
        "misnamed": len(named ^ {name for name in devices if name.startswith("flipped")}),
    }


def from_init(bearings: Path, seed: int, folder: Path) -> dict:
    """The same samples as CSV, with the job that `covey init` writes."""
    for recording in bearings.glob("*/*/*.wav"):
        rate, values = wavfile.read(recording)
        log = folder / "bearings" / recording.relative_to(bearings).with_suffix(".csv")
        log.parent.mkdir(parents=True, exist_ok=True)
        lines = (f"{at / rate:.7f},{x:.6f},{recording.stem}\n" for at, x in enumerate(values))
        log.write_text("time,accel,fault\n" + "".join(lines))
    draft, out = draft_job(folder / "bearings"), folder / "out"
    report = covey.simulate(
        draft.table,
        draft.fleet,
        test=draft.test,
        out=out,
        settings={"train.seed": seed},
        processes=1,
    )
    return {
        "accuracy": 100 * report.metrics["accuracy"],
        "bytes": report.traffic.up + report.traffic.down,
    }


def plot(means: dict[tuple[str, str], tuple[float, float]], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7.5, 3.8), layout="constrained")
    series = {
        "Covey, solved in one round": ("solved, 1,500 bytes", "solved", "solved, kernels"),
        "Covey, 60 gradient rounds": ("neural, cnn", "neural, hybrid"),
    }
    points = {label: {t: means[t, "hapt"] for t in titles} for label, titles in series.items()}
    for label, own in (points | {"Flower, 60 rounds of FedAvg": {"cnn": FLOWER}}).items():
        axes.plot(*zip(*own.values(), strict=True), "o", label=label)
        for title, place in own.items():
            name = "default" if title == "solved" else title.rpartition(", ")[2]
            axes.annotate(name, place, (7, -3), textcoords="offset points", fontsize=9)
    axes.set(xscale="log", xlim=(1e5, 1e9), xlabel="bytes for the whole fleet, both ways")
    axes.set(ylabel="accuracy on 9 test subjects, %", title="hapt: 21 devices")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("rows", nargs="*")
    parser.add_argument("--hapt", type=Path, required=True, help="a folder with train/ and test/")
    parser.add_argument("--bearings", type=Path, required=True, help="the same, of WAV files")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--plot", type=Path)
    args, means = parser.parse_intermixed_args(), {}
    print(
        "| Data | Recipe | Accuracy | By seed | kB | Confidence | Misnamed |",
        "|---" * 7 + "|",
        sep="\n",
    )
    with tempfile.TemporaryDirectory() as scratch:
        smartwatch.write_logs(folder := Path(scratch))
        places = {
            "hapt": (HAPT_JOB, args.hapt / "train", args.hapt / "test", 3),
            "watch": (smartwatch.JOB, folder / "fleet", folder / "test", 4),
        }

        def run(row: tuple, seed: int) -> dict:
            if row[1] not in places:
                return from_init(args.bearings, seed, folder)
            text, train, test, parts = places[row[1]]
            logs = sorted(train.iterdir())
            scored = logs[seed % parts :: parts] if args.validate else sorted(test.iterdir())
            return measure(text, [each for each in logs if each not in scored], scored, seed, row)

        for row in ROWS:
            if args.rows and not any(word in f"{row[1]} {row[0]}" for word in args.rows):
                continue
            runs = []
            for seed in args.seeds:
                lines = args.results.read_text().splitlines() if args.results.exists() else []
                key, known = json.dumps([row, seed, args.validate]), dict(map(json.loads, lines))
                runs.append(known.get(key) or run(row, seed))
                if key not in known:
                    with args.results.open("a") as file:
                        print(json.dumps([key, runs[-1]]), file=file)
            mean = {name: statistics.mean(each[name] for each in runs) for name in runs[0]}
            means[row[:2]] = mean["bytes"], mean["accuracy"]
            by_seed = ", ".join(f"{each['accuracy']:.1f}" for each in runs)
            cells = f"{mean['accuracy']:.2f}", by_seed, f"{mean['bytes'] / 1e3:,.0f}"
            checks = (
                f"{mean[name]:.1f}" if name in mean else "" for name in ("confidence", "misnamed")
            )
            print(f"| {' | '.join([row[1], row[0], *cells, *checks])} |", flush=True)
    if args.plot:
        plot(means, args.plot)


if __name__ == "__main__":
    main()
