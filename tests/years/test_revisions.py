import numpy as np
import pytest
from support.fleet import Fleet
from support.gateways import GatewayHost
from support.logs import make_job
from support.plant import make_pumps, rows

from aggregator.build import build
from aggregator.controls import Apply, Rollback, Unpin
from aggregator.jobs.next_profile import next_profile
from aggregator.jobs.revising import Compile, Trained
from aggregator.monitoring.lineage import read_model
from covey.predictor import Predictor
from covey.profile import Profile
from covey.revision import unpack_revision

WITH_HUM = 'data.channels=["hum", "flow", "heat"]'
PROFILE = Profile((12, 307), (2, 14), ("idle", "run", "stall"), (1, 1, 1))


def carried_over(architecture, *edit):
    """The old model's outputs and the new one's, on the same readings, and the share carried."""
    settings = "data.window=32", "train.method=local"
    old_job, job = (make_job(*settings, *more, architecture=architecture) for more in ((), edit))
    first = build(Compile(0, old_job, PROFILE))
    weights = first.weights + np.random.default_rng(0).normal(0, 0.05, len(first.weights)).astype(
        "f4"
    )
    old = unpack_revision(first.revision)
    compiled = build(Compile(0, job, next_profile(job, old), Trained(old_job, old, weights)))
    new = unpack_revision(compiled.revision)
    x = (
        np.concatenate([rows(each, 320, 0) for each in PROFILE.classes])
        .astype("f4")
        .reshape(-1, 32, 3)
    )
    x[:, :, 2] /= 5
    columns = [["flow", "heat", "hum"].index(name) for name in job.data.channels]
    before = Predictor(old.render(weights, 0, {}))(x[:, :, :2].copy())
    after = Predictor(new.render(compiled.weights, 0, {}))(x[:, :, columns].copy())
    return before, after, compiled.carried


@pytest.mark.parametrize(
    "architecture", ["logistic", "mlp", "cnn", "hybrid", "features", "gru", "lstm"]
)
@pytest.mark.parametrize("edit", [WITH_HUM, 'data.channels=["heat", "flow"]'])
def test_with_a_channel_added_or_moved_a_revision_starts_as_the_model_that_it_was(
    architecture, edit
):
    before, after, _ = carried_over(architecture, edit)
    assert np.ptp(before, 0).max() > 0.05
    np.testing.assert_allclose(after, before, atol=5e-3)


@pytest.mark.parametrize("architecture", ["mlp", "cnn", "hybrid"])
def test_so_does_a_wider_one(architecture):
    before, after, share = carried_over(architecture, "model.options.width=160")
    assert 0.03 < share < 0.9
    np.testing.assert_allclose(after, before, atol=2e-3)


@pytest.mark.parametrize("architecture", ["logistic", "hybrid", "features", "gru", "transformer"])
def test_each_class_keeps_its_weights_wherever_it_moves(architecture):
    before, after, _ = carried_over(architecture, 'model.classes=["stall", "new", "idle", "run"]')
    kept = after[:, [2, 3, 0]] ** 4  # With a new class, they are less sure.
    np.testing.assert_allclose(kept / kept.sum(1, keepdims=True), before, atol=1e-4)


@pytest.mark.parametrize(
    "edit",
    [
        "model.architecture=mlp",
        "data.window=16",
        "train.method=ridge",
        "model.normalise=false",
        'model.classes=["stall", "run", "idle"]',
        "optimiser.name=adam",
    ],
)
@pytest.mark.parametrize("privacy", ["false", "true"])
def test_a_revision_of_a_finished_job_trains_again_and_rollback_crosses_it(
    edit, privacy, pump_logs
):
    settings = "release.rule=always", f"privacy.secure_aggregation={privacy}"
    fleet = Fleet(make_job(*settings), pump_logs).finish()
    first = fleet.devices["pump-0"].model
    reply = fleet.apply(make_job(*settings, edit))
    assert (reply.facts["revision"], edit.partition("=")[0] in reply.facts["changes"]) == (2, True)
    fleet.wait(0.2)
    fleet.aggregator.start()
    assert fleet.devices["pump-0"].model == first
    fleet.finish()

    assert [(x.release, x.revision) for x in fleet.lineage] == [(1, 1), (2, 2)]
    assert fleet.round == (5 if "ridge" in edit else 8)
    assert fleet.devices["pump-0"].model == read_model(fleet.aggregator.records) != first
    fleet.control(Rollback())
    fleet.add("late", pump_logs / "pump-0")
    fleet.wait(120)
    assert {host.model for host in fleet.devices.values()} == {first}


def test_the_old_release_serves_on_if_the_revision_loses(pump_logs):
    fleet = Fleet(make_job(rounds=10), pump_logs).finish()
    fleet.apply(make_job('data.channels=["heat"]', rounds=10))
    fleet.finish()
    assert [x.state for x in fleet.lineage] == ["live", "rejected"]
    assert set(fleet.serving().values()) == {1}
    assert "training can't go on" in fleet.control(Rollback(1, reset_training=True)).text


def test_a_revision_that_cannot_be_built_stops_nothing_and_an_edit_takes_it_back(pump_logs):
    fleet = Fleet(make_job(), pump_logs).finish()
    fleet.apply(make_job("model.class_weights={nothing=2}"))
    fleet.wait(600)
    assert "can't be built" in fleet.alerts()["job_not_applied"].text
    assert set(fleet.serving().values()) == {1}
    fleet.apply(make_job())
    assert fleet.finish().status.health == "ok"
    assert (
        "another name"
        in fleet.control(Apply(make_job("model.task=cluster", architecture=None))).fix
    )


@pytest.mark.parametrize("through_a_gateway", [False, True])
def test_a_device_without_the_new_sensor_keeps_the_last_release_that_it_can_run(
    through_a_gateway, tmp_path
):
    pumps, fleet = make_pumps(tmp_path), Fleet(make_job(devices=3), survey_every=10)
    site = GatewayHost(fleet.aggregator, "depot") if through_a_gateway else None
    for pump in pumps:
        fleet.add(pump.folder.name, pump.folder, site and site.token())
    fleet.finish()
    pumps[0].new_file(hum=True).cycle(400)
    fleet.cut_off("pump-2")
    fleet.apply(make_job(WITH_HUM, devices=1 if site else 3))
    fleet.finish().cut_off()
    fleet.devices["pump-2"].start()
    fleet.wait(1500)
    assert fleet.serving() == {"pump-0": 2, "pump-1": 1, "pump-2": 1}
    fleet.add("late", pumps[1].folder, site and site.token())
    fleet.wait(100)
    assert fleet.serving()["late"] == 1
    if not site:
        assert 'no readings of "hum"' in fleet.device("pump-1").reason
        assert fleet.alerts()["missing_sensor"].devices == ["late", "pump-1", "pump-2"]
        before = len(fleet.world.wire)
        fleet.wait(3000)
        assert len(fleet.world.wire) - before <= 8

    pumps[1].new_file(hum=True).cycle()
    fleet.wait(700)
    assert fleet.serving()["pump-1"] == 2
    fleet.control(Rollback())
    fleet.control(Unpin())
    fleet.wait(100)
    assert set(fleet.serving().values()) == {1}
