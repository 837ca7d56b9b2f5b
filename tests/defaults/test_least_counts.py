"""No figure that a device gives is of one reading, and no release shows one device's place."""

import numpy as np
import onnx
import pytest
from support.fleet import Fleet
from support.logs import make_job, write_log

from aggregator.controls import Stats
from aggregator.jobs.findings import StatsResult
from aggregator.monitoring.lineage import read_model
from covey.job_file import parse_job
from covey.wire.messages import Report

TELLTALE = 2.0137


def save(path, rows, header):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, rows, "%.6f", ",", header=header, comments="")


def cluster_job(channels, *settings):
    data = {"channels": channels, "window": 1}
    table = {"name": "vans", "data": data, "model": {"task": "cluster"}, "train": {"rounds": 12}}
    return parse_job(table, settings)


class Readings:
    """Device b has 300 readings around 0, and one far from those."""

    def __init__(self, folder):
        random = np.random.default_rng(0)
        self.b = np.r_[TELLTALE, random.normal(0, 0.1, 300)].round(6)
        self.path = folder / "b.csv"
        save(self.path, self.b, "x")
        save(folder / "a.csv", random.normal(0, 1, 300), "x")
        self.fleet = Fleet(cluster_job(["x"], "train.rounds=1"))
        for name in "ab":
            self.fleet.add(name, folder / f"{name}.csv", tags={"who": name})
        self.fleet.finish()
        self._asked = 0

    def ask(self, bins, span=None):
        self._asked += 1
        name, fleet = f"{self._asked:04}", self.fleet
        fleet.control(Stats(name, "x", "who=b", (0.0, 1.0), bins, span, 60))
        fleet.until(lambda: fleet.aggregator.records.get(f"stats/{name}", StatsResult))
        return fleet.aggregator.records.need(f"stats/{name}", StatsResult).spread


@pytest.fixture
def readings(tmp_path):
    return Readings(tmp_path)


@pytest.mark.parametrize("span", [(1.8, 2.2), (-0.3, 0.3), None])
def test_no_bin_holds_only_a_few_readings(span, readings):
    spread = readings.ask(1000, span)
    counts = np.array([spread.below, *spread.counts, spread.above])
    assert counts.sum() == 301 and counts[counts > 0].min() >= 10


def test_a_lone_reading_shows_in_no_quantile_range_or_moment(readings):
    spread = readings.ask(10)
    assert max(spread.quantiles["1"], spread.edges[-1]) < 0.3
    assert (spread.mean, spread.std) == pytest.approx((readings.b[1:].mean(), 0.1), abs=0.005)


def test_an_edge_that_moves_a_little_at_a_time_finds_no_reading(readings):
    between = np.convolve(np.sort(readings.b)[140:170], [0.5, 0.5], "valid")
    under = [readings.ask(1, (edge, 9)).below for edge in between.tolist()]
    assert under[0] == 141  # A wide bin is exact.
    assert np.count_nonzero(np.diff(under) == 1) <= 2 and len(set(under)) <= 8


def test_asking_again_does_not_give_the_one_reading_that_is_new(readings):
    before = readings.ask(10)
    for count, rows in ((1, 301), (9, 311)):
        with readings.path.open("a") as log:
            log.write("0.0731\n" * count)
        readings.fleet.devices["b"].core.run._readiness.survey_again(forget=False)
        readings.fleet.wait(4000)
        after = readings.ask(10)
        assert after.rows == rows and (after == before) == (count == 1)


PARKED = np.array([3000.0, -4000.0])
DEPOTS = np.array([[0.0, 0.0], [2000.0, 2000.0]])


def vans(folder, parked_rows):
    """In metres. Three vans share two depots, and one also parks at home."""
    random = np.random.default_rng(0)
    for van in range(3):
        rows = np.repeat([*DEPOTS, PARKED], [60, 60, parked_rows * (van == 1)], 0)
        save(
            folder / f"{van}.csv", random.permutation(rows + random.normal(0, 2, rows.shape)), "x,y"
        )
    return folder


@pytest.mark.parametrize("settings", [(), ("privacy.secure_aggregation=true",)])
@pytest.mark.parametrize("parked_rows", [3, 60, 300])
def test_no_centre_is_ever_one_devices_own_place(parked_rows, settings, tmp_path):
    fleet = Fleet(cluster_job(["x", "y"], "cluster.k=4", *settings), vans(tmp_path, parked_rows))

    for round in range(1, 13):  # Each round's centres go to every device.
        fleet.until(lambda round=round: fleet.round >= round)
        centres = fleet.weights.reshape(4, 2, 2)[:, 0]
        assert np.linalg.norm(centres - PARKED, axis=1).min() > 200

    model = onnx.load_from_string(read_model(fleet.finish().aggregator.records))
    (tensor,) = (each for each in model.graph.initializer if each.name == "centres")
    centres = onnx.numpy_helper.to_array(tensor)[:, 0]
    assert np.linalg.norm(centres[:, None] - DEPOTS, axis=2).min(0).max() < 100


def test_a_device_with_a_handful_of_readings_gives_no_summary_of_them(tmp_path):
    vans(tmp_path, 0)
    save(tmp_path / "new.csv", [[TELLTALE, 7], [TELLTALE, 7]], "x,y")

    fleet = Fleet(cluster_job(["x", "y"], "train.rounds=2"), tmp_path).finish()

    assert not any(each.summary or each.answer for each in fleet.sent(Report, "new.csv"))
    assert "too little data" in fleet.device("new.csv").reason


def test_a_centre_that_is_held_back_is_said_so(tmp_path):
    fleet = Fleet(cluster_job(["x", "y"], "cluster.k=4"), vans(tmp_path, 300)).finish()

    assert any("centres lie off their windows" in note for note in fleet.status.notes)


def test_a_lone_devices_centres_reach_no_device_that_joins_later(tmp_path):
    fleet = Fleet(cluster_job(["x", "y"], "cluster.k=3", "train.rounds=0", "train.interval=30"))
    first = fleet.add("first", vans(tmp_path, 60) / "1.csv")
    fleet.until(lambda: first.model, 10_000)
    later = fleet.add("later", tmp_path / "0.csv")
    fleet.wait(2000)

    assert np.linalg.norm(fleet.weights.reshape(3, 2, 2)[:, 0] - PARKED, axis=1).min() < 10
    assert later.model is None and not later.core.run.models.ids
    assert "shows that one's readings" in fleet.device("later").reason


def test_a_reading_that_slips_into_the_label_column_is_no_class(tmp_path):
    for device in range(2):
        log = write_log(tmp_path / f"{device}.csv", device)
    with log.open("a") as file:
        file.writelines(f"{1000 + row / 10},0,5,52.520017\n" for row in range(40))

    fleet = Fleet(make_job(devices=2), tmp_path).finish()

    assert fleet.core.run.revisions.first.profile.classes == ("idle", "run", "stall")
    assert "could not read 40" in fleet.device("1.csv").reason
