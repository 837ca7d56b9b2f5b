"""Damage to any file that readings or serving keep is mended or told of. So is a full disk."""

import contextlib
import json
import logging
import resource
import shutil
import sqlite3
from types import SimpleNamespace

import numpy as np
import pytest
from support.clips import write_pictures, write_trunk
from support.fleet import Fleet
from support.live import reading
from support.logs import make_job, write_log
from support.processes import wait_for

from aggregator.monitoring.lineage import read_model
from covey.data import Payload, ReadingStore, store
from covey.data.losses import Losses
from covey.datasets import open_dataset
from covey.errors import CoveyError
from covey.faults import Code
from covey.job_file import parse_job
from covey.reactor import Reactor
from covey.tasks import task_of
from covey.tasks.task import examples_for
from edge_agent.jobs.readiness import Readiness
from edge_agent.jobs.runtime import Runtime
from edge_agent.jobs.work import Survey
from edge_agent.jobs.worker import Worker
from edge_agent.model_files import ModelFiles
from edge_agent.serving.clip_store import ClipStore
from edge_agent.serving.event_outbox import EventOutbox
from edge_agent.serving.places import parse_places
from edge_agent.serving.recording import Recording
from edge_agent.serving.scorer import Health
from edge_agent.serving.service import Service
from edge_agent.serving.sinks import FileSink
from edge_agent.serving.sources import FileSource

JOB, PAYLOADS, CLIP, EVENT = make_job(), 1800, bytes(range(1, 256)), b'{"release":1}'
FILES = (
    *("logs/readings.db", "logs/readings.db-wal", "logs/readings.db-shm", "logs/readings.tally"),
    *("logs/views/*.db", "logs/views/*.db-wal", "logs/views/*.features"),
    *("logs/recorded/*.wav", "logs/recorded/.clips", "logs/recorded/.clips.spare"),
    *(name + copy for name in (".events", ".followed", ".usual") for copy in ("", ".spare")),
)


def zero(path, start, size):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(min(size, path.stat().st_size - start)))


DAMAGE = {
    "emptied": lambda path, size: path.write_bytes(b""),
    "truncated": lambda path, size: path.write_bytes(path.read_bytes()[: size // 2 + 1]),
    "zeroed at the start": lambda path, size: zero(path, 0, min(4096, size // 2)),
    "zeroed in the middle": lambda path, size: zero(path, size // 2, max(18, size // 4)),
    "missing": lambda path, size: path.unlink(),
}


def payloads(rows):
    random = np.random.default_rng(rows.start)
    return [Payload("pump", json.dumps(reading(n, random)).encode(), n) for n in rows]


def stored(folder):
    kept = store.open_store(folder)
    live = (source for source in kept.sources() if source.kind == "payloads")
    return [x for source in live for chunk in kept.chunks(source) for x in kept.payloads(chunk)]


def worker_for(recording):
    return Worker("pump", recording.open, Runtime(), lambda model: None)


def service_for(device, state):
    out = [str(state.with_name(name)) for name in ("predictions", "events")]
    return Service(parse_places(device.log, None, *out), state, ModelFiles(state), Reactor())


def features_of(device, state):
    dataset = open_dataset(device.pictures, device.camera, state / "logs")
    found = examples_for(task_of(device.camera), dataset.train, device.revision)
    return found.windows.take(found.indices).tobytes(), dataset.losses


@pytest.fixture(scope="module")
def device(tmp_path_factory, pump_logs):
    """Its state is as `kill -9` leaves it, with some of each database still in its journal."""
    folder = tmp_path_factory.mktemp("device")
    (state := folder / "running").mkdir()
    release = read_model(Fleet(JOB, pump_logs).finish().aggregator.records)
    (state / "model.onnx").write_bytes(release)
    camera = {
        "name": "camera",
        "data": {"source": "image", "labels": "folder", "size": 16},
        "model": {"task": "classify", "backbone": str(write_trunk(folder / "trunk.onnx"))},
        "train": {"rounds": 1, "min_devices": 1},
    }
    pictures, camera = write_pictures(folder / "cameras" / "one"), parse_job(camera)
    revision = Fleet(camera, pictures.parent).finish().core.run.revisions.current
    log = write_log(folder / "log.csv")
    device = SimpleNamespace(log=log, pictures=pictures, camera=camera, revision=revision)
    device.features, _ = features_of(device, state)
    ClipStore(state / "logs" / "recorded", Losses()).add(CLIP, 1e6)
    with pytest.MonkeyPatch.context() as patch, service_for(device, state) as service:
        patch.setattr(store, "CHUNK_BYTES", 1 << 14)
        worker = worker_for(service.recording)
        for start in range(1000, 1000 + PAYLOADS, 300):
            service.recording.inbox.put(payloads(range(start, start + 300)))
            worker.run(Survey(JOB, None))
            if start == 1900:
                dataset = worker._datasets.of(JOB)
                for db in (dataset._rows._db, dataset._logs.store._db):
                    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        wait_for((state / ".followed").exists)
        device.state = shutil.copytree(state, folder / "killed")
    EventOutbox(device.state, FileSink(folder / "no" / "such"), Losses()).send([EVENT], 0)
    with log.open("a") as file:
        for row in range(601, 621):
            print(*reading(row, np.random.default_rng(row)).values(), sep=",", file=file)
    device.intact = restart(device, shutil.copytree(device.state, folder / "intact" / "state"))
    return device


def restart(device, state):
    """What the device has after it has started again, and what it tells its fleet and its log."""
    predictions, events = state.with_name("predictions"), state.with_name("events")
    service = service_for(device, state)
    usual = service._jobs[0]._usual
    ClipStore(state / "logs" / "recorded", service.recording.losses)
    with service:
        worker = worker_for(service.recording)
        surveyed = worker.run(Survey(JOB, None))
        wait_for(lambda: predictions.exists() and events.exists(), 10)
        told = [*service.health(0).notices, *surveyed.notices]
        has = {"payloads": stored(state / "logs"), "summary": surveyed.summary, "usual": usual}
        worker.close()
    has["features"], losses = features_of(device, state)
    has["clips"] = [path.read_bytes() for path in state.glob("logs/recorded/*.wav")]
    has["served"] = predictions.read_bytes(), events.read_bytes()
    lines = [each.text for each in Readiness(1).on_surveyed(surveyed, JOB, 0)]
    told = {each.code: each.count for each in (*told, *losses)}
    return SimpleNamespace(has=has, told=told, lines=lines + [str(each) for each in losses])


def test_the_files_below_are_all_that_it_keeps_and_they_raise_no_alarm(device):
    listed = {path for pattern in ("model.onnx", *FILES) for path in device.state.glob(pattern)}
    has = device.intact.has

    assert listed == {path for path in device.state.rglob("*") if path.is_file()}
    assert (device.intact.told, device.intact.lines) == ({}, [])
    assert (len(has["payloads"]), has["clips"], has["features"]) == (
        (PAYLOADS, [CLIP], device.features)
    )
    assert has["usual"] and [len(each.splitlines()) for each in has["served"]] == [5, 1]


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("file", FILES)
def test_each_damaged_file_is_mended_and_what_was_lost_is_told(device, tmp_path, caplog, file, how):
    state = shutil.copytree(device.state, tmp_path / "state")
    [path] = state.glob(file)
    if path.suffix == ".db" and how not in ("emptied", "missing"):
        with contextlib.closing(sqlite3.connect(path)) as db:  # Or its journal may hide the damage.
            db.execute("PRAGMA wal_checkpoint")
    DAMAGE[how](path, path.stat().st_size)

    with caplog.at_level(logging.WARNING, "covey"):
        after = restart(device, state)

    log, intact = "\n".join([*after.lines, *caplog.messages]), device.intact.has
    differs = {key for key in intact if after.has[key] != intact[key]}
    lost = sum(len(intact[key]) - len(after.has[key]) for key in ("payloads", "clips"))
    assert after.told.get(Code.READINGS_LOST, 0) == lost and after.has["summary"]
    if lost:
        assert differs <= {"payloads", "summary", "clips"}
        assert f"{lost:,} reading(s)" in log or f"{lost} clip(s)" in log
        kept = {each.content for each in after.has["payloads"]}
        assert kept <= {each.content for each in intact["payloads"]}
    else:
        assert not differs
    # These are rebuilt whole, and look the same after a power cut or a change of settings.
    if not (file.endswith(("-shm", "*.db-wal")) or ("views" in file and how == "missing")):
        assert after.told and path.name.removesuffix("-wal") in log
    assert not restart_finds_damage(state)


def restart_finds_damage(state):
    before = sorted(state.glob("logs/damaged-*"))
    ReadingStore(state / "logs").verify()
    return before != sorted(state.glob("logs/damaged-*"))


@pytest.mark.parametrize("name", [".events", ".followed", ".usual"])
def test_the_loss_of_both_copies_is_told(device, tmp_path, caplog, name):
    state = shutil.copytree(device.state, tmp_path / "state")
    for path in state.glob(f"{name}*"):
        zero(path, 12, 8)

    with service_for(device, state) as service:
        [notice] = wait_for(lambda: service.health(0).notices, 10)

    assert notice.code is Code.SERVING_RECORD_LOST and f"{name} and its spare" in caplog.text


def test_a_place_in_the_logs_that_an_earlier_release_saved_is_kept(device, tmp_path):
    state = shutil.copytree(device.state, tmp_path / "state")
    for path in (state / ".followed", state / ".usual"):
        path.write_bytes(b"{" + path.read_bytes()[10:].partition(b"{")[2])
        path.with_name(f"{path.name}.spare").unlink()

    assert restart(device, state) == device.intact


def filled(folder, rows=3000):
    recording = Recording(None, folder, lambda *_: None)
    recording.inbox.put(payloads(range(rows)))
    recording.close()
    return folder / "readings.db"


def test_a_device_left_with_nothing_to_train_on_still_says_why_after_a_restart(tmp_path):
    filled(tmp_path).unlink()

    for _ in range(2):
        worker = worker_for(Recording(None, tmp_path, lambda *_: None))
        surveyed = worker.run(Survey(JOB, None))
        worker.close()
        del worker
        assert [(each.code, each.count) for each in surveyed.notices] == [
            (Code.STORE_DAMAGED, 0),
            (Code.READINGS_LOST, 3000),
        ]


@pytest.mark.parametrize("table", ["sqlite_master", "sources"])
def test_payloads_outlast_the_pages_that_lead_to_them(tmp_path, table):
    path = filled(tmp_path)
    with contextlib.closing(sqlite3.connect(path)) as db:
        pages = dict(db.execute("SELECT name, rootpage FROM sqlite_master"))
    zero(path, 4096 * (pages.get(table, 1) - 1), 4096)

    assert len(stored(tmp_path)) == 3000


def test_a_salvage_that_fails_for_lack_of_room_is_done_later(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    zero(filled(tmp_path), 0, 100)
    with monkeypatch.context() as patch, pytest.raises(CoveyError, match="No space left"):
        patch.setattr(store, "copy_readable", full)
        store.open_store(tmp_path)

    assert len(stored(tmp_path)) == 3000


@pytest.mark.parametrize("file", ["readings.db", "views/*.db"])
def test_damage_while_it_runs_is_mended_by_the_survey_that_meets_it(tmp_path, file):
    recording = Recording(None, tmp_path, lambda *_: None)
    worker = worker_for(recording)
    recording.inbox.put(payloads(range(3000)))
    worker.run(Survey(JOB, None))
    dataset = worker._datasets.of(JOB)
    for db in (dataset._rows._db, dataset._logs.store._db):
        db.executescript("PRAGMA wal_checkpoint(TRUNCATE); PRAGMA shrink_memory")
    [path] = tmp_path.glob(file)
    zero(path, path.stat().st_size - 8192, 8192)
    recording.inbox.put(payloads(range(3000, 3100)))

    surveyed = worker.run(Survey(JOB, None))

    assert surveyed.summary and surveyed.reason is None
    assert surveyed.notices[0].code in (Code.STORE_DAMAGED, Code.FILE_REBUILT)
    assert stored(tmp_path)[-100:] == payloads(range(3000, 3100))


@contextlib.contextmanager
def room_for(size):
    """No file can grow past this size, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_on_a_full_disk_each_file_says_so_and_is_written_once_there_is_room(
    device, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("edge_agent.serving.recording.SAVE_SECONDS", 0.1)
    monkeypatch.setattr("edge_agent.serving.sinks._PATIENCE_SECONDS", 0.1)
    state = shutil.copytree(device.state, tmp_path / "state")
    for path in state.glob(".usual*"):
        path.unlink()
    service, windows = service_for(device, state), open_dataset(device.log, JOB).train
    clips = ClipStore(state / "logs" / "recorded", service.recording.losses)
    subjects = "/predictions", "/events", ".events", ".usual", "clips", "readings"

    def write_each():
        service.recording.before_refresh(JOB.data, windows)
        clips.add(CLIP, 1e6)

    with contextlib.ExitStack() as running:
        with room_for(10):
            service._events.send([EVENT], 0)
            service.recording.inbox.put(payloads(range(5000, 5010)))
            running.enter_context(service)
            write_each()
            wait_for(lambda: all(each in caplog.text for each in subjects), 10, lambda: caplog.text)
            health = service.health(0)
        assert health.stopped and {each.code for each in health.notices} == {Code.DISK}
        write_each()
        wait_for(lambda: service.health(0) == Health(), 10, lambda: service.health(0))

    served = map(json.loads, (tmp_path / "predictions").read_text().splitlines())
    assert [each["row"] for each in served] == list(range(604, 621, 4))
    assert (tmp_path / "events").read_bytes().split() == [EVENT] * 2
    assert len(stored(state / "logs")) == PAYLOADS + 10
    assert len([*state.glob("logs/recorded/*.wav"), *state.glob(".usual*")]) == 4
    assert not [*state.rglob("*.part")]


def test_a_place_in_the_logs_that_found_no_room_is_saved_later(tmp_path):
    losses = Losses()
    source = FileSource(write_log(tmp_path / "log.csv"), tmp_path / "mark", lambda: 0, losses)
    source.read_as(JOB.data)
    source.poll(0, False)
    with room_for(10):
        source.mark(0)
    assert [each.code for each in losses.faults] == [Code.DISK]

    source.mark(10)

    assert not losses.faults and b"log.csv" in (tmp_path / "mark").read_bytes()


def test_a_view_that_found_no_room_is_not_taken_for_damaged(tmp_path):
    log, kept = write_log(tmp_path / "log.csv"), store.open_store(tmp_path / "logs")
    kept.ask_limit(kept, JOB.data.store_mb * 1e6)
    with room_for(0), pytest.raises(CoveyError, match="free disk space"):
        open_dataset(log, JOB, tmp_path / "logs")

    assert not open_dataset(log, JOB, tmp_path / "logs").losses
