import hashlib
import random

import numpy as np
import pytest
from msgspec.structs import replace
from support.fleet import Fleet
from support.gateways import GatewayHost
from support.logs import make_job

from aggregator.controls import Reply, Request, Rollback, Stats
from aggregator.core import Edited
from aggregator.jobs.findings import StatsResult
from aggregator.monitoring.lineage import read_model
from aggregator.monitoring.status import read_status
from covey.errors import CoveyError
from edge_agent.core import Leave
from edge_agent.jobs import installer

LOSSLESS = "compression.ratio=1"


def with_sites(job, logs):
    """Three devices at a depot, two at a shed behind the depot, and one joined directly."""
    fleet = Fleet(job)
    depot = GatewayHost(fleet.aggregator, "depot")
    shed = GatewayHost(depot, "shed")
    for folder, above in zip(sorted(logs.iterdir()), [depot] * 3 + [shed] * 2, strict=False):
        fleet.add(folder.name, folder, above.token())
    fleet.add("pump-5", logs / "pump-5")
    return fleet, depot, shed


def weights(fleet):
    return fleet.core.run.history.weights(fleet.core.run.rounds.progress.head)


def serves_the_release(fleet):
    model = read_model(fleet.aggregator.records)
    return all(host.model == model for host in fleet.devices.values())


@pytest.mark.parametrize(
    "settings",
    [
        (),
        ("train.method=scaffold",),
        ("model.task=anomaly", "model.architecture=pca", "data.target=''", "anomaly.scope=fleet"),
        ("model.task=forecast", "data.target=flow", "train.method=ridge", "optimiser.l2=0.01"),
    ],
)
def test_lossless_gateways_give_the_flat_merge_and_the_very_file(settings, logs):
    shape = {"architecture": "linear", "rounds": 1} if "train.method=ridge" in settings else {}
    job = make_job(LOSSLESS, "release.rule=always", *settings, devices=6, **shape)
    flat, (tiered, _, _) = Fleet(job, logs).finish(), with_sites(job, logs)

    np.testing.assert_allclose(weights(tiered.finish()), weights(flat), atol=1e-5)
    assert tiered.lineage[-1].metrics == pytest.approx(flat.lineage[-1].metrics, rel=1e-4)
    assert serves_the_release(tiered)


def test_a_site_costs_the_uplink_what_one_device_does(logs):
    job = make_job("compression.update_bytes=64", "compression.step_bytes=64", devices=6, rounds=20)
    fleet, depot, _ = with_sites(job, logs)
    assert serves_the_release(fleet.finish()) and fleet.lineage[-1].metrics["accuracy"] > 0.9
    site, alone = (fleet.device(name).traffic for name in ("depot", "pump-5"))
    assert site.up + site.down < 1.3 * (alone.up + alone.down)
    assert read_status(depot.records, running=True).release == fleet.status.release


def test_in_an_outage_a_site_keeps_its_round_and_serves_a_newcomer_from_its_cache(logs):
    job = make_job("release.every=2", "train.interval=20", devices=6, rounds=0)
    fleet, depot, _ = with_sites(job, logs)
    fleet.until(lambda: fleet.round == 3)
    fleet.until(lambda: depot.core.sites[0].polls.by_address)
    depot.cut_uplink(True)
    fleet.wait(30)
    depot.start()
    newcomer = fleet.add("new", logs / "pump-0", depot.token())
    fleet.wait(600)
    assert newcomer.model == fleet.devices["pump-0"].model is not None
    assert "out of reach" in read_status(depot.records, running=True).waiting

    merged = fleet.device("depot").updates["merged"]
    depot.cut_uplink(False)
    fleet.wait(300)
    updates = fleet.device("depot").updates
    assert updates["returned"] == 1 and updates["merged"] > merged
    assert fleet.status.release == fleet.serving()["new"]


@pytest.mark.parametrize("seed", range(4))
def test_restarts_of_gateways_at_any_time_change_nothing(seed, logs):
    job = make_job(LOSSLESS, "release.every=2", devices=6)
    (calm, _, _), (fleet, *gateways) = with_sites(job, logs), with_sites(job, logs)
    chance = random.Random(seed)
    for _ in range(15):
        fleet.wait(chance.expovariate(0.5))
        chance.choice(gateways).start()
    assert (weights(fleet.finish()) == weights(calm.finish())).all()
    fleet.until(lambda: serves_the_release(fleet))


def test_a_rollback_passes_down_and_cannot_be_made_at_a_gateway(logs):
    job = make_job("release.every=2", "release.rule=always", "train.interval=60", devices=6)
    fleet, depot, _ = with_sites(job, logs)
    fleet.finish().control(Rollback())
    fleet.wait(30)
    assert set(fleet.serving().values()) == {1} and serves_the_release(fleet)
    depot.feed(Request("x", Rollback(2), "test"))
    assert "follows its aggregator" in depot.records.need("reply/x", Reply).text


def test_a_release_that_a_gateway_made_up_is_not_installed(logs):
    fleet, depot, _ = with_sites(make_job(devices=6), logs)
    before, site = fleet.finish().devices["pump-0"].model, depot.core.sites[0]
    entry = replace(site.releases.live, serial=9)
    model = site.revisions.first.render(site.history.weights(entry.weights), 9, {"made": "up"})
    changes = {"number": 9, "digest": hashlib.sha256(model).digest(), "metadata": {"made": "up"}}
    entry.release = replace(entry.release, **changes)
    site.releases.add(entry, ())
    site._serve(entry, "")
    fleet.wait(5000)
    assert {host.model for host in fleet.devices.values()} == {before}
    assert "did not sign it" in read_status(depot.records, running=True).devices[0].reason


def test_a_release_that_a_site_cannot_run_goes_back(logs, monkeypatch):
    fleet = Fleet(make_job(devices=2))
    depot = GatewayHost(fleet.aggregator, "depot")
    for name in ("pump-0", "pump-1"):
        fleet.add(name, logs / name, depot.token())

    def fail(model, revision):
        raise CoveyError("no such operator")

    monkeypatch.setattr(installer, "_smoke_test", fail)
    entry = fleet.finish().lineage[-1]
    assert entry.state == "rolled back" and "most of its site refused it" in entry.reason


def test_statistics_add_up_through_gateways(logs):
    fleet, _, _ = with_sites(make_job(devices=6), logs)
    fleet.finish().control(Stats("x", "heat", None, (0.5,), 5, None, 60))
    fleet.wait(30)
    rows = 3 * sum(60 + 25 * index for index in range(6))
    assert fleet.aggregator.records.need("stats/x", StatsResult).spread.rows == rows


def test_a_rule_that_does_not_compose_is_refused_at_the_door_and_after_an_edit(logs):
    fleet = Fleet(make_job("aggregate.rule=median"))
    depot = GatewayHost(fleet.aggregator, "depot")
    fleet.wait(10)
    assert any("must see each device's update" in each for each in depot.notices)

    fleet, _, _ = with_sites(make_job(devices=1, rounds=0), logs)
    fleet.until(lambda: fleet.round == 3)
    fleet.aggregator.feed(Edited(make_job("aggregate.rule=median", devices=1, rounds=0)))
    fleet.wait(5)
    merged = fleet.device("depot").updates["merged"]
    fleet.wait(20)
    assert "must see each" in fleet.device("depot").reason
    assert fleet.device("depot").updates["merged"] == merged


@pytest.mark.parametrize("selection", ["random", "fair"])
def test_slow_devices_hold_up_neither_a_sites_rounds_nor_its_statistics(selection, logs):
    settings = "train.devices_per_round=1", f"train.selection={selection}", "release.rule=always"
    fleet = Fleet(make_job(*settings, "release.stages=[]", devices=4, rounds=6))
    depot = GatewayHost(fleet.aggregator, "depot")
    hosts = [fleet.add(f"pump-{n}", logs / f"pump-{n}", depot.token()) for n in range(4)]
    fleet.until(lambda: fleet.round == 1)
    hosts[0].work_seconds = 280
    fleet.control(Stats("x", "heat", None, (0.5,), 5, None, 60))
    fleet.until(lambda: fleet.round == 6 and fleet.aggregator.records.get("stats/x", StatsResult))
    assert fleet.aggregator.records.need("stats/x", StatsResult).spread.rows == 3 * (85 + 110 + 135)


def test_an_edit_before_round_1_waits_for_the_sites_new_summary(logs):
    fleet = Fleet(make_job("data.target=''", "data.labels=file", devices=2))
    depot = GatewayHost(fleet.aggregator, "depot")
    for folder in sorted(logs.iterdir())[:3]:
        fleet.add(folder.name, folder, depot.token())
    fleet.until(lambda: "class" in (fleet.status.waiting or ""))
    fleet.aggregator.feed(Edited(make_job(devices=2)))
    assert serves_the_release(fleet.finish())


def test_a_site_outside_a_cohort_does_not_stand_in_for_its_absent_devices(logs):
    fleet = Fleet(make_job("cohorts.tag=city", "train.deadline=20", devices=4))
    depot = GatewayHost(fleet.aggregator, "depot")
    for folder in sorted(logs.iterdir())[:3]:
        fleet.add(folder.name, folder, depot.token())
    away = fleet.add("pump-5", logs / "pump-5", tags={"city": "oslo"})
    fleet.until(lambda: fleet.round == 1)
    away.feed(Leave())
    assert "city=oslo got no model" in " ".join(fleet.finish().status.notes)
