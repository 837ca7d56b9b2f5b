"""The fleet beside pooled data and each device alone: `--compare`'s rows for the whole fleet.

    python -m benchmarks.baselines [HAPT]

It runs the demo's data, and hapt if that is given, each with a solved head and with a network.
"""

import sys
import tempfile
import tomllib
from pathlib import Path
from statistics import mean, stdev

from benchmarks.hapt import HAPT_JOB
from covey.job_file import parse_job
from simulations.demo import smartwatch
from simulations.fleet.corpus import open_test, read_sources
from simulations.fleet.scenario import Scenario
from simulations.fleet.splits import Partition, Split
from simulations.studies.approaches import ApproachInputs, measure

SHOWN = "federated, sync", "all raw data to the cloud", "each device alone"


def row(title, texts, fleet, test):
    """Several texts are one solved job, with other random kernels. A network has its own seeds."""
    jobs, cells = [parse_job(tomllib.loads(text)) for text in texts], []
    devices = Partition(read_sources(fleet, jobs[0]), Split(), 0)
    scored = [open_test(test, jobs[0]).train]
    for name in SHOWN:
        found = [measure(name, ApproachInputs(job, devices, Scenario(), scored)) for job in jobs]
        scores = [100 * each.metrics["accuracy"] for each in found]
        spread = stdev(scores) if jobs[1:] else 100 * found[0].spreads.get("accuracy", 0)
        cells.append(f"{mean(scores):.1f} ± {spread:.1f}")
    model = jobs[0].model.architecture or "hybrid"
    print(f"| {title} | `{model}` | {' | '.join(cells)} |", flush=True)


def main():
    print(f"| Data | Model | {' | '.join(SHOWN)} |")
    with tempfile.TemporaryDirectory() as scratch:
        smartwatch.write_logs(folder := Path(scratch))
        solved = [smartwatch.SOLVED_JOB.replace(" }", f", seed = {n} }}") for n in range(3)]
        for texts in (solved, [smartwatch.JOB]):
            row("The demo's", texts, folder / "fleet", folder / "test")
    for hapt in map(Path, sys.argv[1:]):
        for name in ("features", "hybrid"):
            row("hapt", [HAPT_JOB.replace("cnn", name)], hapt / "train", hapt / "test")


if __name__ == "__main__":
    main()
