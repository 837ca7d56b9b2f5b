"""hapt's models as int8 and as C, on the test subjects' windows.

    python -m benchmarks.small_targets HAPT [ARCHITECTURE ...]

Ranges come from the training subjects. The C runs as a Cortex-M4's firmware under QEMU, and its
RAM includes the window and the stack. Exits 1 if a target is missed.
"""

import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np

import benchmarks.real_fleet  # noqa: F401  # isort: skip

from support.microcontroller import run_on_a_cortex_m4

import covey
from benchmarks.hapt import HAPT_JOB
from covey.datasets import open_dataset
from covey.evaluation import evaluate, job_of
from covey.formats.conversion import to_c, to_int8
from covey.predictor import Predictor


def measure(hapt, architecture, folder):
    settings = {"model.architecture": architecture}
    report = covey.simulate(tomllib.loads(HAPT_JOB), hapt / "train", out=folder, settings=settings)
    job = job_of(original := Predictor(model := Path(report.model).read_bytes()))
    test = open_dataset(hapt / "test", job, held_out=0).train
    small = to_int8(model, "model", hapt / "train").content
    before, after = (evaluate(each, job, test)["accuracy"] for each in (original, Predictor(small)))
    windows, source = test.take(np.arange(len(test))), to_c(model, "model", "model")
    expected = [original(windows)]
    board = run_on_a_cortex_m4(folder, source.content, [windows], expected, 10**6, 10**5)
    agreement = np.mean(board.outputs[0].argmax(1) == expected[0].argmax(1))
    print(
        f"| `{architecture}` | {len(model) / 1e3:.1f} | {len(small) / len(model):.0%} | "
        f"{100 * (before - after):.2f} | {board.flash_bytes / 1e3:.1f} | "
        f"{board.ram_bytes / 1e3:.1f} | {source.footprint.operations:,} | {agreement:.2%} |",
        flush=True,
    )
    fits = board.flash_bytes < 64e3 and board.ram_bytes < 16e3
    enough = fits if architecture == "features" else len(small) < 0.4 * len(model)
    return enough and agreement >= 0.999 and before - after < 0.005


def main():
    hapt, names = Path(sys.argv[1]), sys.argv[2:] or ["features", "cnn", "hybrid"]
    print("| Model | kB | int8 | Points lost | C: flash, kB | RAM, kB | Operations | Agrees |")
    met = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            met.append(measure(hapt, name, Path(folder)))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
