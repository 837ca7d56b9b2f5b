"""Devices that keep their own models, and hear their neighbours."""

import dataclasses

import numpy as np
import pytest
from msgspec.structs import replace
from support.fleet import Fleet
from support.roads import road_job, write_road

from aggregator.controls import Revoke, Rollback
from aggregator.monitoring.lineage import read_model
from covey.algorithms.gossip import own_model
from covey.codec import from_bytes
from covey.data.neighbours import TargetSeries
from covey.errors import InputError
from covey.evaluation import describe, job_of
from covey.events import Received, Tick
from covey.predictor import PERSONAL, Predictor, metadata_of
from covey.wire.peers import Readings, sender_of
from covey.wire.topics import parse
from edge_agent.jobs.work import ForJob

READINGS = "graph.readings=true"


@pytest.fixture(scope="module")
def road(tmp_path_factory):
    return write_road(tmp_path_factory.mktemp("road"))


def fleet_of(road, *settings, sharing=("s0", "s1", "s2", "s3")):
    fleet = Fleet(road_job(*settings))
    for folder in sorted(road.iterdir()):
        fleet.add(folder.name, folder, shares_readings=folder.name in sharing)
    return fleet


def own(fleet, name):
    return from_bytes(own_model(fleet.devices[name].core.run.outbox.memory()).weights)


def talk(fleet):
    names = {fleet.address(name): name for name in fleet.devices}
    direct = [each for each in fleet.world.wire if sender_of(each.payload)]
    return [(names[sender_of(x.payload)], names[parse(x.topic)[0]], x) for x in direct]


@pytest.mark.parametrize("share", [0.25, 0], ids=["all are heard", "one is silent"])
def test_a_superstep_starts_from_the_weighted_mixture_of_the_last(road, share):
    links = 'graph.links=[["s1", "s0", 3.0], ["s1", "s2", 1.0]]'
    fleet = fleet_of(road, links, "compression.ratio=1", "graph.mix=0.4", "graph.fleet=0.25")
    fleet.until(lambda: fleet.round == 1)
    delays, silent = fleet.world.delays, None if share else fleet.address("s2")
    fleet.world.delays = lambda x: [] if sender_of(x.payload) == silent else delays(x)
    fleet.until(lambda: fleet.round == 2)
    s0, s1, s2, s3 = (own(fleet, name) for name in fleet.devices)
    mixtures = {"s1": 0.6 * s1 + 0.4 * ((1 - share) * s0 + share * s2), "s3": s3}
    expected = {name: 0.75 * each + 0.25 * fleet.weights for name, each in mixtures.items()}
    fleet.until(lambda: fleet.round == 3)

    for name, start in expected.items():
        host = fleet.devices[name]
        change = host.core.run.models.revisions.codec.decode(host.store.get("job/0/payload") or b"")
        np.testing.assert_allclose(own(fleet, name) - change, start, atol=1e-6)


def test_with_no_pull_the_fleets_model_is_the_mean_of_the_devices(road):
    fleet = fleet_of(road, "compression.ratio=1", "graph.mix=0", "graph.fleet=0").finish()

    owns = [own(fleet, name) for name in fleet.devices]
    np.testing.assert_allclose(fleet.weights, np.mean(owns, 0), atol=1e-5)


def test_only_neighbours_talk_and_nobody_else_can_read_or_forge_it(road):
    fleet = fleet_of(road, READINGS).finish()

    pairs = {(a, b) for a, b, _ in talk(fleet)}
    assert pairs == {(f"s{a}", f"s{b}") for a in range(4) for b in range(4) if abs(a - b) == 1}
    assert {(fleet.address(a), fleet.address(b)) for a, b in pairs} == fleet.core.fleet.links()
    assert all(fleet.world.read(message) is None for *_, message in talk(fleet))
    to_s0 = next(message for _, to, message in talk(fleet) if to == "s0")
    neighbours = fleet.devices["s2"].core.run.talk.neighbours
    neighbours._steps.clear()
    fleet.devices["s2"].feed(Received(to_s0.topic, to_s0.payload))
    assert not list(neighbours.heard())


def test_neighbours_readings_are_used_only_where_their_owners_share_them(road):
    def rmse(fleet):
        return fleet.finish().core.run.releases.newest.metrics["rmse"]

    nobody, upstream = (
        fleet_of(road, READINGS, sharing=()),
        fleet_of(road, READINGS, sharing=["s0"]),
    )

    assert rmse(fleet_of(road, READINGS)) < 0.85 * rmse(nobody)
    held = {
        name: host.store.names("job/0/neighbour/")
        for fleet in (nobody, upstream.finish())
        for name, host in fleet.devices.items()
        if host.store.names("job/0/neighbour/")
    }
    assert held == {"s1": [f"job/0/neighbour/{upstream.address('s0')}"]}


@pytest.mark.parametrize(("name", "sent"), [("s1", 2), ("s2", 0)])
def test_live_readings_leave_only_with_the_owners_consent(road, name, sent):
    fleet = fleet_of(road, READINGS, "train.rounds=1", sharing=["s1"]).finish()
    fleet.world.wire.clear()

    fleet.devices[name].feed(ForJob(0, TargetSeries(np.array([1.8e9]), np.float32([50]))))

    assert len(talk(fleet)) == sent


def test_a_neighbours_absurd_readings_do_not_keep_the_fleet_from_a_release(road):
    fleet = fleet_of(road, READINGS)
    fleet.until(lambda: fleet.round == 2)
    neighbours = fleet.devices["s0"].core.run.talk.neighbours
    absurd = TargetSeries(neighbours.own.times, neighbours.own.values + np.float32(9e14))
    neighbours._send(fleet.address("s1"), Readings(0, absurd.pack(), live=False))
    fleet.devices["s0"].feed(Tick())

    assert fleet.finish().core.run.releases.live.metrics["loss"] < 1


def test_several_steps_are_forecast_at_once_by_a_file_that_reads_as_any_other(road):
    fleet = fleet_of(road, READINGS, "forecast.steps=3", "data.horizon=1").finish()
    model = Predictor(read_model(fleet.aggregator.records))

    [made] = describe(model, job_of(model), np.full((1, 4, 1), 50, np.float32))
    assert made["prediction"] == pytest.approx([50] * 3, abs=1)


@pytest.mark.parametrize("how", ["its owner refuses the job", "the job reads no neighbour"])
def test_readings_that_have_no_more_use_are_deleted(road, how):
    fleet = fleet_of(road, READINGS, "train.rounds=2").finish()
    host, job = fleet.devices["s1"], fleet.core.run.settings.job
    assert host.store.names("job/0/neighbour/")

    if "owner" in how:
        host.identity = dataclasses.replace(host.identity, refused_jobs={job.name})
        host.start()
    else:
        fleet.apply(replace(job, graph=replace(job.graph, readings=False)))
    fleet.wait(60)

    assert not host.store.names("job/0/neighbour/")


def test_a_device_whose_records_of_the_graph_are_zeroed_gets_them_again(road):
    fleet = fleet_of(road, READINGS)
    fleet.until(lambda: fleet.round == 3)
    host = fleet.devices["s1"]
    keys = "job/0/contacts", *host.store.names("job/0/neighbour/")
    before = {key: host.store.rows[key] for key in keys}
    host.store.rows |= {key: bytes(100) for key in (*keys, "job/0/memory/train")}
    host.start()
    fleet.finish()

    assert {key: host.store.rows[key] for key in keys} == before and len(own(fleet, "s1"))


def test_past_readings_are_sent_once(road):
    fleet = fleet_of(road, READINGS, "compression.update_bytes=64").finish()

    assert sum(len(x.payload) > 1000 for a, b, x in talk(fleet) if (a, b) == ("s0", "s1")) == 1


def test_a_device_serves_its_own_model_while_that_wins_and_not_after_a_rollback(road):
    fleet = fleet_of(road, READINGS, "release.every=4", "release.rule=always").finish()
    fleet.wait(30)
    owners = [name for name, x in fleet.devices.items() if PERSONAL in metadata_of(x.model)]

    assert "s3" in owners  # It has no neighbour downstream to mislead it.
    model = Predictor(fleet.devices["s3"].model)
    assert model(np.full((1, 4, 1), 50, np.float32)) == pytest.approx(50, abs=1)
    fleet.control(Rollback(None, False))
    fleet.wait(30)
    assert not any(PERSONAL in metadata_of(x.model) for x in fleet.devices.values())


def test_a_revoked_device_or_a_removed_edge_is_no_longer_heard_or_kept(road):
    fleet = fleet_of(road, READINGS).finish()
    job = fleet.core.run.settings.job

    fleet.control(Revoke("s0"))
    fleet.apply(replace(job, graph=replace(job.graph, links=job.graph.links[:2])))
    fleet.wait(30)

    kept = {name: len(x.store.names("job/0/neighbour/")) for name, x in fleet.devices.items()}
    assert kept == {"s0": 1, "s1": 1, "s2": 1, "s3": 0}
    assert len(fleet.core.fleet.links()) == 2


def test_a_name_in_the_graph_that_is_no_devices_is_an_alert(road):
    fleet = fleet_of(road, 'graph.links=[["s0", "s1", 1.0], ["s2", "S3", 1.0]]').finish()

    text = fleet.alerts()["job_not_applied"].text
    assert "no device's: S3" in text and "no edge: s3" in text

    fleet.apply(road_job())
    assert "job_not_applied" not in fleet.alerts()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (["privacy.epsilon=3"], "sends its own model"),
        (["aggregate.mode=async"], "sync rounds"),
        (["train.method=local"], "asks for graph learning"),
        (["link.budget_mb=50"], "limit what its neighbours send"),
        (["graph.links=[]", "graph.mix=0.3"], "no edges"),
        ([READINGS, "forecast.calendar=true"], "one series"),
        ([READINGS, "model.task=regress"], "one series"),
        (["model.task=anomaly"], "known answers"),
        ([f"graph.links={[['hub', f's{x}', 1] for x in range(65)]}"], "65 neighbours"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(settings, reason):
    with pytest.raises(InputError, match=reason):
        road_job(*settings)
