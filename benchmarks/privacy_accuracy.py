"""Accuracy against epsilon, on 1,000 simulated devices that are dealt hapt's training subjects.

    python benchmarks/privacy_accuracy.py HAPT [--epsilons none 8 4 1] [--seeds 0]

The job names no classes and no normalisation, so both come out of the budget. --validate leaves the
test subjects alone, and scores on a third of the training subjects: choose settings with that.
"""

import argparse
import itertools
import tempfile
import time
import tomllib
from pathlib import Path

from hapt import HAPT_JOB

import covey
from covey.predictor import Predictor


def linked(folder: Path, logs: list[Path]) -> Path:
    folder.mkdir()
    for each in logs:
        (folder / each.name).symlink_to(each.resolve())
    return folder


def row(args: argparse.Namespace, epsilon: str, seed: int, folder: Path) -> str:
    train, test = args.hapt / "train", args.hapt / "test"
    if args.validate:
        subjects = sorted(train.iterdir())
        scored = subjects[seed % 3 :: 3]
        train = linked(folder / "train", [each for each in subjects if each not in scored])
        test = linked(folder / "test", scored)
    settings = [f"train.seed={seed}", *args.set]
    settings += [] if epsilon == "none" else [f"privacy.epsilon={epsilon}"]
    began = time.process_time()
    report = covey.simulate(
        tomllib.loads(HAPT_JOB),
        train,
        test=test,
        out=folder / "out",
        settings=settings,
        devices=args.devices,
        processes=1,
    )
    spent = Predictor.from_file(Path(report.model)).metadata.get("covey.epsilon", "")
    cells = [
        epsilon,
        seed,
        spent,
        report.release or "none",
        f"{report.metrics['accuracy']:.1%}",
        f"{report.traffic.ratio:.0f}",
        f"{time.process_time() - began:.0f}",
    ]
    notes = [note for note in report.notes if "noise" in note]
    return f"| {' | '.join(map(str, cells))} | {' '.join(notes)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hapt", type=Path, help="a folder with train/ and test/")
    parser.add_argument("--epsilons", nargs="+", default=["none", "8", "4", "1"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--devices", type=int, default=1000)
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE")
    args = parser.parse_args()
    print("| Epsilon | Seed | Spent | Release | Accuracy | Ratio | CPU s | Notes")
    for epsilon, seed in itertools.product(args.epsilons, args.seeds):
        with tempfile.TemporaryDirectory() as folder:
            print(row(args, epsilon, seed, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
