"""The API of a real `covey serve`, which goes on with a fleet that ran in virtual time."""

import hashlib
import re
import socket
from pathlib import Path

import pytest
from support.console import Console, store
from support.fleet import Fleet
from support.logs import job_text, make_job
from support.processes import Processes, covey, covey_json

from covey.version import VERSION

NAME = '../<b>&"?#%'
SETTINGS = "release.every=2", "release.rule=always", "train.deadline=3000"


@pytest.fixture(scope="module")
def served(tmp_path_factory, pump_logs):
    fleet = Fleet(make_job(*SETTINGS))
    for index, name in enumerate(("pump-0", "pump-1", NAME)):
        fleet.add(name, pump_logs / f"pump-{index}", tags={"city": "Oslo" if index else "Bergen"})
    fleet.add("empty", tmp_path_factory.mktemp("empty"))
    fleet.finish()
    processes = Processes(tmp_path_factory.mktemp("api"))
    store(fleet, processes.state)
    job = processes.folder / "job.toml"
    job.write_text(job_text())
    try:
        processes.serve(job, "--broker", "embedded", *(f"--set={each}" for each in SETTINGS))
        yield processes
    finally:
        processes.stop()
    assert (processes.state / "console.log").read_text() == ""


@pytest.fixture
def console(served):
    return Console(served)


def test_the_api_serves_the_documents_that_the_commands_print(served, console):
    assert console.operate("unpin").status == 200
    for name in ("releases", "audit"):
        assert console.read(f"/api/{name}") == covey_json(name, "--state", served.state)
    printed, status = covey_json("status", "--state", served.state), console.read("/api/status")
    assert list(printed) == list(status) and status["console"] == console.url
    for key in ("round", "release", "serving", "states"):  # Pings move the traffic meanwhile.
        assert printed[key] == status[key]
    assert console.read("/api/status?devices=false")["devices"] == []
    assert [each["round"] for each in console.read("/api/rounds")["rounds"]] == [1, 2, 3, 4]


def test_the_manual_names_every_field_and_operation(console):
    from aggregator.console.routes import OPERATIONS

    console.operate("unpin")
    page = (Path(__file__).parents[3] / "docs" / "api.md").read_text()
    status = console.read("/api/status")
    fields = {*status, *status["devices"][0]}
    for name in ("releases", "rounds", "audit", "tokens"):
        fields |= set(console.read(f"/api/{name}")[name][0])
    assert fields - set(re.findall(r"`(\w+)`", page)) == set()
    assert set(OPERATIONS) - set(re.findall(r"POST /api/(\w+)", page)) == set()


@pytest.mark.parametrize(
    ("query", "matched", "ids"),
    [
        ("", 4, ["empty", NAME, "pump-0", "pump-1"]),
        ("sort=-id&limit=2&offset=1", 4, ["pump-0", "empty"]),
        ("search=PUMP+city%3Doslo", 1, ["pump-1"]),
        ("search=no+logs", 1, ["empty"]),
        ("search=%25", 1, [NAME]),
        ("id=..%2F%3Cb%3E%26%22%3F%23%25", 1, [NAME]),
        ("id=pump", 0, []),
        ("state=declined", 1, ["empty"]),
        ("drifting=true", 0, []),
        ("release=2&sort=updates&limit=1", 4, ["empty"]),
        ("release=1", 0, []),
    ],
)
def test_devices_are_searched_filtered_sorted_and_paged(console, query, matched, ids):
    page = console.read(f"/api/devices?{query}")
    assert (page["matched"], [each["id"] for each in page["devices"]]) == (matched, ids)


def test_an_unchanged_document_is_not_sent_again(console):
    tag = console.get("/api/rounds").headers["ETag"]
    assert console.get("/api/rounds", If_None_Match=tag).status == 304
    assert console.get("/api/releases", If_None_Match=tag).status == 200


def test_a_download_is_the_file_that_was_signed(console):
    first = console.read("/api/releases")["releases"][0]
    model = console.get(f"/api/releases/{first['release']}/model.onnx").body
    assert hashlib.sha256(model).hexdigest() == first["file_hash"]


def test_the_console_and_the_commands_share_one_audit_log(served, console):
    assert "paused" in console.operate("pause").json["result"]
    assert console.read("/api/status")["paused"]
    covey("resume", "--state", served.state)
    refused = console.operate("revoke", device="pump-9")
    assert refused.status == 409 and "Did you mean" in refused.json["fix"]
    log = console.read("/api/audit")["audit"][-3:]
    assert [(each["operation"], each["by"].split()[-1], each["refused"]) for each in log] == [
        ("pause", "console", False),
        ("resume", "line", False),
        ("revoke", "console", True),
    ]
    assert log[2]["arguments"] == {"device": "pump-9"} and not served.status.paused


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/api/devices?limit=1001", None, 400, "<= 1000"),
        ("/api/devices?offset=-1", None, 400, ">= 0"),
        ("/api/devices?state=tired", None, 400, "is not a state"),
        ("/api/devices?sort=colour", None, 400, "can't be sorted"),
        ("/api/devices?serach=x", None, 400, "unknown field"),
        ("/api/status?devices=7", None, 400, "can't be used"),
        ("/api/releases/9/model.onnx", None, 404, "no release 9"),
        (f"/api/releases/{'9' * 5000}/model.onnx", None, 404, "not a release's number"),
        ("/static/..%2Fapp.py", None, 404, "not found"),
        ("/api/pause", None, 405, "not allowed"),
        ("/api/rollback", '{"release": "one"}', 400, "Expected `int"),
        ("/api/rollback", '{"release": 99999999999999999999}', 400, "can't be used"),
        ("/api/rollback", '{"to": 1}', 400, "unknown field"),
        ("/api/pause", '{"type": "revoke"}', 400, "can't be used"),
        ("/api/cancel", '{"token": "covey1_secret"}', 400, "neither an id"),
        ("/api/cancel", '{"token": "abc"}', 409, "no token on record"),
        ("/api/revoke", "", 400, "missing required field"),
        ("/api/revoke", b'{"device": "\xff"}', 400, "can't be used"),
        ("/api/revoke", "[" * 4000, 400, "can't be used"),
        ("/api/revoke", " " * 5000, 413, "too large"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_refused_with_the_cause_and_a_fix(console, path, body, status, words):
    answer = console.call(path, body, Authorization=f"Bearer {console.token}")
    assert answer.status == status and words in answer.json["error"] and answer.json["fix"]


def test_no_change_gets_past_the_guard(console):
    before, good = console.read("/api/audit"), f"Bearer {console.token}"
    attempts = [
        ({}, 401),
        ({"Authorization": good[:-1]}, 401),
        ({"Authorization": "Bearer é"}, 401),
        ({"Cookie": f"token={console.token}"}, 401),
        ({"Authorization": good, "Origin": "http://elsewhere.example"}, 403),
        ({"Authorization": good, "Origin": "null"}, 403),
        ({"Authorization": good, "Sec_Fetch_Site": "same-site"}, 403),
        ({"Authorization": good, "Host": "elsewhere.example"}, 403),
    ]
    for headers, status in attempts:
        assert console.call("/api/pause", "{}", **headers).status == status, headers
    assert console.read("/api/audit") == before


def test_a_connection_that_asks_for_nothing_loses_its_place(console):
    with socket.create_connection(("127.0.0.1", int(console.url.rpartition(":")[2])), 60) as idle:
        assert idle.recv(1) == b""


def test_each_command_that_has_a_result_gives_it_as_json(served, tmp_path):
    state = "--state", served.state
    assert covey_json("unpin", *state) == {"result": "new releases may ship again"}
    assert covey_json("token", *state)["token"].startswith("covey1_")
    exported = covey_json("export", "--release", 1, "--out", tmp_path / "m.onnx", *state)
    assert exported == {
        "model": str(tmp_path / "m.onnx"),
        "release": 1,
        "format": "onnx",
        "bytes": (tmp_path / "m.onnx").stat().st_size,
        "ranges_from": None,
        "accuracy_lost": None,
        "metrics": {},
        "float_metrics": {},
        "notes": [],
    }
    assert {each["version"] for each in covey_json("status", *state)["devices"]} == {VERSION}
