"""Peak memory and CPU time of taking in one large log, at a tenth of its size and in full.

    python benchmarks/read_memory.py [--megabytes 1000] [--form wide|long|json]

Each run is a fresh process that has imported all that the agent does. It stores the log, sums it
up, draws 200 batches, then opens the store again as after a restart. The targets are under 150 MB,
and the same time per megabyte at both sizes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CHANNELS = ["ax", "ay", "az", "gx", "gy", "gz"]
BLOCK_ROWS = 10_000


def write_log(path, megabytes, form):
    values = np.random.default_rng(0).normal(size=(BLOCK_ROWS, 6)).round(5).tolist()
    # The blocks differ only in the leading digits of their times, and in their labels.
    times = [f"@{row // 100:02}.{row % 100:02}" for row in range(BLOCK_ROWS)]
    pairs = list(zip(times, values, strict=True))
    header = "time,sensor,value,label\n" if form == "long" else f"time,{','.join(CHANNELS)},label\n"
    if form == "wide":
        blocks = ["".join(f"{t},{','.join(map(str, v))},$\n" for t, v in pairs)]
    elif form == "long":  # Grouped by sensor, so all of it must be sorted.
        blocks = [
            "".join(f"{t},{c},{v[at]},$\n" for t, v in pairs) for at, c in enumerate(CHANNELS)
        ]
    else:
        records = ((t, json.dumps(dict(zip(CHANNELS, v, strict=True)))) for t, v in pairs)
        blocks = ["".join(f'{{"time": {t}, "imu": {v}, "label": "$"}}\n' for t, v in records)]
    with path.open("w") as file:
        file.write("" if form == "json" else header)
        for block in blocks:
            for count in range(int(megabytes * 1e6 / len(blocks) / (len(block) + 10 * BLOCK_ROWS))):
                label = "fall" if count == 1 else ["walk", "rest"][count % 2]
                file.write(block.replace("@", str(17_000_000 + count)).replace("$", label))


def measure(log, store):
    import edge_agent.daemon  # noqa: F401
    from covey.datasets import open_dataset
    from covey.job_file import parse_job

    def peak():
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    data = {"channels": CHANNELS, "target": "label"}
    job = parse_job({"name": "-", "data": data, "model": {"task": "classify"}})
    before, marks = peak(), [time.process_time()]
    dataset = open_dataset(log, job, store)
    classes = dataset.summary().classes
    marks.append(time.process_time())
    for indices in np.random.default_rng(0).integers(len(dataset.train), size=(200, 32)):
        dataset.train.take(indices)
    dataset.close()
    marks.append(time.process_time())
    open_dataset(log, job, store).close()
    read, batches, again = np.diff([*marks, time.process_time()])
    size = log.stat().st_size / 1e6
    stored = sum(file.stat().st_size for file in store.rglob("*") if file.is_file()) / 1e6
    print(
        f"{size:6.0f} MB: peak {peak():.0f} MB ({before:.0f} before reading), {read:.1f} s = "
        f"{1e3 * read / size:.1f} ms/MB, store {stored:.0f} MB, batch {batches * 5:.2f} ms, "
        f"restart {again:.2f} s, windows {classes}"
    )
    return int(peak() >= 150)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=1000)
    parser.add_argument("--form", choices=["wide", "long", "json"], default="wide")
    parser.add_argument("--measure", nargs=2, type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(*arguments.measure)
    failed = 0
    for megabytes in (arguments.megabytes / 10, arguments.megabytes):
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "log")
            write_log(log, megabytes, arguments.form)
            command = [sys.executable, __file__, "--measure", log, Path(folder, "store")]
            failed |= subprocess.run(command).returncode
    return failed


if __name__ == "__main__":
    sys.exit(main())
