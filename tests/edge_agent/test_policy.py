import sys
import time

import pytest

from covey.errors import InputError
from edge_agent.policy import Policy, parse_hours


@pytest.mark.parametrize(
    ("hours", "hour", "works"),
    [
        ("22:00-06:00", 23, True),
        ("22-6", 5, True),
        ("22-6", 6, False),
        ("9:30-17", 9, False),
        ("9-17", 9, True),
        ("0-24", 12, True),
    ],
)
def test_hours_may_span_midnight(hours, hour, works, monkeypatch):
    monkeypatch.setattr(time, "localtime", lambda: time.gmtime(hour * 3600))
    assert (Policy(parse_hours(hours)).objection() is None) == works


@pytest.mark.parametrize("hours", ["night", "25-3", "9:75-10"])
def test_bad_hours_show_the_right_form(hours):
    with pytest.raises(InputError, match="22:00-06:00"):
        parse_hours(hours)


def test_sensors_are_read_as_linux_gives_them(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="no such sensor"):
        Policy(min_battery=20, sensors=tmp_path).check()
    for name, text in (
        ("thermal/thermal_zone0/temp", "71500\n"),
        ("power_supply/BAT0/capacity", "15\n"),
    ):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("os.getloadavg", lambda: (3.0, 0, 0))
    assert Policy(None, 4, 72, 15, sensors=tmp_path).objection() is None
    assert "over 71 °C" in str(Policy(max_temperature=71, sensors=tmp_path).objection())
    assert "under 16%" in str(Policy(min_battery=16, sensors=tmp_path).objection())
    assert "load is over 2" in str(Policy(max_load=2).objection())


def test_a_command_decides_and_gives_the_reason():
    assert Policy(command=(sys.executable, "-c", "pass")).objection() is None
    refuse = sys.executable, "-c", "print('the engine is running'); exit(1)"
    assert str(Policy(command=refuse).objection()).endswith("the engine is running")
    assert "did not finish" in str(Policy(command=("/no/such/program",)).objection())
