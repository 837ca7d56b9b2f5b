import numpy as np
import pytest
from log_samples import Read, write

from covey.logs.numbers import class_name


@pytest.mark.parametrize(
    ("name", "cells", "values"),
    [
        ("lat", ["0.5N", "19.3S", "19.4 S"], [0.5, -19.3, -19.4]),
        ("GPS Longitude", ["19.3W", "0.5E"], [-19.3, 0.5]),
        ("where", ["19.3°W", "0.5°E"], [-19.3, 0.5]),
        ("power", ["19.3W", "19.4 W"], [19.3, 19.4]),
        ("size", ["980", "1.5k", "2k", "1.25M"], [980, 1500, 2000, 1_250_000]),
        ("size", ["1.25M", "1.5k"], [1_250_000, 1500]),
        ("size", ["980"] * 20 + ["1.5K"], [980] * 20 + [None]),
        ("heat", ["293.5K", "294.5 K"], [293.5, 294.5]),
        ("adc", ["0x07D0", "0Xff", "-0x10"], [2000, 255, -16]),
    ],
)
def test_letters_in_a_number(tmp_path, name, cells, values):
    rows = (f"{at},{cell}" for at, cell in enumerate(cells))
    read = Read(write(tmp_path / "log", f"time,{name}", *rows))

    found = np.concatenate([frame.numbers(name, name) for frame in read.frames])

    np.testing.assert_array_equal(found, np.array(values, float))
    assert bool(read.skipped) == (None in values)


def test_unnamed_coordinates_are_known_as_a_pair(tmp_path):
    read = Read(write(tmp_path / "log", "1,19.3S,20.5W", "2,19.4S,20.6W"))

    assert (read.numbers("column2"), read.numbers("column3")) == ([-19.3, -19.4], [-20.5, -20.6])


@pytest.mark.parametrize(
    ("cell", "name"),
    [("1.0", "1"), ("1,0", "1"), (" 01 ", "1"), ("1.50", "1.5"), ("NaN", ""), ("none", "none")],
)
def test_a_class_has_one_name(cell, name):
    assert class_name(cell) == name
