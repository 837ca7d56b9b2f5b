"""Devices that read their own logs agree on one sampling period and one unit before round 1."""

import numpy as np
import pytest
from support.fleet import Fleet
from support.gateways import GatewayHost
from support.logs import make_job

from aggregator.core import Edited
from covey.conventions import Conventions, agree


def write(path, hertz, unit, jam=0):
    random, rows = np.random.default_rng(hertz), 40 * hertz
    heat = 20 + 4 * (np.arange(rows) >= rows / 2) + random.normal(0, 0.2, rows)
    heat = heat * 1.8 + 32 if unit == "°F" else heat
    states = ["idle"] * (rows // 2) + ["run"] * (rows // 2 - jam) + ["jam"] * jam
    lines = [f"{n / hertz},{random.normal():.3f},{heat[n]:.3f},{states[n]}" for n in range(rows)]
    path.mkdir()
    (path / "log.csv").write_text("\n".join([f"time,flow,heat ({unit}),state", *lines]), "utf-8")
    return path


@pytest.mark.parametrize("way", ["plain", "masked", "gateway"])
def test_the_odd_device_converts_its_logs_before_they_are_profiled(tmp_path, way):
    fleet = Fleet(make_job(*["privacy.secure_aggregation=true"] * (way == "masked")))
    site = GatewayHost(fleet.aggregator, "site") if way == "gateway" else None
    for name, hertz, unit in (("a", 10, "°C"), ("b", 10, "°C"), ("c", 40, "°F")):
        token = site.token() if site and name != "a" else None
        fleet.add(name, write(tmp_path / name, hertz, unit), token)

    fleet.finish()

    revision = fleet.core.run.revisions.first
    if way == "gateway":  # Its site is split evenly, and it votes for both of its devices.
        assert revision.data.units["heat"] in ("°C", "°F")
    else:
        assert revision.data.units == {"heat": "°C"}
    celsius = revision.data.units["heat"] == "°C"
    assert revision.data.sampling_period == 0.1
    assert revision.profile.mean[1] == pytest.approx(22 if celsius else 71.6, abs=0.2)
    assert set(fleet.serving().values()) == {fleet.status.release}


def test_what_was_measured_outlasts_a_restart_and_makes_no_new_revision(tmp_path):
    fleet = Fleet(make_job())
    for name in "abc":
        fleet.add(name, write(tmp_path / name, 10, "°C"))
    fleet.until(lambda: fleet.round == 2)

    fleet.aggregator.start()
    fleet.finish()

    data = fleet.core.run.settings.job.data
    assert (data.sampling_period, data.units) == (0.1, {"heat": "°C"})
    assert not fleet.core.run.revisions.later


def test_status_says_that_a_class_gets_no_window(tmp_path):
    fleet = Fleet(make_job())
    for name in "abc":
        fleet.add(name, write(tmp_path / name, 10, "°C", jam=5 * (name == "b")))

    fleet.finish()

    assert "no window. Lower data.window" in str(fleet.device("b"))
    assert "no window" not in str(fleet.device("a"))
    assert any("no window is labelled jam" in line for line in fleet.devices["b"].notices)


def test_logs_with_no_times_or_units_have_no_say():
    parts = [Conventions(), Conventions(0.0201, {"x": "g"}), Conventions(0.02)]

    assert agree(parts, [100, 1, 2]) == Conventions(0.02, {"x": "g"})


def test_correcting_the_unit_of_time_does_not_resample_every_log(tmp_path):
    fleet = Fleet(make_job())
    for name in "abc":
        fleet.add(name, write(tmp_path / name, 10, "°C"))
    fleet.until(lambda: fleet.round == 2)
    windows = fleet.device("a").windows

    fleet.aggregator.feed(Edited(make_job("data.time_unit=ms")))
    fleet.finish()

    assert (fleet.round, fleet.device("a").windows) == (4, windows)
