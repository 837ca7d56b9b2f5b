"""Intake workers: gateways among which one token's devices are shared."""

import dataclasses

import numpy as np
import pytest
from msgspec.structs import replace
from support.fleet import Fleet, rotate
from support.gateways import GatewayHost
from support.logs import make_job, write_fleet

from aggregator.controls import Reply, Request, Revoke
from aggregator.monitoring.lineage import read_model
from aggregator.monitoring.status import read_status
from covey.events import Save
from covey.stages.compress import ExactDevice
from covey.wire.envelope import Signer
from covey.wire.messages import Welcome
from edge_agent.core import Leave

LOSSY = "compression.update_bytes=80", "compression.step_bytes=80"


def with_workers(job, logs, count):
    fleet = Fleet(job)
    workers = [GatewayHost(fleet.aggregator, f"w{each}", worker=True) for each in range(count)]
    fleet.wait(2)
    for folder in sorted(logs.iterdir()):
        fleet.add(folder.name, folder)
    return fleet, workers


def names_at(worker):
    return sorted(worker.core.fleet.roster.by_name)


def updates_at(workers, kind):
    statuses = (read_status(each.records, running=True) for each in workers)
    return sum(device.updates[kind] for status in statuses for device in status.devices)


def holds_some(worker):
    polls = worker.core.sites[0].polls.by_id.values() if worker.core.sites else ()
    return any(poll.useful and poll.unanswered for poll in polls)


def kill(worker):
    worker.subscribe(None)
    worker.uplink.subscribe(None)
    worker.feed, worker.revive = (lambda event: None), worker.feed


def revive(worker):
    worker.feed = worker.revive
    worker.start()


@pytest.mark.parametrize("architecture", ["mlp", "cnn"])
def test_two_workers_give_the_bits_of_one_or_none_though_one_dies_in_a_round(architecture, logs):
    # Each worker caps updates by its own median, and these few devices' differ widely.
    job = make_job(*LOSSY, "aggregate.cap=1e9", architecture=architecture, devices=6, rounds=8)
    flat, (one, _) = Fleet(job, logs).finish(), with_workers(job, logs, 1)
    two, workers = with_workers(job, logs, 2)
    two.until(lambda: two.round == 3 and holds_some(workers[0]))
    kill(workers[0])
    two.wait(20)
    assert two.round == 3
    revive(workers[0])

    assert (
        two.finish().weights.tobytes() == one.finish().weights.tobytes() == flat.weights.tobytes()
    )
    assert [len(names_at(each)) for each in workers] == [3, 3]
    assert (updates_at(workers, "merged"), updates_at(workers, "discarded")) == (48, 0)
    assert {host.model for host in two.devices.values()} == {read_model(two.aggregator.records)}


def test_updates_that_a_worker_held_past_the_deadline_go_with_its_next(logs, monkeypatch):
    job = make_job("compression.ratio=1", "train.interval=400", devices=6, rounds=3)
    sent, encode = [], ExactDevice.encode

    def spy(self, round, change, job):
        sent.append((self._signer.public, round.round, change.delta))
        return encode(self, round, change, job)

    def run(dies, carries):
        sent.clear()
        fleet, (worker, _) = with_workers(job, logs, 2)
        fleet.until(lambda: fleet.round == 1 and holds_some(worker))
        if dies:
            kill(worker)
            fleet.until(lambda: fleet.round == 2)
            revive(worker)
            fleet.until(lambda: worker.records.get_bytes("late mean"))
        if not carries:
            worker.store.apply(Save({"late mean": None}))
        fleet.finish()
        assert updates_at([worker], "discarded") == 0
        own = Signer(worker.identity.secret).public
        return {round: delta for key, round, delta in sent if key == own}

    monkeypatch.setattr(ExactDevice, "encode", spy)
    calm, late, without = run(False, True), run(True, True), run(True, False)
    assert list(late) == [1, 3] and np.abs(calm[2]).max() > 1e-3
    np.testing.assert_allclose(late[3] - without[3], calm[2], atol=1e-7)


def test_the_workers_share_a_rounds_devices(logs):
    fleet, workers = with_workers(
        make_job("train.devices_per_round=2", devices=6, rounds=6), logs, 2
    )
    fleet.finish()
    assert [updates_at([each], "merged") for each in workers] == [6, 6]


def test_a_tokens_uses_are_counted_once_for_each_device_though_welcomes_are_lost(logs):
    fleet = Fleet(make_job(devices=4))
    workers, lost = [GatewayHost(fleet.aggregator, name, worker=True) for name in "ab"], set()

    def lose(address, message):
        first = isinstance(message, Welcome) and message.referral and address not in lost
        return first and not lost.add(address)

    fleet.wait(2)
    fleet.world.lose = lose
    for folder in sorted(logs.iterdir()):
        fleet.add(folder.name, folder, fleet.aggregator.token(b"four", uses=4))
    fleet.finish()
    assert len(lost) == sum(len(names_at(each)) for each in workers) == 4
    assert "used up" in fleet.devices["pump-5"].notices[0]


def test_a_referral_lets_in_no_other_key_and_outlives_a_restart(logs):
    fleet, (worker,) = with_workers(make_job(devices=6), logs, 1)
    device = fleet.finish().devices["pump-0"]
    token = device.core.trust.token
    assert token.fleet == worker.core.fleet.state.id
    fleet.add("copy", logs / "pump-0", token)
    fleet.add("pump-0", logs / "pump-0", token, key="another")
    device.start()
    fleet.wait(60)
    assert len(names_at(worker)) == 6 and worker.core.fleet.state.dropped["garbage"]
    assert device.core.session.schedule.acknowledged and device.core.trust.token == token


def test_a_plain_gateway_is_sent_no_devices(logs):
    fleet = Fleet(make_job(devices=1))
    depot = GatewayHost(fleet.aggregator, "depot")
    depot.core.uplink.session.own_token = replace(depot.token(), broker="virtual").encode()
    fleet.wait(2)
    fleet.add("pump-0", logs / "pump-0")
    fleet.finish()
    assert names_at(depot) == []


def test_revoking_says_where_a_device_is_and_spares_the_others(logs):
    fleet, (worker,) = with_workers(make_job(devices=6), logs, 1)
    reply = fleet.finish().control(Revoke("pump-0"))
    assert reply.text == "pump-0 was sent to the intake worker w0" and b"fleet".hex() in reply.fix

    worker.feed(Request("x", Revoke("pump-0"), "test"))
    assert worker.records.need("reply/x", Reply).fix is None
    fleet.add("new", logs / "pump-0")
    fleet.until(lambda: "new" in names_at(worker))


def test_a_new_token_takes_a_device_from_a_worker_that_is_gone_for_good(logs):
    fleet, (gone, other) = with_workers(make_job(devices=6), logs, 2)
    device = fleet.finish().devices[name := names_at(gone)[0]]
    kill(gone)
    fleet.control(Revoke("w0"))
    device.identity = dataclasses.replace(device.identity, token=fleet.aggregator.token(b"new"))
    device.start()
    fleet.until(lambda: name in names_at(other) and device.core.session.schedule.acknowledged)
    assert device.model == read_model(fleet.aggregator.records)


def test_a_dead_worker_shows_soon_and_its_newcomers_go_to_another(logs):
    fleet, (dead, other) = with_workers(make_job(devices=6), logs, 2)
    assert fleet.finish().status.health == "ok"
    kill(dead)
    for name in ("new-0", "new-1"):
        fleet.add(name, logs / "pump-0")
    fleet.wait(120)
    assert fleet.alerts()["silent_devices"].devices == ["w0"]
    fleet.until(lambda: {"new-0", "new-1"} <= {*names_at(other)}, 900)


def test_a_device_that_was_refused_for_its_name_joins_under_another(logs):
    fleet, (worker,) = with_workers(make_job(devices=6), logs, 1)
    twin = fleet.finish().add("pump-0", logs / "pump-0", key="another")
    fleet.wait(3600)
    assert "Choose another --id" in twin.notices[0] and len(twin.notices) < 30
    assert fleet.alerts()["silent_devices"].devices == ["w0"]
    twin.identity = dataclasses.replace(twin.identity, name="fresh")
    twin.start()
    fleet.until(lambda: "fresh" in names_at(worker))


def test_a_referral_that_a_rotation_has_voided_is_replaced(logs):
    fleet, (worker,) = with_workers(make_job(devices=6), logs, 1)
    late = fleet.finish().add("late", logs / "pump-0")
    fleet.until(lambda: late.core.trust.before_referral)
    fleet.cut_off("late")
    assert rotate(worker).fix is None
    fleet.wait(1)
    fleet.cut_off()
    fleet.until(lambda: "late" in names_at(worker), 900)


def test_the_aggregator_names_a_worker_whose_devices_were_stopped(logs):
    fleet, (worker, _) = with_workers(make_job(devices=6), logs, 2)
    fleet.finish().devices[names_at(worker)[0]].feed(Leave())
    fleet.wait(10)
    assert fleet.alerts()["silent_devices"].devices == ["w0"]


def test_the_workers_devices_reach_a_stated_ratio(tmp_path):
    job = make_job("compression.ratio=25", devices=12, rounds=20, architecture="mlp")
    fleet, workers = with_workers(job, write_fleet(tmp_path, 12, rows=100), 2)
    fleet.finish()
    for each in workers:
        assert 25 <= read_status(each.records, running=True).traffic.ratio < 30
