"""Pump anomalies on SKAB v0.9, a device for each experiment.

The data was recorded and labelled by Katser and Kozitsin. Each file's first 400 rows train, with
their labels removed, and each later row is scored by the window that ends on it. DATA has the
34 CSV files. The settings were chosen on every third one, which is `--part validation`.
"""

from collections.abc import Iterator
from pathlib import Path

from simulations.examples.launch import example

TRAINING_ROWS, WINDOW = 400, 5
CHANNELS = """[
    "Accelerometer1RMS", "Accelerometer2RMS", "Current", "Pressure",
    "Temperature", "Thermocouple", "Voltage", "Volume Flow RateRMS",
]"""

JOB = f"""\
name = "pumps"

[data]
channels = {CHANNELS}
target = "anomaly"
window = {WINDOW}
stride = 1

[model]
task = "anomaly"
architecture = "pca"

[anomaly]
false_alarm_rate = 0.01
"""


def experiments(data: Path) -> Iterator[tuple[str, list[list[str]]]]:
    """Each file's name and lines, without the time: the benchmark goes by rows, across gaps."""
    paths = sorted(data.glob("*.csv"))
    if not paths:
        raise ValueError(f"{data} has no CSV files")
    for path in paths:
        yield path.name, [line.split(";")[1:-1] for line in path.read_text().splitlines()]


def write(path: Path, lines: list[list[str]]) -> None:
    path.write_text("".join(",".join(line) + "\n" for line in lines))


def lay_out(data: Path, out: Path, part: str) -> None:
    for index, (name, (header, *rows)) in enumerate(experiments(data)):
        write(out / "fleet" / name, [line[:-1] for line in (header, *rows[:TRAINING_ROWS])])
        if part in ("test", "rest" if index % 3 else "validation"):
            write(out / "test" / name, [header, *rows[TRAINING_ROWS - WINDOW + 1 :]])


if __name__ == "__main__":
    example(JOB, lay_out, "rest")()
