"""Each key of a scenario has the effect that the manual says."""

import numpy as np
import pytest
from support.logs import STATES, make_job, write_fleet

from aggregator.monitoring.lineage import read_lineage
from aggregator.monitoring.status import read_status
from covey.events import Publish
from covey.predictor import Predictor
from covey.wire import cost
from simulations.engine.network import Network
from simulations.engine.run import running
from simulations.fleet.corpus import read_sources
from simulations.fleet.scenario import LinkProfile, load_scenario
from simulations.fleet.splits import Partition, Split
from simulations.report.measures import bill_of

PLAIN = "compression.ratio=1", "aggregate.momentum=0"


@pytest.fixture
def rehearsed(sources):
    def rehearse(table, *settings, devices=None):
        fleet = Partition(sources, Split(devices), 0)
        with running(make_job(*settings), fleet, load_scenario(table)) as run:
            run.finish()
        run.status = read_status(run.aggregator.records, running=False)
        return run

    return rehearse


def test_a_link_delays_queues_and_loses_messages():
    world, up = Network(0), Publish("cv/fleet/a/u", bytes(10_000))
    world.attach("a", LinkProfile(latency=2, up_kbps=8, down_kbps=80))
    world.attach("b", LinkProfile(loss=0.25))
    seconds = cost.billed_publish(up.topic, 10_000) / 1000

    assert world.delays(up) + world.delays(up) == pytest.approx([2 + seconds, 2 + 2 * seconds])
    assert world.delays(Publish("cv/fleet/a/d", up.payload)) == pytest.approx([2 + seconds / 10])
    assert 700 < sum(len(world.delays(Publish("cv/fleet/b/u", b""))) for _ in range(1000)) < 800


def test_a_sync_round_waits_for_its_slowest_device(rehearsed):
    quick, slow = rehearsed({}), rehearsed({"group": [{"devices": "pump-1", "work_seconds": 10}]})
    assert slow.seconds - quick.seconds == pytest.approx(4 * 9.5, abs=0.1)
    assert slow.newest_model() == quick.newest_model()


@pytest.mark.parametrize(
    ("table", "share"), [({"hours_per_day": 6}, 0.25), ({"dropout": 0.4}, 0.6)]
)
def test_devices_that_are_away_miss_that_share_of_the_rounds(rehearsed, table, share):
    settings = "train.rounds=12", "train.interval=7200", "train.steps=1", "link.heartbeat=50000"
    run = rehearsed(table, *settings, devices=24)
    merged = sum(each.updates["merged"] for each in run.status.devices)
    assert merged / 12 / 24 == pytest.approx(share, abs=0.08)


def test_a_device_that_leaves_is_replaced_by_one_that_must_enrol(rehearsed):
    run = rehearsed({"churn": 0.5}, "train.interval=43200", "train.steps=1", devices=30)

    assert 17 < run.departed < 45  # 30 × ln 2 a day, for a day and a half.
    assert len(run.status.devices) == 30 + run.departed
    assert any(each.updates["merged"] for each in run.status.devices if "+" in each.id)


def test_drift_moves_each_channel_by_about_that_many_deviations_a_day(sources):
    fleet = Partition(sources, Split(100), 0)
    with running(make_job(), fleet, load_scenario({"drift": 0.5})) as run:
        run.world.now += 4 * 86400
        shifts = []
        for index, device in enumerate(run.devices):
            mean, std = fleet.source(index).sets["train"].row_moments()
            shifts += list((device.dataset(honest=True).train.row_moments()[0] - mean) / std)
    assert np.std(shifts) == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize(("fault", "factor"), [("flip_signs", -1), ("scale", 100)])
def test_a_faulty_device_sends_its_update_times_a_factor(rehearsed, fault, factor):
    def weights(table, *settings):
        core = rehearsed(table, "train.rounds=1", *PLAIN, *settings).aggregator.core
        return core.run.history.weights(core.run.rounds.progress.head)

    first = weights({}, "optimiser.rate=1e-20")
    sound, faulty = weights({}) - first, weights({"fault": fault}) - first
    np.testing.assert_allclose(faulty, factor * sound, rtol=1e-3, atol=1e-5)


def test_a_fleet_that_flips_its_labels_learns_each_class_as_the_next(rehearsed, sources):
    model, truth = Predictor(rehearsed({"fault": "flip_labels"}).newest_model()), sources[0]
    windows = truth.sets["held_out"]
    said = model(windows.take(np.arange(len(windows)))).argmax(1)
    assert np.mean(said == (windows.targets + 1) % len(STATES)) > 0.9


def test_tags_reach_the_aggregator_and_make_cohorts(rehearsed):
    rome = {"devices": "pump-0", "tags": {"city": "rome"}}
    table = {"tags": {"city": "oslo"}, "work_seconds": 200, "group": [rome]}
    run = rehearsed(table, "cohorts.tag=city")  # Their turns take over ten deadlines.
    assert [each.tags["city"] for each in run.status.devices] == ["rome", "oslo", "oslo"]
    assert len(read_lineage(run.aggregator.records)) == 3


def test_uploads_are_counted(tmp_path):
    job = make_job("upload.bytes=2000")
    logs = write_fleet(tmp_path, labels=("idle", "run", ""))
    with running(job, Partition(read_sources(logs, job), Split(), 0)) as run:
        run.finish()
    kinds = read_status(run.aggregator.records, running=False).traffic.by_kind
    assert 3 * 2000 < kinds["query"]["up"] < 3 * 2500


def test_a_months_bill_is_what_the_agents_own_meter_counts_plus_the_idle_link(rehearsed):
    run = rehearsed({}, "compression.ratio=1")
    agents = [each.core for each in run.devices]
    metered = [each.session._meter.usage(each.jobs.link, run.world.now).billed for each in agents]
    expected = (max(metered) + run.job.link.idle_bytes_a_month) / 1e6
    assert [each.billed for each in run.devices] == metered
    assert bill_of(run).most == pytest.approx(expected, abs=1e-4)
