"""Runs seeded schedules of faults against the real cores, and counts the faults and failures.

One in 500 trains for real, through five minutes of every fault. The rest are one round, with
made-up updates and scores. tests/support/schedules.py has what each checks.
"""

import argparse
import gc
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.logs import write_fleet
from support.schedules import SERIES, squalls, storm

BATCH = 10 * SERIES
"""The last seed of so many is a storm, and the others are squalls."""
REPLAY = "pytest tests/fleet/test_faults.py -k"


@dataclass
class Outcome:
    """What some schedules did."""

    schedules: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)
    cpu_seconds: float = 0.0


def cpu_seconds() -> float:
    """Of this process, and of those that tried its proposed models."""
    return sum(os.times()[:4])


def run_series(seeds: range, logs: Path, outcome: Outcome) -> None:
    """After a failure, the seeds that are left get a new fleet."""
    while left := seeds:
        try:
            for faults in squalls(seeds, logs):
                outcome.faults += faults
                left = left[1:]
        except AssertionError as error:
            replay = f"SQUALLS={seeds.start}:{left.start + 1} {REPLAY} test_nor_in_squalls"
            outcome.failures.append(f"{str(error)[:400]}\n  {replay}")
        seeds = left[1:]


def run_batch(logs: Path, seeds: range) -> Outcome:
    outcome, began = Outcome(), cpu_seconds()
    if len(seeds) == BATCH:
        seeds, last = seeds[:-1], seeds[-1]
        outcome.schedules["storms"] += 1
        try:
            outcome.faults += storm(last, logs)
        except AssertionError as error:
            replay = f"STORMS={last}:{last + 1} {REPLAY} test_nothing_is_lost"
            outcome.failures.append(f"{str(error)[:400]}\n  {replay}")
    outcome.schedules["squalls"] += len(seeds)
    for at in range(0, len(seeds), SERIES):
        run_series(seeds[at : at + SERIES], logs, outcome)
    outcome.cpu_seconds = cpu_seconds() - began
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    seeds, total = range(options.first, options.first + options.count), Outcome()
    batches = [seeds[at : at + BATCH] for at in range(0, len(seeds), BATCH)]
    gc.freeze()
    gc.set_threshold(20_000)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(options.processes) as pool:
        for outcome in pool.map(partial(run_batch, write_fleet(Path(folder))), batches):
            total.schedules += outcome.schedules
            total.faults += outcome.faults
            total.failures += outcome.failures
            total.cpu_seconds += outcome.cpu_seconds
            done, seconds = total.schedules.total(), time.monotonic() - began
            progress = (
                f"{done:,} schedules in {seconds:,.0f} s, {len(total.failures)} failed: "
                f"{done / seconds:.1f} a second, {done / total.cpu_seconds:.1f} a CPU second"
            )
            print(*outcome.failures, progress, sep="\n", flush=True)
    for name, count in [*total.schedules.most_common(), *total.faults.most_common()]:
        print(f"{count:>10,}  {name}")
    return bool(total.failures)


if __name__ == "__main__":
    sys.exit(main())
