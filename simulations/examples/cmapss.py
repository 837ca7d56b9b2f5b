"""Remaining engine life on NASA's C-MAPSS FD001, as 20 devices of 5 engines each.

The data is by Saxena, Goebel, Simon and Eklund (PHM08). Life is capped at 125 cycles, in training
and in the test, where each engine is scored on its last window. DATA has train_FD001.txt,
test_FD001.txt and RUL_FD001.txt. For a real fleet, the task `life` needs no such script.
"""

from pathlib import Path

import numpy as np

from simulations.examples.launch import example

CAP, WINDOW, DEVICES = 125, 30, 20
SENSORS = [f"s{number}" for number in range(1, 22)]

JOB = f"""\
name = "engines"

[data]
channels = {SENSORS}
target = "life"
group = "unit"
window = {WINDOW}
stride = 1

[model]
task = "regress"
"""


def _engines(path: Path, lives: np.ndarray | None = None) -> list[np.ndarray]:
    """Each engine's rows: unit, sensors, life. `lives` are the cycles left after its last row."""
    table = np.loadtxt(path)
    engines = np.split(table, np.flatnonzero(np.diff(table[:, 0])) + 1)
    return [
        np.c_[rows[:, 0], rows[:, 5:], np.minimum(rows[-1, 1] - rows[:, 1] + left, CAP)]
        for rows, left in zip(engines, [0] * len(engines) if lives is None else lives, strict=True)
    ]


def _write(path: Path, engines: list[np.ndarray]) -> None:
    header = ",".join(["unit", *SENSORS, "life"])
    np.savetxt(path, np.concatenate(engines), "%.8g", ",", header=header, comments="")


def lay_out(data: Path, out: Path, part: str) -> None:
    engines = _engines(data / "train_FD001.txt")
    if part == "validation":  # Each device gives up one engine, which is scored on every window.
        engines, test = engines[:-DEVICES], engines[-DEVICES:]
    else:
        lives = np.loadtxt(data / "RUL_FD001.txt")
        test = [rows[-WINDOW:] for rows in _engines(data / "test_FD001.txt", lives)]
    for device in range(DEVICES):
        _write(out / "fleet" / f"plant-{device:02}.csv", engines[device::DEVICES])
    _write(out / "test" / "engines.csv", test)


if __name__ == "__main__":
    example(JOB, lay_out)()
