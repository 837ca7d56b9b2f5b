"""Each file of each kind of state folder, damaged in each way, under real processes."""

import shutil
from pathlib import Path

import pytest
from support.damage import DAMAGES, damage
from support.logs import job_text
from support.processes import COVEY, Processes, covey, covey_json, need_mosquitto

from aggregator.monitoring.status import read_status
from aggregator.remote import snapshot
from covey.state.files import read_file
from edge_agent import spares

OWNERS_FLAGS = "--tag", "site=oslo", "--refuse-job", "spying", "--require", "none"


@pytest.fixture(scope="module")
def killed(tmp_path_factory, pump_logs):
    """An aggregator, a gateway and a device that finished a job, and then lost their power."""
    need_mosquitto()
    fleet = Processes(tmp_path_factory.mktemp("killed"))
    (job := fleet.folder / "job.toml").write_text(job_text(devices=1))
    try:
        token = fleet.serve(job, "--broker", "mosquitto")
        site = covey("token", "--state", fleet.state, "--gateway").stdout.strip()
        state = "--state", fleet.folder / "gateway", "--console", "off"
        fleet.start("gateway", *COVEY, "gateway", *state, "--join", site, "--id", "site")
        fleet.says("gateway", "joined the fleet")
        fleet.agent("pump", pump_logs / "pump-0", token, *OWNERS_FLAGS)
        fleet.until(lambda: fleet.status.done)
        covey("token", "--state", fleet.state, "--console")
        fleet.before = fleet.status
        for name in fleet.running:
            fleet.kill(name)
        yield fleet
    finally:
        fleet.stop()


def damaged_copies(original, folder, how, *groups):
    """Each group of files is damaged in a copy of its own, and then all the other files in one."""
    files = {str(x.relative_to(original)) for x in original.rglob("*") if x.is_file()}
    groups = [group.split() for group in groups]
    for group in (*groups, sorted(files.difference(*groups))):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(original, folder)
        for name in group:
            damage(folder / name, how)
        yield group


def outcome(processes, name, command, ready):
    """Its log, and whether it runs. One that does not must have refused in good order."""
    child = processes.start(name, *COVEY, *command)
    path = processes.folder / f"{name}.log"
    processes.until(lambda: ready in path.read_text() or child.poll() is not None)
    assert child.poll() in (None, 1, 2)
    return path.read_text(), child.poll() is None


@pytest.mark.parametrize("how", DAMAGES)
def test_an_aggregator_recovers_or_refuses(killed, processes, how):
    folder, before = processes.state, killed.before
    keys = "aggregator.key", "broker/tls.key", "console.token"
    for group in damaged_copies(killed.state, folder, how, "state.db", "state.db-wal", *keys):
        log, runs = outcome(processes, "aggregator", ["serve", "--state", folder], "serving ")
        if not runs:
            assert group[0] in keys and f"{folder / group[0]}" in log, log
            continue
        status = processes.status
        assert (status.release, status.round) == (before.release, before.round), group
        assert [each.id for each in status.devices] == [each.id for each in before.devices], group
        if group == ["aggregator.key"] or (group == ["state.db"] and how != "zeroed"):
            assert group[0] in log and "damaged_state" in [each.kind for each in status.alerts]
        processes.kill("aggregator")


@pytest.mark.parametrize("how", DAMAGES)
def test_a_gateway_recovers_or_refuses(killed, processes, how):
    folder, original = processes.folder / "site", killed.folder / "gateway"
    keys = "aggregator.key", "uplink/device.key"
    for group in damaged_copies(original, folder, how, "state.db uplink/id uplink/token", *keys):
        log, runs = outcome(processes, "gateway", ["gateway", "--state", folder], "serving site")
        assert Path(group[0]).name in log if group[0] in keys and not runs else runs, log
        with snapshot(folder) as records:
            assert read_status(records, running=True).release == killed.before.release, group
        processes.kill("gateway")


@pytest.mark.parametrize("how", DAMAGES)
def test_a_device_recovers_or_refuses(killed, processes, pump_logs, how):
    """Its aggregator is away, so all that it mends, it mends by itself."""
    folder, original = processes.folder / "pump", killed.folder / "pump"
    command = ["agent", "--state", folder, "--data", pump_logs / "pump-0"]
    settings = "id token require tags refuse-job"
    groups = "state.db", "state.db-wal state.db-shm", "device.key", settings
    for group in damaged_copies(original, folder, how, *groups):
        log, runs = outcome(processes, "pump", command, "can't reach the broker")
        assert runs or group == ["device.key"], log
        if group[0] in ("state.db", "device.key", "id"):
            whole = group == ["state.db"] and "serving release" in log  # Its journal had it all.
            assert whole or all(f"{folder / name}" in log for name in group), log
        for kept in (*settings.split(), "model.onnx", "jobs/pumps/model.onnx"):
            whole = (original / kept).read_bytes()
            processes.until(lambda kept=kept, whole=whole: read_file(folder / kept) == whole, 20)
        processes.kill("pump")


def test_with_no_snapshot_it_refuses_until_a_backup_is_restored(killed, processes, tmp_path):
    shutil.copytree(killed.state, folder := processes.state)
    state, file = ("--state", folder), tmp_path / "fleet.zip"
    assert covey_json("backup", "-o", file, *state)["bytes"] == file.stat().st_size
    assert "records are whole" in covey("restore", file, *state, expect=2).stderr
    damage(folder / "state.db", "empty")
    assert "damaged" in covey("status", *state, expect=1).stderr
    assert "records are whole" in covey("restore", file, *state, expect=2).stderr

    damage(folder / "snapshot.db", "zeroed")
    for _ in range(2):
        assert (
            "covey restore" in covey("serve", killed.folder / "job.toml", *state, expect=1).stderr
        )
    covey("restore", file, *state)
    outcome(processes, "aggregator", ["serve", *state], "serving ")
    assert processes.status.release == killed.before.release


@pytest.mark.parametrize("how", ["empty", "missing"])
def test_an_aggregator_stops_when_its_records_go_from_under_it(killed, processes, how):
    shutil.copytree(killed.state, processes.state)
    command = ["serve", "--state", processes.state]
    outcome(processes, "aggregator", command, "serving ")
    damage(processes.state / "state.db", how)
    assert processes.running["aggregator"].wait(30) == 1
    assert "recover from its snapshot" in processes.log("aggregator")
    outcome(processes, "aggregator", command, "serving ")
    assert processes.status.release == killed.before.release


def test_a_file_of_erased_flash_does_not_replace_its_spare(killed, tmp_path):
    shutil.copytree(original := killed.folder / "pump", folder := tmp_path / "pump")
    for name in ("id", "token", "require", "tags"):
        (folder / name).write_bytes(b"\xff" * (folder / name).stat().st_size)
    (folder / "refuse-job").write_text("edited\n")
    assert len(spares.mend(folder)) == 4
    assert (folder / "token").read_bytes() == (original / "token").read_bytes()
    assert (folder / "spare" / "refuse-job").read_text() == "edited\n"
