"""The fleet beside pooled data and each device alone: `--compare`'s rows for the whole fleet.

    python -m benchmarks.baselines [HAPT]

It runs the demo's data, and hapt if that is given, each with a solved head and with a network.
"""

import sys
import tempfile
import tomllib
from pathlib import Path

from benchmarks.hapt import HAPT_JOB
from covey.job_file import parse_job
from simulations.demo import smartwatch
from simulations.fleet.corpus import open_test, read_sources
from simulations.fleet.scenario import Scenario
from simulations.fleet.splits import Partition, Split
from simulations.studies.approaches import ApproachInputs, measure

SHOWN = "federated, sync", "all raw data to the cloud", "each device alone"


def row(title, text, fleet, test):
    job, cells = parse_job(tomllib.loads(text)), []
    devices = Partition(read_sources(fleet, job), Split(), 0)
    for name in SHOWN:
        found = measure(
            name, ApproachInputs(job, devices, Scenario(), [open_test(test, job).train])
        )
        spread = f" ± {100 * found.spreads['accuracy']:.1f}" if found.spreads else ""
        cells.append(f"{100 * found.metrics['accuracy']:.1f}{spread}")
    print(f"| {title} | `{job.model.architecture or 'hybrid'}` | {' | '.join(cells)} |", flush=True)


def main():
    print(f"| Data | Model | {' | '.join(SHOWN)} |")
    with tempfile.TemporaryDirectory() as scratch:
        smartwatch.write_logs(folder := Path(scratch))
        for text in (smartwatch.SOLVED_JOB, smartwatch.JOB):
            row("The demo's", text, folder / "fleet", folder / "test")
    for hapt in map(Path, sys.argv[1:]):
        for name in ("features", "hybrid"):
            row("hapt", HAPT_JOB.replace("cnn", name), hapt / "train", hapt / "test")


if __name__ == "__main__":
    main()
