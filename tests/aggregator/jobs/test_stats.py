import zlib

import numpy as np
import pandas as pd
import pytest
from support.fleet import Fleet
from support.logs import make_job, write_log

from aggregator.controls import Stats
from aggregator.jobs.findings import StatsResult
from covey.errors import GarbageError
from covey.queries import QUERIES
from covey.wire.instructions import Query


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(make_job(devices=2, rounds=30))
    fleet.heat = {}
    for seed, (name, city) in enumerate([("a", "oslo"), ("b", "lima"), ("unlabelled", "oslo")]):
        labels = ("", "", "") if name == "unlabelled" else ("idle", "", "stall")
        log = write_log(tmp_path / f"{name}.csv", seed, rows=700, labels=labels)
        fleet.add(name, log, tags={"city": city})
        fleet.heat[name] = pd.read_csv(log)["heat"].to_numpy()
    fleet.until(lambda: fleet.round == 1)
    return fleet


def ask(fleet, cohort=None, span=None, restart=False):
    reply = fleet.control(Stats("x", "heat", cohort, (0.01, 0.5, 0.9), 5, span, 60))
    assert reply.fix is None
    if restart:
        fleet.aggregator.start()
    fleet.until(lambda: fleet.aggregator.records.get("stats/x", StatsResult))
    return fleet.aggregator.records.need("stats/x", StatsResult)


def test_every_row_is_counted_labelled_or_not_while_training_goes_on(fleet):
    result, rows = ask(fleet, restart=True), np.concatenate(list(fleet.heat.values()))

    spread = result.spread
    assert (result.devices, spread.rows, sum(spread.counts)) == (3, len(rows), len(rows))
    assert (spread.mean, spread.std) == pytest.approx((rows.mean(), rows.std()), rel=1e-6)
    expected = np.quantile(rows, [0.01, 0.5, 0.9])
    np.testing.assert_allclose(list(spread.quantiles.values()), expected, atol=0.06 * rows.std())
    # Each of three devices may count a group of ten on the wrong side of an edge.
    np.testing.assert_allclose(spread.counts, np.histogram(rows, spread.edges)[0], atol=30)
    assert fleet.finish().round == 30


def test_a_cohorts_histogram_is_exact_in_a_given_range(fleet):
    spread = ask(fleet, "city=oslo", (290.005, 320.005)).spread
    rows = np.r_[fleet.heat["a"], fleet.heat["unlabelled"]]
    assert spread.counts == np.histogram(rows, 5, (290.005, 320.005))[0].tolist()
    assert (spread.below, spread.above) == ((rows < 290.005).sum(), (rows > 320.005).sum())


def test_a_wrong_channel_or_tag_is_refused(fleet):
    assert '"heat"' in fleet.control(Stats("x", "haet", None, (), 5, None, 60)).fix
    assert "no device has the tag" in fleet.control(Stats("x", "heat", "a=b", (), 5, None, 9)).text


def test_sums_that_are_misshapen_or_a_bomb_are_refused(fleet):
    revision, query = fleet.core.run.revisions.first, Query(1, "histogram", 10**6, b"", (0.0,))
    for payload in (b"", b"junk", zlib.compress(bytes(10**7)), zlib.compress(b"\xff" * 8 * 4099)):
        with pytest.raises(GarbageError):
            QUERIES["histogram"].read(payload, query, revision)
