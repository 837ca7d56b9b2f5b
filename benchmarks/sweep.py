"""Times one sweep on hapt with one Dask worker, and with two.

    python benchmarks/sweep.py DATA/hapt [--rounds 20]

The scheduler and its single-threaded workers are real processes on loopback, and each cluster is
fresh. The time is all of `covey sweep`, from its start to the best job file. Exits 1 unless two
workers are at least 1.7 times as fast, with the same ranking. It needs two idle cores.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from distributed import Client
from hapt import HAPT_JOB

from covey import children

TRIES = ["--try", "optimiser.rate=0.02,0.05", "--try", "aggregate.momentum=0.5,0.8"]


def timed_sweep(hapt: Path, rounds: int, workers: int, folder: Path) -> tuple[float, Any]:
    started = []

    def start(name: str, *arguments: str | Path) -> None:
        (folder / name).mkdir()
        flags = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        command = [sys.executable, "-m", "dask", *arguments, *flags]
        environment = {"OPENBLAS_NUM_THREADS": "1"}
        started.append(children.spawn(command, folder / f"{name}.log", environment, folder / name))

    (folder / "job.toml").write_text(HAPT_JOB)
    try:
        start("scheduler", "scheduler", "--port", "0", "--scheduler-file", folder / "address.json")
        with Client(scheduler_file=str(folder / "address.json")) as client:
            address = client.scheduler.address
            for index in range(workers):
                start(f"worker-{index}", "worker", address, "--nthreads", "1", "--no-nanny")
            client.wait_for_workers(workers, 120)
        command = [sys.executable, "-m", "covey", "sweep", folder / "job.toml", hapt / "train"]
        flags = ["--set", f"train.rounds={rounds}", "--out", folder, "--cluster", address, "--json"]
        began = time.perf_counter()
        done = subprocess.run([*command, *TRIES, *flags], stdout=subprocess.PIPE, check=True)
        return time.perf_counter() - began, json.loads(done.stdout)["candidates"]
    finally:
        children.stop(reversed(started))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hapt", type=Path)
    parser.add_argument("--rounds", type=int, default=20)
    args, runs = parser.parse_args(), []
    for workers in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            runs.append(timed_sweep(args.hapt, args.rounds, workers, Path(folder)))
        print(f"{workers} worker(s): {runs[-1][0]:.1f} s", flush=True)
    (one, first), (two, second) = runs
    print(f"Two are {one / two:.2f} times as fast. The same ranking: {first == second}.")
    return int(one < 1.7 * two or first != second)


if __name__ == "__main__":
    sys.exit(main())
