import pytest
from msgspec.structs import replace
from support.fleet import Fleet
from support.gateways import GatewayHost
from support.logs import make_job

from aggregator.audit import read_audit
from aggregator.controls import Apply, Pause, Retire
from aggregator.monitoring.jobs import read_job_list
from aggregator.monitoring.lineage import read_model
from covey.state.files import folder_name
from covey.wire.messages import Join
from edge_agent.model_files import ModelFiles


def second(*settings, **shape):
    return make_job("name=heat", "model.task=forecast", "data.target=heat", *settings, **shape)


def other(*settings, **shape):
    return make_job("name=other", "train.seed=1", *settings, **shape)


def forecast(*settings):
    return second(*settings, architecture=None)


def test_a_second_job_trains_beside_the_first_and_leaves_its_weights_as_they_were(pump_logs):
    sizes = "compression.update_bytes=64", "compression.step_bytes=64"
    alone = Fleet(make_job(*sizes), pump_logs).finish()
    fleet = Fleet(make_job(*sizes), pump_logs)
    assert fleet.apply(forecast("release.rule=always")).facts["revision"] == 1
    fleet.finish()

    assert fleet.weights.tolist() == alone.weights.tolist()
    assert len(fleet.sent(Join)) == 3
    for host in fleet.devices.values():
        assert host.models == {
            n: read_model(fleet.records_of(x)) for n, x in enumerate(fleet.core.runs)
        }
    listed = read_job_list(fleet.aggregator.records).jobs
    assert [(x.name, x.round, x.release, x.done) for x in listed] == [
        ("pumps", 4, 1, True),
        ("heat", 4, 1, True),
    ]
    assert fleet.status.health == "ok"


def test_a_retired_job_leaves_every_device_and_comes_back_with_new_release_numbers(pump_logs):
    fleet = Fleet(make_job(), pump_logs)
    fleet.apply(other())
    fleet.finish().cut_off("pump-2")
    fleet.control(Retire(job="pumps"))
    fleet.wait(60)
    assert [sorted(host.models) for host in fleet.devices.values()] == [[1], [1], [0, 1]]
    fleet.cut_off()
    fleet.aggregator.start()  # With the retired job's file, as its service would be.
    fleet.wait(60)
    assert not fleet.devices["pump-2"].store.names("job/0/")
    assert (fleet.status.name, fleet.status.jobs) == ("other", ["other"])
    assert "retired" in fleet.control(Pause(job="pumps")).text
    assert read_model(fleet.records_of("pumps"))

    fleet.apply(make_job("train.steps=20", rounds=8))
    assert fleet.finish().serving() == dict.fromkeys(fleet.devices, 2)
    assert {x.operation for x in read_audit(fleet.aggregator.records) if x.job == "pumps"} >= {
        "retire",
        "apply",
    }


def test_with_no_job_left_a_device_stays_in_touch_cheaply_and_takes_the_next(pump_logs):
    fleet = Fleet(make_job(), pump_logs).finish()
    fleet.control(Retire())
    fleet.wait(600)
    before = len(fleet.world.wire)
    fleet.wait(5 * 3600)
    assert len(fleet.world.wire) - before <= 3 * 8 and not any(
        x.models for x in fleet.devices.values()
    )
    fleet.apply(other())
    assert fleet.finish().status.release == 1


def test_a_job_goes_only_to_the_devices_that_it_names_and_whose_owners_allow_it(pump_logs):
    fleet = Fleet(make_job())
    for name, kind, refused in (("a", "pump", ()), ("b", "fan", ()), ("c", "pump", ["other"])):
        fleet.add(name, pump_logs / "pump-0", tags={"kind": kind}, refused_jobs=frozenset(refused))
    fleet.apply(other('devices=["kind=pump"]', devices=1))
    fleet.finish()
    assert [sorted(x.models) for x in fleet.devices.values()] == [[0, 1], [0], [0]]
    assert not fleet.devices["b"].store.names("job/1/")
    devices = {x.id: x for x in fleet.status_of("other").devices}
    assert [*devices] == ["a", "c"] and "owner refuses" in devices["c"].reason
    assert fleet.status.health == "ok"

    fleet.apply(other('devices=["kind=fan"]', devices=1))
    fleet.wait(60)
    assert [sorted(x.models) for x in fleet.devices.values()] == [[0], [0, 1], [0]]


@pytest.mark.parametrize(
    "broken",
    ['data.channels=["nothing"]', "model.class_weights={nothing=2}", "optimiser.rate=1e30"],
)
def test_a_broken_job_does_not_disturb_another(broken, pump_logs):
    fleet = Fleet(make_job(rounds=8), pump_logs)
    fleet.apply(other(broken, "optimiser.clip=0", "train.deadline=5", architecture="mlp"))
    fleet.until(lambda: fleet.core.run.state.done)
    assert [x.updates["merged"] for x in fleet.status.devices] == [8] * 3
    fleet.wait(1000)
    assert fleet.status.states["ready"] == 3
    assert {each.job for each in fleet.status.alerts} == {"other"}


def test_jobs_share_one_budget_equally_however_greedy_one_is(pump_logs):
    fleet = Fleet(
        make_job("link.budget_mb=2.8", "compression.ratio=1", rounds=0, architecture="mlp"),
        pump_logs,
    )
    fleet.apply(other("train.interval=1500", rounds=5))
    fleet.until(lambda: fleet.core.runs["other"].state.done, 20_000)
    assert "byte budget" in fleet.device("pump-0").reason
    assert fleet.status_of("other").round == 5
    assert max(each.billed for each in fleet.status.devices) < 2.8e6
    refused = fleet.control(Apply(other("link.heartbeat=60")))
    assert "share one connection" in refused.text


def test_devices_hang_up_between_rounds_only_when_every_job_lets_them(pump_logs):
    fleet = Fleet(make_job("link.disconnect=true", "train.interval=600"), pump_logs)
    fleet.apply(other("train.interval=250", rounds=6))
    fleet.until(lambda: fleet.status.states["asleep"] == 3)
    fleet.finish(20_000)
    assert [
        x.updates["merged"] for job in fleet.core.runs for x in fleet.status_of(job).devices
    ] == [4] * 3 + [6] * 3


def test_epsilon_is_reported_for_each_job_and_in_total_and_is_never_reset(pump_logs):
    known = (
        "privacy.normalisation={flow=[12,2],heat=[307,14]}",
        'model.classes=["idle","run","stall"]',
    )
    fleet = Fleet(first := make_job("privacy.epsilon=4", *known), pump_logs)
    fleet.apply(other("privacy.epsilon=2", *known))
    fleet.until(lambda: fleet.round == 2)
    spent = fleet.status.privacy.spent
    fleet.apply(replace(first, model=replace(first.model, architecture="mlp")))
    assert fleet.status.privacy.spent == spent > 0
    fleet.finish().control(Retire(job="other"))
    fleet.apply(first)
    assert fleet.finish().round == 4
    listed, privacy = read_job_list(fleet.aggregator.records), fleet.status.privacy
    assert spent < privacy.spent <= 4 and 0 < listed.retired[0].epsilon_spent <= 2
    assert (
        privacy.total_spent
        == listed.epsilon_spent
        == privacy.spent + listed.retired[0].epsilon_spent
    )
    wider = replace(first, data=replace(first.data, channels=("flow", "heat", "hum")))
    assert "privacy.normalisation" in fleet.control(Apply(wider)).fix


def test_a_gateway_carries_every_job_and_chooses_among_its_own_devices(pump_logs):
    fleet = Fleet(make_job())
    depot = GatewayHost(fleet.aggregator, "depot", {"site": "oslo"})
    for folder in sorted(pump_logs.iterdir()):
        fleet.add(folder.name, folder, depot.token())
    fleet.apply(other('devices=["site=oslo", "!pump-2"]', devices=2))
    fleet.finish().wait(60)
    assert [sorted(x.models) for x in fleet.devices.values()] == [[0, 1], [0, 1], [0]]
    assert fleet.devices["pump-0"].models[1] == read_model(fleet.records_of("other"))
    fleet.control(Retire(job="other"))
    fleet.wait(60)
    assert [sorted(x.models) for x in fleet.devices.values()] == [[0]] * 3


@pytest.mark.parametrize("name", ["pumps", "pump faults", "../x", ".", "a/b", "泵" * 100, "a%2Fb"])
def test_a_jobs_name_stays_one_folder_of_the_state(name, tmp_path):
    files = ModelFiles(tmp_path)
    files.swap(0, "first", b"zero")
    files.swap(3, name, b"three")
    assert (tmp_path / "jobs" / folder_name(name) / "model.onnx").read_bytes() == b"three"
    assert (tmp_path / "model.onnx").read_bytes() == (
        tmp_path / "jobs/first/model.onnx"
    ).read_bytes()
    assert ModelFiles(tmp_path).names == {0: "first", 3: name}
    ModelFiles(tmp_path).swap(3, "", None)
    assert [each.name for each in (tmp_path / "jobs").iterdir()] == ["first"]


def test_a_retired_job_does_not_come_back_as_another_and_none_at_all_is_an_alert(pump_logs):
    fleet = Fleet(make_job("name=heat"), pump_logs).finish()
    fleet.control(Retire())
    assert "can't change" in fleet.control(Apply(forecast())).text
    assert "every job is retired" in fleet.alerts()["no_release"].text


def test_a_new_job_does_not_wait_for_a_device_that_it_leaves_out(pump_logs):
    fleet = Fleet(make_job(), pump_logs).finish()
    fleet.apply(other('devices=["!pump-2"]', devices=2))
    assert [each.id for each in fleet.status_of("other").devices] == ["pump-0", "pump-1"]
