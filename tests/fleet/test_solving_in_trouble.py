"""A solved job among devices that decline, drop out or send nonsense."""

import pytest
from support.fleet import Fleet
from support.gateways import GatewayHost
from support.logs import STATES, make_job, write_fleet, write_log

from aggregator.controls import Pause, Request, Resume, Revoke, Rollback, Unpin
from aggregator.core import Edited
from covey.algorithms import ALGORITHMS
from covey.solver.gram import from_triangle, to_triangle
from covey.state.migrate import migrate
from covey.state.records import MemoryStore, Records
from covey.wire.instructions import Query, Unmask
from covey.wire.messages import Order

RIDGE, MASKS = ALGORITHMS["ridge"], "privacy.secure_aggregation=true"


def job(*settings, rounds=0, devices=4):
    return make_job(*settings, rounds=rounds, devices=devices, architecture="features")


def released(folder, count, *settings, behind_a_gateway=0):
    fleet = Fleet(job(*settings, devices=count))
    site = GatewayHost(fleet.aggregator, "depot") if behind_a_gateway else None
    for at, logs in enumerate(sorted(write_fleet(folder, count).iterdir())):
        fleet.add(logs.name, logs, site.token() if at < behind_a_gateway else None)
    fleet.until(lambda: fleet.status.release)
    fleet.wait(30)
    return fleet, site


def grow(fleet, folder, *numbers):
    for number in numbers:
        write_log(folder / f"pump-{number}" / "later.csv", 70 + number, rows=300)
        fleet.devices[f"pump-{number}"].start()


def windows_kept(fleet):
    query = [x.instruction for x in fleet.sent(Order) if isinstance(x.instruction, Query)][-1]
    records, revision = fleet.aggregator.records, fleet.core.run.revisions.first
    payloads = map(records.need_bytes, records.names("contribution/"))
    return sum(RIDGE.read(each, query, revision)[0] for each in payloads)


def reconnect(fleet, *names):
    fleet.cut_off()
    for name in names:
        fleet.devices[name].start()


@pytest.mark.parametrize(
    ("row", "column", "value"), [(0, 0, 1e20), (5, 9, 1e12), (1, 9, 1e7), (0, 1, -50)]
)
def test_a_matrix_that_no_windows_could_give_is_rejected(row, column, value, tmp_path, monkeypatch):
    local = type(RIDGE).local

    def spoiled(self, asked):
        numbers = local(self, asked)
        if len(asked.dataset.train) > 150:
            matrix = from_triangle(numbers[1:])
            matrix[row, column] = matrix[column, row] = value
            numbers[1:] = to_triangle(matrix)
        return numbers

    monkeypatch.setattr(type(RIDGE), "local", spoiled)
    write_log(write_fleet(tmp_path, 4) / "pump-1" / "more.csv", 70, rows=300)

    fleet = Fleet(job("compression.ratio=1", rounds=1), tmp_path).finish()

    assert "out of range" in fleet.device("pump-1").reason
    assert fleet.lineage[0].contributors == ["pump-0", "pump-2", "pump-3"]
    assert fleet.lineage[0].metrics["accuracy"] > 0.9


@pytest.mark.parametrize("way", ["direct", "gateway", "masks"])
def test_devices_that_keep_declining_are_left_alone(way, tmp_path):
    fleet, site = released(
        tmp_path, 4, *[MASKS] * (way == "masks"), behind_a_gateway=way == "gateway"
    )
    for at in range(3):
        log = write_log(tmp_path / f"tiny-{at}.csv", at, rows=24, labels=("idle",))
        fleet.add(log.stem, log, site and site.token())
    fleet.wait(200)
    messages = len(fleet.world.wire)

    fleet.wait(1000)

    assert len(fleet.world.wire) == messages


def test_an_answer_that_a_rollback_discards_is_asked_for_again(tmp_path):
    fleet, _ = released(tmp_path, 4)
    fleet.devices["pump-1"].work_seconds = 20
    fleet.control(Pause())
    grow(fleet, tmp_path, 0, 1)
    fleet.wait(60)
    fleet.control(Resume())
    fleet.until(lambda: any(poll.useful for poll in fleet.core.run.rounds.open))
    fleet.wait(1)

    fleet.control(Rollback(1, True))
    fleet.control(Unpin())
    fleet.wait(1000)

    assert windows_kept(fleet) == sum(each.windows for each in fleet.status.devices)


def test_a_gateway_that_restarts_still_has_its_news_and_can_be_emptied(tmp_path):
    fleet, site = released(tmp_path, 3, behind_a_gateway=1)
    before, fleet.devices["pump-0"].work_seconds = windows_kept(fleet), 5
    grow(fleet, tmp_path, 0)
    fleet.until(lambda: fleet.core.run.rounds.open)
    fleet.wait(1)
    site.cut_uplink(True)
    fleet.wait(fleet.aggregator.job.train.deadline + 30)

    site.start()
    site.cut_uplink(False)
    fleet.wait(1000)
    assert windows_kept(fleet) > before

    site.feed(Request("r", Revoke("pump-0")))
    fleet.wait(1000)
    assert windows_kept(fleet) == before * 2 / 3


def test_a_masked_sum_stays_shut_if_those_with_news_drop_out(tmp_path):
    fleet, _ = released(tmp_path, 7, MASKS)
    fleet.control(Pause())
    grow(fleet, tmp_path, 4, 5, 6)
    fleet.wait(60)
    gone = [f"pump-{at}" for at in range(3, 7)]
    fleet.cut_off(*gone)

    fleet.control(Resume())
    fleet.wait(2000)
    assert fleet.round == 1

    reconnect(fleet, *gone)
    fleet.until(lambda: fleet.round == 2)


def test_a_masked_sum_is_taken_again_after_a_failure_or_without_some(tmp_path):
    fleet, _ = released(tmp_path, 6, MASKS)
    fleet.world.lose = lambda _, x: isinstance(x, Order) and isinstance(x.instruction, Unmask)
    grow(fleet, tmp_path, 0, 1, 2)
    fleet.until(lambda: fleet.core.run.rounds.progress.failures, 5000)

    fleet.cut_off(*(away := ("pump-3", "pump-4", "pump-5")))
    fleet.until(lambda: fleet.round == 2, 5000)
    assert "without 3 device(s): pump-3, pump-4, pump-5" in fleet.status.notes[0]

    reconnect(fleet, *away)
    fleet.until(lambda: fleet.round == 3 and not fleet.status.notes)


@pytest.mark.parametrize("private", [False, True])
def test_the_only_round_waits_out_an_outage(private, tmp_path):
    known = f"privacy.classes={list(STATES)}", "privacy.normalisation={flow=[12,2], heat=[307,14]}"
    settings = ("privacy.epsilon=100", *known) * private
    fleet = Fleet(job(*settings, rounds=1, devices=6), write_fleet(tmp_path, 6))
    fleet.until(lambda: any(p.subject.share >= private / 2 for p in fleet.core.run.rounds.open))
    assert [(each.round, each.chosen) for each in fleet.status.open_rounds] == [(1, 6)]
    fleet.cut_off(*(away := list(fleet.devices)[1:]))

    fleet.wait(2000)
    assert fleet.round == 0 and fleet.status.waiting == "1 of 3 devices are ready"

    reconnect(fleet, *away)
    assert len(fleet.finish().lineage[0].contributors) >= 3
    assert any("the noise is" in note for note in fleet.status.notes) == private


def test_a_head_without_a_removed_device_ships_though_it_does_not_win(tmp_path):
    fleet, _ = released(tmp_path, 5)

    for name in ("pump-3", "pump-4"):
        fleet.control(Revoke(name))
        fleet.wait(1000)

    assert fleet.status.release == 3
    assert fleet.lineage[-1].contributors == ["pump-0", "pump-1", "pump-2"]


def test_a_device_that_joins_a_finished_job_is_named(tmp_path):
    fleet = Fleet(job(rounds=1), write_fleet(tmp_path / "logs", 4)).finish()
    assert fleet.status.notes == []

    fleet.add("late", write_log(tmp_path / "late.csv", 9))
    fleet.wait(60)
    assert "without 1 device(s): late. Set train.rounds = 0" in fleet.status.notes[0]

    fleet.aggregator.feed(Edited(job()))
    fleet.wait(60)
    assert fleet.status.notes == [] and "late" in fleet.lineage[-1].contributors


def test_another_byte_budget_solves_again(tmp_path):
    fleet, _ = released(tmp_path, 4)

    fleet.aggregator.feed(Edited(job("compression.ratio=1")))
    fleet.wait(100)

    assert [each.updates["merged"] for each in fleet.status.devices] == [2] * 4


@pytest.mark.parametrize("kind", ["ridge", "cluster"])
def test_an_open_round_with_sums_of_an_older_layout_is_dropped_by_the_upgrade(kind):
    records = Records(MemoryStore())
    records.put("poll/round/1", {"subject": [3, 1, kind]})
    records.put("answer/round/1/device", [[4, 1, b"sums"]])

    migrate(records, "aggregator", 2)

    assert not [*records.names("poll/"), *records.names("answer/")]
