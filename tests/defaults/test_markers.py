"""Telltale readings, file names and labels are planted on devices, and must stay there."""

import contextlib
import json
import struct

import msgspec
import pytest
from log_samples import append, write
from paho.mqtt import client as mqtt
from support.console import Console
from support.fleet import Fleet
from support.live import Machine
from support.logs import job_text, make_job, write_log
from support.processes import COVEY
from support.wiretap import Wiretap

from aggregator.key_file import KEY_FILE
from covey.faults import SEE_LOG, Code, Fault
from covey.wire.messages import Report
from edge_agent.jobs.work import Failed, Fit, Hold, Install, Installed, ServingNews

READING, NAME, LABEL = 48137.154, "okafor-home", "had-a-seizure"
MARKERS = [
    *(str(each).encode() for each in (48137, NAME, LABEL)),
    *(struct.pack(form, READING) for form in ("<f", ">f", "<d", ">d")),
]
HEADER = "time,flow,heat,state"


def leaks(*contents):
    return [marker for marker in MARKERS if any(marker in content for content in contents)]


def rows(line, count=40):
    return [line.format(n=n, t=n / 10) for n in range(count)]


BAD_LOGS = {
    Code.EXTRA_CELLS: [HEADER, *rows(f"{{n}},48137,154,300,5,{LABEL}")],
    Code.NO_COLUMN: [f"time,{NAME},heat,state", *rows(f"{{t}},{READING},300,{LABEL}")],
    Code.SEVERAL_COLUMNS: [f"time,{NAME}.flow,b.flow,heat,state", *rows("{t},48137,1,300,a")],
    Code.AMBIGUOUS: [HEADER, *rows(f"03/04/2025 08:00:{{n:02}},{READING},300,{LABEL}")],
    Code.NO_LOGS: [HEADER],
    Code.NO_LABELS: [HEADER, *rows(f"{{t}},{READING},300,")],
    Code.NO_WINDOW: [HEADER, *rows(f"{{t}},{READING},300,{LABEL}", 3)],
    Code.TOO_FEW: [HEADER, *rows(f"{{t}},{READING},300,idle", 8)],
    Code.TOO_MANY_LABELS: [HEADER, *rows(f"{{t}},{READING},300,{LABEL}{{n}}", 2000)],
    Code.NO_KNOWN_CLASS: [HEADER, *rows(f"{{t}},{READING},300,{LABEL}", 20)],
    Code.OUT_OF_RANGE: [HEADER, *rows(f"{{t}},{READING},300,idle")],
}


@pytest.fixture
def fleet(pump_logs):
    fleet = Fleet(make_job("train.interval=20", "release.every=1", rounds=0), pump_logs)
    fleet.until(lambda: fleet.status.release)
    return fleet


def assert_nothing_left(fleet):
    """Not even the aggregator, which can open each message, has been told a marker."""
    records, wire = fleet.aggregator.records, fleet.world.wire
    assert not leaks(*(each.payload + each.topic.encode() for each in wire))
    assert not leaks(*(msgspec.msgpack.encode(fleet.world.read(each)) for each in wire))
    assert not leaks(*map(records.get_bytes, records.names("")), msgspec.json.encode(fleet.status))
    assert not leaks(*(each.encode() for each in fleet.notices))


def test_logs_that_cannot_be_used_are_reported_by_their_code(fleet, tmp_path):
    for code, lines in BAD_LOGS.items():
        fleet.add(code.name, write(tmp_path / code.name / f"{NAME}.csv", *lines).parent)
    partly = write_log(tmp_path / "partly" / "log.csv", labels=("idle", "run"))
    append(partly, "".join(f"{60 + row / 10},11,300,{LABEL}\n" for row in range(16)))
    append(partly, f"99,{READING}\n99.1,1,300,idle\n")
    write(partly.with_name(f"{NAME}.csv"), *BAD_LOGS[Code.NO_COLUMN])
    host = fleet.add("partly", partly.parent)
    fleet.wait(60)

    for code in BAD_LOGS:
        assert fleet.sent(Report, code.name)[-1].reason.code == code
    noticed = {each.code for each in fleet.sent(Report, "partly")[-1].notices}
    assert noticed == {Code.FILES_SKIPPED, Code.LINES_SKIPPED, Code.UNKNOWN_LABELS}
    assert leaks(" ".join(host.notices).encode()) == MARKERS[:3]  # Its own log has the details.
    assert_nothing_left(fleet)


def test_no_code_carries_its_details_by_any_way_that_a_fault_can_leave(fleet):
    held, failing = fleet.devices["pump-0"], fleet.devices["pump-1"]
    do = failing.worker.run
    for code in Code:
        fault = Fault(code, (NAME, LABEL, "flow"), 3, f"{NAME}.csv: {READING},{LABEL}")

        def fail(work, fault=fault):
            if isinstance(work, Install):
                return Installed(work.release, fault)
            return Failed(fault) if isinstance(work, Fit) else do(work)

        failing.worker.run = fail
        held.feed(ServingNews(fault, fault, (fault,)))
        held.feed(Hold("sensors", fault))
        fleet.wait(2)
        assert fleet.device("pump-0").reason.startswith(
            Fault(code, ("flow",), 3).sentence.removesuffix(SEE_LOG)
        )
        held.feed(Hold("sensors", None))
        fleet.wait(10)

    answers = [each.answer for each in fleet.sent(Report, "pump-1")]
    assert any(hasattr(each, "reason") for each in answers)
    assert_nothing_left(fleet)


EAGER = "import covey.cli, edge_agent.daemon as d; d._SURVEY_SECONDS = 0.5; covey.cli.main()"


def test_no_marker_reaches_a_real_broker_the_state_folder_or_the_api(processes, tmp_path):
    port, local, heard, ready = processes.mosquitto(), processes.mosquitto(name="local"), [], []
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
    client.on_connect = lambda *_: client.subscribe("#", 1)
    client.on_subscribe = lambda *_: ready.append(True)
    client.on_message = lambda _, __, message: heard.append((message.topic, message.payload))
    client.connect("127.0.0.1", port)
    client.loop_start()
    processes.until(lambda: ready)
    (job := tmp_path / "job.toml").write_text(job_text(devices=1))
    token = processes.serve(job, "--broker", f"mqtt://127.0.0.1:{port}")
    logs = write(tmp_path / "logs" / f"{NAME}.csv", *BAD_LOGS[Code.EXTRA_CELLS]).parent
    flags = "--data", logs, "--state", tmp_path / "pump", "--sensors", f"mqtt://127.0.0.1:{local}/#"
    flags += "--predictions", tmp_path / "gone" / f"{NAME}.jsonl"
    (tmp_path / "gone").mkdir()
    processes.start("pump", *COVEY[:-2], "-c", EAGER, "agent", *flags, COVEY_TOKEN=token)

    def says(words):
        processes.until(lambda: any(words in (d.reason or "") for d in processes.status.devices))

    says("more cells than column names")
    write_log(logs / "log.csv")
    processes.until(lambda: processes.status.done)
    (tmp_path / "gone").rmdir()
    with contextlib.closing(Machine(local)) as machine:
        machine.override = {"flow": READING, "note": LABEL, NAME: 1}
        machine.start()
        machine.send(f"{NAME} {READING}")
        for words in ("out of range", "can't be reached or written", "could not read"):
            says(words)
    client.disconnect()
    client.loop_stop()

    tap = Wiretap(bytes.fromhex((processes.state / KEY_FILE).read_text()))
    opened = [tap.read(*each) for each in heard]
    assert sum(isinstance(each, Report) for each in opened) > 5
    assert not leaks(*(topic.encode() + payload for topic, payload in heard))
    assert not leaks(*map(msgspec.msgpack.encode, opened))
    assert not leaks(*(each.read_bytes() for each in processes.state.rglob("*") if each.is_file()))
    console = Console(processes)
    for page in ("status", "devices", "releases", "audit"):
        answer = console.call(f"/api/{page}", Authorization=f"Bearer {console.token}")
        assert answer.status == 200 and not leaks(json.dumps(answer.json).encode())
    assert leaks(processes.log("pump").encode()) and not leaks(processes.log("aggregator").encode())
