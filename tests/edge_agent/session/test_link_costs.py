"""Budgets, hanging up between rounds, and transfers in chunks, in virtual time."""

import pytest
from support.fleet import Fleet
from support.logs import make_job

from aggregator.controls import Rollback
from aggregator.monitoring.lineage import read_model
from covey.errors import InputError
from covey.events import LinkLimits, Overhead
from covey.job.traffic import LinkSettings
from covey.state.records import MemoryStore, Records
from covey.wire import chunks, cost
from covey.wire.messages import Chunk, Order, Want
from edge_agent.jobs import models
from edge_agent.session.meter import Meter

DAY = 86400
NOW = 1_800_000_000
BUDGET = "link.budget_mb=0.15", "link.budget_period=day"


def test_a_device_near_its_budget_sits_out_and_still_gets_a_rollback(pump_logs):
    settings = "release.every=3", "release.rule=always", "train.steps=1", "train.interval=30"
    fleet = Fleet(make_job(*BUDGET, *settings, rounds=0), pump_logs)
    fleet.wait(DAY / 2)
    spent_at, release = fleet.round, fleet.status.release
    assert spent_at > 10 and "near its byte budget" in fleet.device("pump-0").reason
    fleet.devices["pump-0"].start()
    fleet.wait(100)
    assert fleet.round == spent_at and "near its byte budget" in fleet.device("pump-0").reason

    fleet.control(Rollback(release - 1))
    fleet.wait(DAY / 2 - 200)
    assert max(fleet.serving().values()) < release
    # Counted here from the wire, with the keepalives that a virtual link does not send.
    mine = [each for each in fleet.world.wire if fleet.address("pump-1") in each.topic]
    billed = sum(cost.billed_publish(each.topic, len(each.payload)) for each in mine)
    assert 100_000 < billed + DAY / 300 * 11 / 12 * cost.PING.billed <= 150_000
    fleet.wait(DAY / 4)
    assert fleet.round > spent_at + 10


def test_a_budget_that_the_idle_link_would_eat_is_refused():
    with pytest.raises(InputError, match="idle link alone"):
        make_job("link.budget_mb=1")


@pytest.mark.parametrize(
    ("stopped", "started", "still_counted"),
    [(NOW, NOW + 60, True), (NOW, NOW + 2 * DAY, False), (NOW, 5, True), (5, NOW, True)],
)
def test_only_a_believable_clock_ages_the_count(stopped, started, still_counted):
    store = MemoryStore()
    records = Records(store)
    Meter(records, stopped).overhead(Overhead(1, 1, 5000), stopped)
    store.apply(*records.drain())
    usage = Meter(Records(store), started).usage(LinkSettings(budget_period="day"), started)
    assert usage.billed == (5000 if still_counted else 0)


def test_agents_hang_up_between_rounds_and_miss_none(pump_logs):
    job = make_job("link.disconnect=true", "train.interval=1800", "release.every=2", rounds=5)
    fleet, online = Fleet(job, pump_logs), []
    while not fleet.core.done:
        fleet.wait(10)
        online += [bool(host.subscribed) for host in fleet.devices.values()]
    assert sum(online) < 0.03 * len(online)
    assert [each.updates["merged"] for each in fleet.status.devices] == [5, 5, 5]
    fleet.wait(60)
    assert {host.model for host in fleet.devices.values()} == {read_model(fleet.aggregator.records)}
    assert fleet.device("pump-0").state == "asleep"


@pytest.mark.parametrize("way", ["down", "up"])
def test_a_transfer_resumes_after_a_restart_of_either_side(way, pump_logs, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1024)
    fleet = Fleet(make_job("compression.ratio=1", rounds=2, architecture="mlp"), pump_logs)
    host = fleet.devices["pump-0"]
    topic = f"{fleet.address('pump-0')}/{way[0]}"

    def moved():
        return [
            each
            for each in fleet.world.wire
            if each.topic.endswith(topic) and len(each.payload) > 1024
        ]

    fleet.until(lambda: fleet.round == (way == "down") and fleet.core.run.rounds.open)
    mark = len(moved())
    count = -(-fleet.core.run.revisions.codec.lossless_bytes // 1024)
    assert count > 3 * chunks.WINDOW
    fleet.until(lambda: len(moved()) > mark + 2 * chunks.WINDOW)
    host.start()
    fleet.aggregator.start()
    fleet.until(
        lambda: (
            fleet.core.run.rounds.open[-1].answered >= {fleet.address("pump-0")}
            or fleet.round > (way == "down")
        )
    )
    assert count - 1 <= len(moved()) - mark <= count + 2 * chunks.WINDOW
    assert fleet.finish().device("pump-0").updates["merged"] == 2
    assert fleet.sent(Want) and all(len(each.data) <= 1024 for each in fleet.sent(Chunk))


def test_wrong_first_weights_fall_back_to_a_snapshot(pump_logs, monkeypatch):
    seeded = models.seeded_weights
    monkeypatch.setattr(models, "seeded_weights", lambda plan: seeded(plan) + 1)
    fleet = Fleet(make_job(), pump_logs).finish(seconds=60)
    bases = [path.base for order in fleet.sent(Order, "pump-0") for path in order.paths]
    assert bases[:2] == [b"", None] and fleet.device("pump-0").updates["merged"] == 4


def test_time_that_passed_before_a_boot_with_no_clock_counts_once_the_clock_is_set():
    records = Records(MemoryStore())
    Meter(records, NOW).overhead(Overhead(1, 1, 5000), NOW)
    Meter(records, 5).overhead(Overhead(1, 1, 70), 5)
    usage = Meter(records, NOW + 2 * DAY).usage(LinkSettings(budget_period="day"), NOW + 2 * DAY)
    assert usage.billed < 5000


def test_a_device_whose_budget_cannot_pay_for_its_paths_pings_hangs_up(pump_logs):
    fleet = Fleet(make_job("link.budget_mb=10"), pump_logs).finish()
    for name, seconds in (("pump-0", 25), ("pump-1", 230)):
        fleet.devices[name].feed(LinkLimits(keepalive=seconds))
    fleet.wait(DAY)
    assert [each.state for each in fleet.status.devices] == ["asleep", "ready", "ready"]
    assert "a ping every 25 s" in fleet.device("pump-0").reason
