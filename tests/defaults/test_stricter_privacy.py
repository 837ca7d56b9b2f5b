"""A stricter privacy setting holds from the next message, or training stops."""

import pytest
from support.fleet import Fleet
from support.logs import job_text, make_job, write_log

from aggregator.controls import Resume, Stats
from aggregator.core import Edited
from aggregator.jobs.findings import StatsResult
from covey.wire.answers import Findings, Scores, Update
from covey.wire.messages import Report

MASKS = "privacy.secure_aggregation=true"


def job(*settings):
    return make_job(*settings, rounds=6)


def in_the_open(fleet):
    """Every unmasked update and score, and every summary, since `fleet.world.wire` was cleared."""
    said = [each.answer or each.summary for each in fleet.sent(Report)]
    plain = [each for each in said if isinstance(each, Update) and each.examples]
    return plain + [each for each in said if isinstance(each, Scores)]


def at_work(fleet, kind="Train"):
    """Runs until every device has begun such work, and none has finished."""

    def all_busy():
        runs = [host.core.run for host in fleet.devices.values()]
        return fleet.round >= 1 and all(type(run._working).__name__ == kind for run in runs)

    fleet.until(all_busy)
    fleet.world.wire.clear()
    return fleet


def edit(fleet, edited, restart=False):
    if restart:
        fleet.aggregator.job = edited
        fleet.aggregator.start()
    else:
        fleet.aggregator.feed(Edited(edited))


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("kind", ["Train", "Score"])
def test_masks_apply_at_once_even_to_work_under_way(kind, restart, pump_logs):
    fleet = at_work(Fleet(job(), pump_logs), kind)

    edit(fleet, job(MASKS), restart)
    status = fleet.finish().status

    assert in_the_open(fleet) == []
    assert status.privacy.secure_aggregation and status.round == 6 and status.release
    assert not status.notes


def test_a_device_that_was_away_does_not_bring_its_unmasked_update_back(pump_logs):
    fleet = at_work(Fleet(job(), pump_logs))
    away = fleet.devices["pump-0"]
    fleet.cut_off("pump-0")
    edit(fleet, job(MASKS))
    fleet.until(lambda: away.core.run.answer)

    fleet.cut_off()
    fleet.world.wire.clear()
    away.start()

    assert fleet.finish().round == 6 and in_the_open(fleet) == []


def test_a_larger_least_group_holds_for_the_open_sum(pump_logs):
    fleet = at_work(Fleet(job(MASKS), pump_logs))
    before = fleet.round

    edit(fleet, job(MASKS, "privacy.min_group=4"))
    fleet.wait(600)

    assert (fleet.round, fleet.status.waiting) == (before, "3 of 4 devices are ready")
    assert not any(each.answer for each in fleet.sent(Report))


@pytest.mark.parametrize("restart", [False, True])
def test_epsilon_stops_training_until_it_is_taken_back(restart, pump_logs):
    fleet = at_work(Fleet(job(), pump_logs))
    before = fleet.round

    edit(fleet, job("privacy.epsilon=8"), restart)
    fleet.wait(600)

    assert fleet.round == before and not any(each.answer for each in fleet.sent(Report))
    assert fleet.status.waiting.startswith("training has stopped")
    assert "privacy.epsilon" in fleet.status.waiting
    for control in (Resume(), Stats("x", "heat", None, (), 5, None, 60)):
        assert "training has stopped" in fleet.control(control).text

    edit(fleet, job(), restart)
    status = fleet.finish().status
    assert (status.round, status.notes, status.waiting) == (6, [], None) and status.release


@pytest.mark.parametrize(
    "stricter", ["privacy.epsilon=4", "privacy.delta=1e-7", "privacy.clip=0.01", MASKS]
)
def test_a_budget_that_is_partly_spent_cannot_be_tightened(stricter, pump_logs):
    known = 'privacy.classes=["idle", "run", "stall"]'
    private = "privacy.epsilon=8", known, "privacy.normalisation={flow=[12, 2], heat=[300, 15]}"
    fleet = at_work(Fleet(job(*private), pump_logs))
    before = fleet.round

    edit(fleet, job(*private, stricter))
    fleet.wait(600)

    assert fleet.round == before and not any(each.answer for each in fleet.sent(Report))
    assert stricter.partition("=")[0] in fleet.status.waiting


def test_no_window_is_uploaded_once_the_job_stops_asking(tmp_path):
    fleet = Fleet(job("upload.bytes=2000"))
    for seed in range(3):
        log = write_log(tmp_path / f"{seed}.csv", seed, labels=("idle", "", "stall"))
        fleet.add(f"pump-{seed}", log, may_upload=True)
    at_work(fleet, "Query")

    edit(fleet, job())
    fleet.finish()

    assert not [each for each in fleet.sent(Report) if isinstance(each.answer, Findings)]


def test_an_open_question_gets_no_unmasked_answer(pump_logs):
    fleet = Fleet(job(), pump_logs).finish()
    fleet.control(Stats("x", "heat", None, (), 5, None, 60))
    at_work(fleet, "Query")

    edit(fleet, job(MASKS))
    fleet.wait(120)

    assert not any(each.answer for each in fleet.sent(Report))
    assert fleet.aggregator.records.need("stats/x", StatsResult).spread is None


def test_a_saved_file_that_asks_for_privacy_stops_training_even_if_it_is_invalid(
    processes, pump_logs, tmp_path
):
    path, text = tmp_path / "job.toml", job_text(rounds=0, devices=1) + "interval = 0.2\n"
    path.write_text(text)
    token = processes.serve(path, "--broker", f"mqtt://127.0.0.1:{processes.mosquitto()}")
    processes.agent("pump", pump_logs / "pump-0", token)
    processes.until(lambda: processes.status.round)

    path.write_text(text + "secure_aggregation = true\n")  # Under [train], where it is no key.
    processes.until(lambda: "training has stopped" in (processes.status.waiting or ""))
    stopped_at = processes.status.round
    assert not processes.status.open_rounds

    path.write_text(text)
    processes.until(lambda: processes.status.round > stopped_at)
