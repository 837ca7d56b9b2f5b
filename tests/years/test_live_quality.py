import pytest
from msgspec.structs import replace
from support.fleet import Fleet
from support.gateways import GatewayHost
from support.logs import STATES, make_job, write_fleet, write_log
from support.plant import Pump, make_pumps, rows

from aggregator.audit import read_audit
from aggregator.controls import Forget, Pause, Pin, Request, Resume
from covey.datasets import open_dataset
from covey.live_score import Predicted
from covey.predictor import Predictor
from covey.wire import cost
from covey.wire.envelope import sealed_size
from covey.wire.messages import Report
from edge_agent.serving.novelty import familiar_in

FLIPPED = "stall", "idle", "run"
MASKS = "privacy.secure_aggregation=true"
DAY = 86400


def trained(tmp_path, *settings, site=False, architecture="features", survey_every=10):
    pumps = make_pumps(tmp_path)
    fleet = Fleet(make_job(*settings, architecture=architecture), survey_every=survey_every)
    depot = GatewayHost(fleet.aggregator, "depot") if site else None
    for pump in pumps:
        fleet.add(pump.folder.name, pump.folder, depot and depot.token())
    fleet.finish().wait(2 * survey_every)
    assert fleet.status.health == "ok"
    return fleet, pumps


@pytest.mark.parametrize(("settings", "site"), [((), False), ((), True), ((MASKS,), False)])
def test_a_new_class_is_learned_unasked_and_goes_through_the_gate(settings, site, tmp_path):
    fleet, pumps = trained(tmp_path, *settings, site=site)
    fleet.control(Pause())
    for pump in pumps:
        pump.run("cavitation", 260)
    fleet.wait(60)
    assert fleet.status.unknown_classes == ({} if settings else {"cavitation": 3 * 63})
    assert "unknown_classes" in fleet.alerts() and fleet.status.health != "ok"

    fleet.control(Resume())
    fleet.until(lambda: fleet.status.release == 2 and fleet.core.done)
    fleet.wait(60)
    model = Predictor(fleet.devices["pump-0"].model)
    assert model.classes == ("idle", "run", "stall", "cavitation")
    assert (
        model(rows("cavitation", 400, 9)[:, :2].astype("f4").reshape(-1, 8, 2)).argmax(1) == 3
    ).all()
    assert (fleet.status.health, fleet.status.unknown_classes, fleet.status.revision) == (
        "ok",
        {},
        2,
    )
    assert "revise" in [each.operation for each in read_audit(fleet.aggregator.records)]


@pytest.mark.parametrize(
    "setting", ['model.classes=["stall", "run", "idle"]', "train.follow=false"]
)
def test_with_fixed_classes_other_labels_are_only_reported(setting, tmp_path):
    fleet, pumps = trained(tmp_path, setting)
    pumps[1].run("cavitation", 260)
    pumps[2].run("idle", 16, label="call Ann on 555-0199")
    fleet.wait(7200)
    assert fleet.status.unknown_classes == {"cavitation": 63} and fleet.status.revision == 1
    assert fleet.alerts()["unknown_classes"].devices == ["pump-1"]
    assert Predictor(fleet.devices["pump-0"].model).classes[0] == (
        "stall" if "stall" in setting else "idle"
    )


@pytest.mark.parametrize(("settings", "site"), [((), False), ((), True), ((MASKS,), False)])
def test_when_the_labels_meaning_flips_health_fails_at_once(settings, site, tmp_path):
    fleet, pumps = trained(tmp_path, *settings, site=site)
    fleet.control(Pin())
    for pump in pumps:
        pump.cycle(130, FLIPPED)
    fleet.wait(30)
    live = fleet.status.live
    assert (fleet.status.health, fleet.status.alerts[0].kind) == ("failing", "falling_accuracy")
    assert live.gate["accuracy"] > 0.95
    assert (live.accuracy, live.windows) == (None, 0) if settings else live.accuracy < 0.1
    fleet.wait(7200)
    assert fleet.round == 1  # An operator has pinned it.


def test_a_finished_job_trains_again_when_its_score_falls_but_not_for_ever(tmp_path, monkeypatch):
    fleet, pumps = trained(tmp_path, architecture="logistic", survey_every=600)
    for pump in pumps:
        pump.cycle(1500, FLIPPED)
    fleet.until(lambda: fleet.status.release == 2 and fleet.core.done)
    for pump in pumps:
        pump.cycle(130, FLIPPED)
    fleet.wait(4000)
    assert fleet.status.live.accuracy > 0.8 and fleet.status.health == "ok"
    assert (fleet.round, fleet.status.revision) == (8, 1)

    for pump in pumps:
        pump.cycle(130, ("run",) * 3)
    monkeypatch.setattr("aggregator.jobs.gate.judge", lambda *_: "it loses")
    fleet.wait(3 * DAY)
    assert fleet.round == 12 and fleet.status.health == "failing"


def test_a_forecasts_error_is_reported_in_its_units(tmp_path):
    pumps = make_pumps(tmp_path)
    job = make_job(
        "model.task=forecast", "data.target=heat", "train.follow=false", architecture=None
    )
    fleet = Fleet(job, tmp_path, survey_every=10).finish()
    fleet.wait(20)
    for pump in pumps:
        pump.cycle(100)
    fleet.wait(30)
    assert 9 < fleet.status.live.rmse < 15 and fleet.status.health == "ok"


def test_labels_that_came_while_an_agent_was_down_are_scored(tmp_path):
    fleet, pumps = trained(tmp_path, "train.follow=false")
    for pump, host in zip(pumps, fleet.devices.values(), strict=True):
        pump.cycle(130, FLIPPED)
        host.workers.clear()
        host.start()
    fleet.wait(30)
    assert fleet.status.live.accuracy < 0.1


def test_one_device_that_disagrees_with_all_the_others_is_named_and_starts_no_training(tmp_path):
    fleet, pumps = trained(tmp_path)
    for pump, labels in zip(pumps, [("idle", "run", "stall")] * 2 + [FLIPPED], strict=True):
        pump.cycle(130, labels)
    fleet.wait(4000)
    assert [(x.kind, x.devices) for x in fleet.status.alerts] == [
        ("disagreeing_device", ["pump-2"])
    ]
    assert fleet.round == 1


def test_on_thirty_days_of_steady_data_health_is_always_ok_and_reports_cost_little(tmp_path):
    fleet, pumps = trained(tmp_path, architecture="logistic", survey_every=1800)
    began, seen = len(fleet.sent(Report, "pump-0")), set()
    for hour in range(0, 30 * 24, 3):
        for pump, host in zip(pumps, fleet.devices.values(), strict=True):
            pump.run(("idle", "run", "stall")[hour * 7 // 15 % 3], 40)
            host.feed(Predicted(1, fleet.world.now, 100, 2, {0: 50, 1: 30, 2: 20}))
        fleet.wait(3 * 3600)
        seen.add(fleet.status.health)
    live = fleet.status.live
    assert (
        seen == {"ok"} and live.windows == 180 and live.accuracy > 0.8 and live.mix["idle"] == 0.5
    )

    reports = fleet.sent(Report, "pump-0")[began:]
    bare = [replace(x, live=None, unknown=None) for x in reports]
    extra = sum(map(sealed_size, reports)) - sum(map(sealed_size, bare))
    extra += max(0, len(reports) - 30 * 24) * cost.billed_publish("t" * 26, sealed_size(bare[0]))
    assert 0 < extra < 0.05 * fleet.core.run.settings.job.link.idle_bytes_a_month


def test_silent_and_refused_devices_and_a_stuck_round_need_a_person(tmp_path):
    make_pumps(tmp_path)
    fleet = Fleet(make_job(rounds=0), tmp_path)
    fleet.until(lambda: fleet.status.release)
    fleet.add("stranger", tmp_path / "pump-0", fleet.aggregator.token(b"old", expires=1))
    fleet.cut_off("pump-1", "pump-2")
    fleet.wait(1000)
    assert [(x.kind, x.severity) for x in fleet.status.alerts] == [
        ("silent_devices", "failing"),
        ("refused_devices", "warning"),
        ("stuck_round", "warning"),
    ]


def test_a_window_unlike_any_in_training_is_told_from_the_usual_ones(tmp_path):
    fleet, pumps = trained(tmp_path)
    Pump(tmp_path / "pump-0", 0).cycle().run("cavitation")  # A label that the model lacks.
    profile = Predictor(fleet.devices["pump-0"].model).profile
    familiar = familiar_in(open_dataset(pumps[0].folder, make_job()).train, profile)
    shares = {
        state: familiar.misses(profile, rows(state, 4000, 7)[:, :2].reshape(-1, 8, 2)).mean()
        for state in ("idle", "run", "stall", "cavitation")
    }
    assert shares.pop("cavitation") > 0.95 and max(shares.values()) < 0.01


def test_training_again_does_not_end_the_alert_unless_it_has_helped(tmp_path, monkeypatch):
    fleet, pumps = trained(tmp_path)
    monkeypatch.setattr("aggregator.jobs.gate.judge", lambda *_: "")
    for pump in pumps:
        pump.cycle(200, FLIPPED)
    fleet.until(lambda: fleet.status.release == 2 and fleet.core.done)
    fleet.wait(DAY)
    assert "release 1 had 1 at its own" in fleet.alerts()["falling_accuracy"].text


def test_a_site_whose_only_scores_were_a_forgotten_devices_has_none(tmp_path):
    pumps, fleet = make_pumps(tmp_path), Fleet(make_job("train.follow=false"), survey_every=10)
    depot = GatewayHost(fleet.aggregator, "depot")
    for pump in pumps:
        fleet.add(pump.folder.name, pump.folder, depot.token())
    fleet.finish().wait(20)
    pumps[0].cycle(200, FLIPPED)
    fleet.until(lambda: fleet.status.live.windows)
    depot.feed(Request("forget", Forget("pump-0")))
    fleet.wait(60)
    assert fleet.status.live.windows == 0


def test_a_slow_device_gets_its_new_class_into_the_model(tmp_path):
    logs = write_fleet(tmp_path / "old", 2, labels=STATES[:2])
    fleet = Fleet(make_job(devices=2), logs, survey_every=10).finish()
    late = fleet.add("late", write_log(tmp_path / "late" / "log.csv", 5, rows=400).parent)
    late.work_seconds = 4
    fleet.wait(600)
    assert fleet.core.run.revisions.current.profile.classes == STATES
