import numpy as np
import pytest
from msgspec.structs import replace
from support.fleet import Fleet
from support.logs import make_job, write_fleet, write_log

from aggregator.core import Edited
from aggregator.monitoring.lineage import read_model
from covey.algorithms.algorithm import Change
from covey.faults import Code, Fault
from covey.wire.answers import Update
from covey.wire.instructions import Train
from covey.wire.messages import Order, Report, Verdict
from edge_agent.core import Leave
from edge_agent.jobs.work import Hold


def test_a_fleet_ends_with_every_device_serving_the_exported_file(pump_logs):
    fleet = Fleet(make_job(), pump_logs).finish()
    model = read_model(fleet.aggregator.records)
    assert [host.model for host in fleet.devices.values()] == [model] * 3
    assert [each.updates["merged"] for each in fleet.status.devices] == [4, 4, 4]


def test_round_one_waits_for_min_devices(pump_logs):
    fleet = Fleet(make_job(devices=4), pump_logs)
    fleet.wait(1000)
    assert (fleet.round, fleet.status.waiting) == (0, "3 of 4 devices are ready")
    fleet.add("late", pump_logs / "pump-0")
    assert fleet.finish().device("late").updates["merged"] == 4


def test_selection_takes_a_different_few_each_round(pump_logs):
    fleet = Fleet(make_job("train.devices_per_round=1", rounds=12), pump_logs).finish()
    merged = [each.updates["merged"] for each in fleet.status.devices]
    assert sum(merged) == 12 and min(merged) > 0


def test_a_round_closes_at_its_deadline_and_the_late_update_goes_back(pump_logs):
    fleet = Fleet(make_job("train.deadline=60", rounds=2), pump_logs)
    fleet.until(lambda: fleet.core.run.rounds.open)
    opened, slow = fleet.world.now, fleet.devices["pump-2"]
    slow.work_seconds = 100
    fleet.until(lambda: fleet.round == 1)
    assert fleet.world.now - opened == pytest.approx(60)
    assert "missed the round's deadline" in fleet.device("pump-2").reason
    fleet.until(lambda: fleet.device("pump-2").updates["returned"])
    fleet.until(lambda: slow.core.run.outbox.answer is None)
    receipts = [order.receipt for order in fleet.sent(Order, "pump-2") if order.receipt]
    assert (
        receipts[0].verdict is Verdict.RETURNED
        and np.abs(slow.core.run.outbox.residual()).max() > 0
    )


def test_a_round_closes_on_its_quorum(pump_logs):
    fleet = Fleet(make_job("train.quorum=0.6"), pump_logs)
    fleet.until(lambda: fleet.core.run.rounds.open)
    fleet.devices["pump-2"].work_seconds = 100
    fleet.until(lambda: fleet.round == 1, seconds=5)
    assert [each.updates["merged"] for each in fleet.status.devices] == [1, 1, 0]


def test_training_that_is_slow_costs_pings_and_no_resent_weights(pump_logs):
    fleet = Fleet(make_job(rounds=1), pump_logs)
    fleet.until(lambda: fleet.core.run.rounds.open)
    fleet.devices["pump-0"].work_seconds = 100
    fleet.finish()
    orders = fleet.sent(Order, "pump-0")
    assert sum(isinstance(order.instruction, Train) for order in orders) == 1
    assert any(order.ask for order in orders) and fleet.device("pump-0").updates["merged"] == 1


def test_nothing_waits_long_for_a_silent_or_a_stopped_device(pump_logs):
    fleet = Fleet(make_job("train.min_devices=2", rounds=5), pump_logs)
    fleet.until(lambda: fleet.round == 1)
    fleet.cut_off("pump-0")
    fleet.devices["pump-1"].feed(Leave())
    fleet.finish(seconds=100)
    assert "does not answer" in fleet.device("pump-0").reason
    assert "was stopped" in fleet.device("pump-1").reason


def test_a_device_that_was_offline_for_a_week_catches_up(pump_logs):
    job = make_job("train.interval=3600", "train.steps=1", "release.rule=always", rounds=175)
    fleet = Fleet(job, pump_logs)
    fleet.until(lambda: fleet.round == 2, seconds=10**5)
    fleet.cut_off("pump-0")
    fleet.wait(7 * 86400)
    fleet.cut_off()
    fleet.finish(seconds=10**5)
    assert fleet.device("pump-0").updates["merged"] >= 4
    assert fleet.devices["pump-0"].model == read_model(fleet.aggregator.records)


@pytest.mark.parametrize("follows", [False, True])
def test_devices_that_cannot_train_say_why_and_still_get_the_release(follows, pump_logs, tmp_path):
    fleet = Fleet(make_job(f"train.follow={str(follows).lower()}"), pump_logs)
    (tmp_path / "other.csv").write_text("time,flux,heat,state\n" + "1,2,3,idle\n" * 20)
    fleet.add("wrong-column", tmp_path / "other.csv")
    fleet.add("hot", pump_logs / "pump-0").feed(Hold("policy", Fault(Code.HEAT)))
    fleet.until(lambda: fleet.round == 1)
    fleet.add("other-labels", write_log(tmp_path / "new" / "a.csv", labels="xyz"))
    fleet.finish().wait(60)
    assert 'no column "flow"' in fleet.device("wrong-column").reason
    reason = fleet.device("other-labels").reason
    assert reason is None if follows else "none of its classes" in reason
    assert (fleet.device("hot").state, fleet.device("hot").reason) == (
        "declined",
        Code.HEAT.sentence,
    )
    assert set(fleet.serving().values()) == {1 + follows}


def test_a_loss_that_turns_nan_is_a_reason_and_is_never_merged(pump_logs):
    fleet = Fleet(
        make_job("optimiser.rate=1e38", "optimiser.clip=0", architecture="mlp"), pump_logs
    )
    fleet.until(lambda: fleet.core.run.rounds.progress.failures == 2)
    assert fleet.round == 0 and not any(isinstance(r.answer, Update) for r in fleet.sent(Report))
    assert "NaN" in fleet.device("pump-0").reason and fleet.device("pump-0").state == "failing"


def test_a_plan_that_needs_a_newer_onnxruntime_is_declined(pump_logs, monkeypatch):
    monkeypatch.setattr("onnxruntime.__version__", "1.1.0")
    fleet = Fleet(make_job(), pump_logs)
    fleet.wait(100)
    assert fleet.device("pump-0").state == "declined"
    assert "onnxruntime can't run the model. Upgrade" in fleet.device("pump-0").reason


@pytest.mark.parametrize(("scale", "outcome"), [(1e9, "rejected"), (300, "capped")])
def test_a_wild_update_is_attributed(scale, outcome, pump_logs):
    fleet = Fleet(make_job(rounds=1), pump_logs)
    worker = fleet.devices["pump-1"].worker
    run = worker.run

    def inflated(work):
        done = run(work)
        return Change(done.delta * scale, 1, 1.0) if isinstance(done, Change) else done

    worker.run = inflated
    fleet.finish()
    assert [each.updates[outcome] for each in fleet.status.devices] == [0, 1, 0]
    assert outcome in fleet.device("pump-1").reason


@pytest.mark.parametrize("shape", [{"noise": 0.6}, {"noise": 0.1, "rows": 2500}])
def test_a_sound_device_that_joins_a_converged_fleet_is_not_blamed(shape, tmp_path):
    fleet = Fleet(make_job(rounds=20, architecture="mlp"), write_fleet(tmp_path / "f", noise=0.1))
    fleet.until(lambda: fleet.round == 14)
    fleet.add("new", write_log(tmp_path / "new.csv", 9, **shape))

    new = fleet.finish().device("new")

    assert new.updates["capped"] == new.updates["merged"] > 0
    assert (new.state, new.reason) == ("ready", None)


def test_one_class_between_all_devices_is_explained(tmp_path):
    fleet = Fleet(make_job(), write_fleet(tmp_path, labels=["idle"]))
    fleet.wait(100)
    assert "1 class" in fleet.status.waiting


def test_a_restart_in_any_round_gives_the_same_model(pump_logs):
    calm = read_model(Fleet(make_job(), pump_logs).finish().aggregator.records)
    fleet = Fleet(make_job(), pump_logs)
    for round in range(4):
        fleet.until(
            lambda r=round: fleet.round == r and any(p.useful for p in fleet.core.run.rounds.open)
        )
        fleet.aggregator.start()
    assert read_model(fleet.finish().aggregator.records) == calm


def test_an_edit_applies_what_is_safe_and_explains_the_rest(pump_logs):
    fleet = Fleet(make_job(), pump_logs).finish()
    fleet.aggregator.feed(Edited(make_job("train.steps=3", rounds=6)))
    assert fleet.finish().round == 6
    fleet.aggregator.feed(Edited(make_job("train.steps=5", "data.target=mode", rounds=9)))
    assert fleet.finish().round == 6
    assert "not applied: data.target can't change" in fleet.status.notes[0]
    settings = fleet.devices["pump-0"].core.run.models.job
    assert (settings.train.steps, settings.data.target) == (3, "state")


def test_a_wrong_column_can_be_mended_before_round_one(pump_logs):
    job = make_job()
    fleet = Fleet(replace(job, data=replace(job.data, channels=("flow", "haet"))), pump_logs)
    fleet.wait(60)
    assert 'no column "haet"' in fleet.device("pump-0").reason
    fleet.aggregator.feed(Edited(job))
    assert fleet.finish().status.release == 1


def test_a_job_without_end_keeps_its_records_bounded(pump_logs):
    job = make_job(
        "train.steps=1", "release.keep=2", "release.every=2", "release.rule=always", rounds=0
    )
    fleet = Fleet(job, pump_logs)

    def rows():
        hosts = fleet.aggregator, *fleet.devices.values()
        # The journal has a bound of its own, which is further off.
        return [len(host.store.rows) - len(host.store.names("journal/")) for host in hosts]

    fleet.until(lambda: fleet.round == 30)
    early = rows()
    fleet.until(lambda: fleet.round == 120)
    assert not fleet.core.done and all(b <= a + 4 for a, b in zip(early, rows(), strict=True))


def test_a_lost_last_receipt_is_given_again_at_the_next_heartbeat(pump_logs):
    fleet = Fleet(make_job("release.rule=always", "release.stages=[]", rounds=1), pump_logs)
    fleet.core.run.rollout.state.pinned = True  # No release follows to carry the receipt.
    fleet.world.lose = lambda _, message: isinstance(message, Order) and message.receipt
    fleet.finish().wait(10)
    assert all(host.core.run.outbox.answer for host in fleet.devices.values())
    fleet.cut_off()
    fleet.wait(3600)
    assert not any(host.core.run.outbox.answer for host in fleet.devices.values())
