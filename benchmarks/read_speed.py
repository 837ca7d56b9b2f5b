"""Reading speed as a ratio to `pandas.read_csv`: above 1 is faster. The target is 0.5.

    python benchmarks/read_speed.py [FILE ...]

Both sides end with every column as numbers or labels and the time parsed. Covey's "read" is
the log reader; "to windows" also resamples, stores and indexes the rows, which pandas does not.
Each figure is the best of several interleaved runs, in CPU time.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from covey.datasets import open_dataset
from covey.job_file import parse_job
from covey.logs.reader import Log


def write_samples(folder, rows):
    rng = np.random.default_rng(0)
    values = pd.DataFrame(rng.normal(size=(rows, 6)), columns=["ax", "ay", "az", "gx", "gy", "gz"])
    values["label"] = np.array(["walk", "run", "rest"])[np.arange(rows) // 1000 % 3]
    seconds = np.arange(rows) / 50
    stamps = pd.Timestamp("2025-01-13") + pd.to_timedelta(np.arange(rows) * 20, "ms")
    forms = {
        "elapsed-5-decimals.csv": (seconds, {"float_format": "%.5f"}),
        "elapsed-17-digits.csv": (seconds, {}),
        "exponents.csv": (seconds, {"float_format": "%.6e"}),
        "iso-5-decimals.csv": (stamps, {"float_format": "%.5f"}),
        "decimal-commas.csv": (seconds, {"float_format": "%.5f", "sep": ";", "decimal": ","}),
    }
    for name, (times, options) in forms.items():
        pd.concat([pd.Series(times, name="time"), values], axis=1).to_csv(
            folder / name, index=False, **options
        )
    gappy = values.assign(ay=values["ay"].mask(rng.random(rows) < 0.01))
    gappy.insert(0, "time", seconds)
    gappy.to_csv(folder / "blank-cells.csv", index=False, float_format="%.5f")
    return [folder / name for name in (*forms, "blank-cells.csv")]


def compare(path, repeats):
    job = parse_job({"name": "-", "data": {"channels": ["-"]}, "model": {"task": "anomaly"}})
    log = Log(path, job.data)
    first = next(log.frames())
    layout, clock = log.place.layout, log.place.clock
    times = clock.columns.names if clock else ()
    channels = [name for name in first.columns if name not in times and first.is_numeric(name)]
    job = parse_job({"name": "-", "data": {"channels": channels}, "model": {"task": "anomaly"}})

    def with_pandas():
        pd.read_csv(
            path,
            sep=r"\s+" if layout.separator == " " else layout.separator,
            header=0 if layout.header else None,
            decimal="," if layout.commas else ".",
            parse_dates=list(times) if clock and clock.columns.form == "text" else None,
        )

    def read():
        for frame in Log(path, job.data).frames():
            for name in frame.columns:
                if name in channels:
                    frame.numbers(name)
                elif name not in times:
                    frame.categories(name)

    best = {}
    for _ in range(repeats):
        for run in (with_pandas, read, lambda: open_dataset(path, job).close()):
            start = time.process_time()
            run()
            spent = time.process_time() - start
            best[run.__name__] = min(spent, best.get(run.__name__, spent))
    return tuple(best.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    worst = np.inf
    print(f"{'log':26}{'pandas ms':>10}{'read ms':>9}{'read':>8}{'to windows':>12}")
    with tempfile.TemporaryDirectory() as folder:
        for path in [*write_samples(Path(folder), arguments.rows), *arguments.files]:
            peer, read, windows = compare(path, arguments.repeats)
            worst = min(worst, peer / read)
            ratios = f"{peer / read:8.2f}{peer / windows:12.2f}"
            print(f"{path.name:26}{peer * 1e3:10.1f}{read * 1e3:9.1f}{ratios}")
    return int(worst < 0.5)


if __name__ == "__main__":
    sys.exit(main())
