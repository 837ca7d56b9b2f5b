"""Trains the zoo's classifiers on hapt, federated, with every other setting at its default.

    python benchmarks/zoo_accuracy.py DATA/hapt [MODEL ...] [--rounds 30]

Each run is `covey simulate` on the 21 training subjects, scored on the 9 test subjects. Exits 1 if
a model falls short of 85%.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from hapt import HAPT_JOB


def accuracy(hapt: Path, architecture: str, rounds: int, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job.toml")
        job.write_text(HAPT_JOB)
        command = [sys.executable, "-m", "covey", "simulate", str(job), str(hapt / "train")]
        command += ["--test", str(hapt / "test"), "--out", f"{folder}/out", "--seed", str(seed)]
        command += ["--set", f"model.architecture={architecture}", "--json"]
        command += ["--set", f"train.rounds={rounds}"]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)["metrics"]["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("hapt", type=Path)
    parser.add_argument("models", nargs="*", default=["cnn", "tcn", "gru", "lstm", "transformer"])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    scores = []
    for name in arguments.models:
        scores.append(accuracy(arguments.hapt, name, arguments.rounds, arguments.seed))
        print(f"{name:12} {scores[-1]:.1%}", flush=True)
    sys.exit(min(scores) < 0.85)


if __name__ == "__main__":
    main()
