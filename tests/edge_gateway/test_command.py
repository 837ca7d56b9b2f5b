"""Two real brokers, with a real gateway between them."""

import pytest
from support.logs import job_text
from support.processes import COVEY, covey, covey_json, need_mosquitto


def finish_with_all_serving_the_export(processes, tmp_path):
    processes.until(lambda: processes.status.done)

    covey("export", "--state", processes.state, "-o", tmp_path / "model.onnx")
    for name in ("pump-0", "pump-1", "pump-2"):
        served = tmp_path / name / "model.onnx"
        processes.until(served.exists)
        assert served.read_bytes() == (tmp_path / "model.onnx").read_bytes()


def test_a_site_trains_through_a_gateway_that_is_killed(processes, pump_logs, tmp_path):
    need_mosquitto()
    job, site = tmp_path / "job.toml", tmp_path / "site"
    job.write_text(job_text(rounds=8) + "interval = 0.3\n")
    token = processes.serve(job, "--broker", "mosquitto", "--console", "off")
    for_gateway = covey("token", "--state", processes.state, "--gateway").stdout.strip()
    start = *COVEY, "gateway", "--state", site, "--id", "depot", "--console", "off"
    processes.start("gateway", *start, "--broker", "mosquitto", COVEY_TOKEN=for_gateway)
    processes.says("gateway", "serving depot")
    at_site = covey("token", "--state", site).stdout.strip()
    for name, its in (("pump-0", at_site), ("pump-1", at_site), ("pump-2", token)):
        processes.agent(name, pump_logs / name, its)

    processes.says("gateway", "round 2: merged 2 of 2")
    processes.kill("gateway")
    processes.start("gateway", *start)
    finish_with_all_serving_the_export(processes, tmp_path)
    assert [each.id for each in processes.status.devices] == ["depot", "pump-2"]
    status = covey_json("status", "--state", site)
    assert (status["release"], len(status["devices"])) == (1, 2)

    processes.running["gateway"].terminate()
    processes.until(lambda: "was stopped" in (processes.status.devices[0].reason or ""))
    processes.running["gateway"].wait(20)
    for wrong, fix in [
        (["gateway", "--join", token, "--state", tmp_path / "x"], "covey token --gateway"),
        (["gateway", "--join", for_gateway, "--state", processes.state], "a new folder"),
        (["agent", "--join", for_gateway, "--data", pump_logs], "is for a gateway"),
        (["serve", job, "--state", site, "--console", "off"], "a gateway's state folder"),
    ]:
        assert fix in covey(*wrong, expect=2, cwd=tmp_path).stderr


@pytest.mark.parametrize("shared", [False, True], ids=["own brokers", "one broker"])
def test_one_token_brings_devices_to_two_workers_and_one_is_killed(
    shared, processes, pump_logs, tmp_path
):
    need_mosquitto()
    (job := tmp_path / "job.toml").write_text(job_text(rounds=8) + "interval = 0.3\n")
    broker = f"mqtt://127.0.0.1:{processes.mosquitto()}" if shared else "mosquitto"
    flags = "--broker", broker, "--console", "off"
    token = processes.serve(job, *flags)
    for_workers = covey("token", "--state", processes.state, "--worker").stdout.strip()
    for name in "ab":
        words = "gateway", "--state", tmp_path / name, "--id", name, *flags
        processes.start(name, *COVEY, *words, COVEY_TOKEN=for_workers)
    processes.until(lambda: sum(bool(each.version) for each in processes.status.devices) == 2)
    for name in ("pump-0", "pump-1", "pump-2"):
        processes.agent(name, pump_logs / name, token)

    processes.says("a", "round 2: merged 2 of 2")
    for name in ("a", "pump-0"):
        processes.kill(name)
        processes.start(name)
    finish_with_all_serving_the_export(processes, tmp_path)
    at = [covey_json("status", "--state", tmp_path / name)["devices"] for name in "ab"]
    assert [len(each) for each in at] == [2, 1]
    listed = covey_json("token", "--list", "--state", processes.state)["tokens"]
    assert {(each["worker"], each["used"]) for each in listed} >= {(True, 2), (False, 3)}
