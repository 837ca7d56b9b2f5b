"""Forecasts a pump's motor current on SKAB v0.9 (Katser and Kozitsin), beside persistence.

Each file's first 400 rows train, and the rest, faults and all, are the test. DATA has the 34
CSV files.
"""

from pathlib import Path

from simulations.examples.launch import example
from simulations.examples.skab import CHANNELS, TRAINING_ROWS, experiments, write

JOB = f"""\
name = "current"

[data]
channels = {CHANNELS}
target = "Current"
window = 16
stride = 1
horizon = 6

[model]
task = "forecast"
"""


def lay_out(data: Path, out: Path, part: str) -> None:
    cut, end = (300, TRAINING_ROWS) if part == "validation" else (TRAINING_ROWS, None)
    for name, (header, *rows) in experiments(data):
        write(out / "fleet" / name, [header, *rows[:cut]])
        write(out / "test" / name, [header, *rows[cut:end]])


if __name__ == "__main__":
    example(JOB, lay_out)()
