"""Format 1's records come through their migration whole, or are left as they were."""

import dataclasses
import enum
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import zlib
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from aggregator.audit import AuditEntry
from aggregator.brokers.choice import BrokerLocation
from aggregator.controls import Reply
from aggregator.fleet.job_list import ListedJob
from aggregator.fleet.roster import Device, FleetState
from aggregator.jobs import cohorts, history, polls
from aggregator.jobs.journal import Round
from aggregator.jobs.records import Participation, Progress, Question, RolloutState, RunState
from aggregator.jobs.releases import Catalogue, ReleaseRecord
from aggregator.jobs.uploads import UploadedWindows
from aggregator.tickets import TicketRecord
from covey.errors import InputError
from covey.job import Job
from covey.privacy import profiling
from covey.privacy.graph import Graph
from covey.privacy.ledger import Ledger
from covey.privacy.protocol import Party
from covey.profile import Summary
from covey.revision import RevisionStore
from covey.stages import masked_sum
from covey.state.folder import FORMAT_VERSION, Database, StorageError
from covey.state.lock import FolderLock
from covey.state.records import Records
from edge_agent.jobs import outbox, releases
from edge_agent.session import enrolment, meter

FORMAT_1 = Path(__file__).with_name("format-1")
FOLDERS = sorted(str(each.parent.relative_to(FORMAT_1)) for each in FORMAT_1.rglob("state.db"))

# What today's code reads each record as, by a pattern of its name. None is for plain bytes.
TYPES = {
    r"(cohort/)?algorithm/.*|(weights|step|chunk|memory)/.*": None,
    r"revision|settings|residual|payload|unmasked": None,
    r"answer/.*": polls._Stored,
    r"audit|collected|instructions": int,
    r"audit/.*": AuditEntry,
    r"broker": BrokerLocation,
    r"catalogue": Catalogue,
    r"cohorts": cohorts._Turns,
    r"console": str,
    r"device/.*": Device,
    r"entry/.*": ReleaseRecord,
    r"fleet": FleetState,
    r"history": history._Tree,
    r"job": Job,
    r"jobs": list[ListedJob],
    r"journal/.*": Round,
    r"masking": list[tuple[int, Party]],
    r"meter": meter._Counts,
    r"notes|refusals": dict[str, str],
    r"outbox": outbox._Held,
    r"participant/.*": Participation,
    r"poll/.*": Question,
    r"privacy/graph": Graph,
    r"privacy/ledger": Ledger,
    r"privacy/length": float,
    r"profiling": profiling._Found,
    r"(cohort/)?progress": Progress,
    r"releases": releases._Served,
    r"reply/.*": Reply,
    r"rollout": RolloutState,
    r"run": RunState,
    r"session": enrolment._Stored,
    r"sum/.*": masked_sum._State,
    r"summary/.*": Summary,
    r"ticket/.*": TicketRecord,
    r"upload/.*": UploadedWindows,
}

# Where a format-1 record's contents may now be, if not under its own name alone.
AGENT_MOVES = {
    r"(uplink/|)brief": [r"\1settings"],
    r"(uplink/|)kit": [r"\1revision"],
    r"(uplink/|)standing": [r"\1session"],
}
MOVES = {
    "agent": AGENT_MOVES,
    "aggregator": {
        **AGENT_MOVES,
        r"(cohort/|)(velocity|squares|residual)": [r"\1algorithm/\2"],
        r"device/(.*)": [r"device/\1", r"participant/\1"],
        r"doorway": ["broker"],
        r"facts": ["fleet", "run", "notes", "instructions"],
        r"landing/(.*)": [r"upload/\1"],
        r"pipeline": ["catalogue", "rollout"],
        r"sum/(.*)": [r"sum/\1", r"poll/\1"],
    },
}
RENAMED = {
    "astray": ["wants_snapshot"],
    "era": ["restart"],
    "fleet": ["id"],
    "heads": ["device_count"],
    "landing": ["uploads"],
    "last_round": ["last_round", "last_merged"],
    "task": ["task", "instruction", "query"],
    "tasks": ["instructions"],
    "terms": ["calibration"],
}

# What no stored fleet happens to hold, as format 1 wrote it. No value here is a default.
UNCOMMON = {
    "device/full": {
        **{"address": "full", "name": "pump-9", "key": b"k" * 32, "ticket": b"t", "login": b"l"},
        **{"boots": [b"boot"], "receipt": [7, 1], "usage": [1, 2, 3, 4], "tags": {"a": "b"}},
        **{"setup": b"setup", "weights": b"weights", "needed": [b"n"], "counted": [b"c"]},
        **{"windows": [5, 6], "refused": [2, "no"], "agreement": [0.5, 0.25]},
        "traffic": {"link": [8, 9]},
        **dict.fromkeys(["revoked", "gateway", "silent", "unacknowledged", "astray"], True),
        **dict.fromkeys(["queries_only", "may_upload"], True),
        **{key: key for key in ("version", "reason", "drift", "fault", "conflict")},
        **{"last_contact": 1.5, "back_at": 2.5, "cloned_until": 3.5, "conflict_at": 4.5},
        **{"heard": 10, "sent": 11, "release": 12, "heads": 13, "needs_bytes": 14, "dense": 15},
        **{"last_round": 16, "last_chance": 17, "merged": 18, "returned": 19, "discarded": 20},
        **{"rejected": 21, "capped": 22},
    },
    "facts": {
        **{"fleet": "fleet", "tasks": 9, "done": True, "paused": True, "authority": b"a" * 32},
        **{"garbage": 1, "replayed": 2, "throttled": 3},
        "notes": {"landing": "uploads wait", "ratio": "out of reach"},
    },
    "pipeline": {
        **{"serials": 9, "numbers": 8, "last_round": 7, "live": 6, "current": 5, "stage": 4},
        **{"due_again": True, "pinned": True, "overruled": True, "phase": "soak", "until": 1.5},
        **{"canaries": ["a"], "missed": ["b"], "tries": 3, "retries": 2, "cohorts": {"a=b": 1}},
    },
    "cohort/progress": {"round": 2, "era": 5, "cohort": "a=b"},
    "landing/7/full": {"device": "pump-9", "task": 7, "windows": b"windows"},
    "squares": b"the fleet's",
    "cohort/squares": b"a cohort's",
}

KILL_IN_MIGRATION = """
import os, pathlib, signal, sys
from covey.events import Save
from covey.state.folder import Database

def apply_and_die(database, save, apply=Database.apply):
    database._db.execute("PRAGMA cache_size = 1")  # So that uncommitted pages reach the disk.
    writes = list(save.writes.items())
    apply(database, Save(dict(writes[: round(float(sys.argv[3]) * len(writes))])))
    os.kill(os.getpid(), signal.SIGKILL)

Database.apply = apply_and_die
Database(pathlib.Path(sys.argv[1]), sys.argv[2])
"""


def copy_of(name, folder):
    return shutil.copytree(FORMAT_1 / name, folder)


def owner_of(folder):
    return "aggregator" if (folder / "aggregator.key").exists() else "agent"


def contents(folder):
    """The format's version and the records, read without migrating them."""
    with closing(sqlite3.connect(folder / "state.db")) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        return version, dict(database.execute("SELECT key, value FROM records"))


def migrated(folder):
    Database(folder, owner_of(folder)).close()
    return contents(folder)


def put_as_format_1(folder, records):
    with closing(sqlite3.connect(folder / "state.db")) as database, database:
        for name, record in records.items():
            raw = record if isinstance(record, bytes) else msgspec.msgpack.encode(record)
            row = name, zlib.crc32(raw), raw
            database.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?)", row)


def type_of(name):
    own = name.removeprefix("uplink/").removeprefix("job/0/")
    (kind,) = (kind for pattern, kind in TYPES.items() if re.fullmatch(pattern, own))
    return kind


def new_names(name, owner):
    for pattern, names in MOVES[owner].items():
        if match := re.fullmatch(pattern, name):
            return [match.expand(each) for each in names]
    return [name]


def fields_of(value):
    """A record as a dictionary, with its defaults. Anything else is left as it is."""
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    return dataclasses.asdict(value) if dataclasses.is_dataclass(value) else value


def says(new, old):
    """Whether a value of today's types says all that a stored one did. It may have new fields."""
    if isinstance(new, msgspec.Struct) and (config := new.__struct_config__).array_like:
        tag = [] if config.tag is None else [config.tag]
        new = [*tag, *msgspec.structs.astuple(new)][: len(old)]
    new = fields_of(new)
    if isinstance(old, dict) and isinstance(new, dict):
        return all(has_key(new, key, value) for key, value in old.items())
    if isinstance(old, list) and isinstance(new, set):
        return new == set(old)
    if isinstance(old, list) and isinstance(new, list | tuple):
        return len(new) == len(old) and all(map(says, new, old))
    return old == (new.value if isinstance(new, enum.Enum) else new)


def has_key(fields, key, value):
    return any(name in fields and says(fields[name], value) for name in RENAMED.get(key, [key]))


def found_in(new, key, value):
    """At any depth."""
    fields = fields_of(new)
    return isinstance(fields, dict) and (
        has_key(fields, key, value) or any(found_in(each, key, value) for each in fields.values())
    )


def lost_in_migration(folder):
    """Each record, or key of one, that today's code would not read as it was stored."""
    (version, stored), owner, lost = contents(folder), owner_of(folder), []
    assert version == 1 and stored
    with Database(folder, owner) as database:
        records = Records(database)
        today = {
            name.replace("job/0/", ""): (
                records.need(name, kind) if (kind := type_of(name)) else records.need_bytes(name)
            )
            for name in records.names("")
        }
    for name, raw in stored.items():
        names = new_names(name, owner)
        new = {each: today.get(each) for each in names}
        old = msgspec.msgpack.decode(raw) if type_of(names[0]) else raw
        if isinstance(old, dict):
            lost += [f"{name}: {key}" for key in old if not found_in(new, key, old[key])]
        elif not says(new[names[0]], old):
            lost.append(name)
    return lost


@pytest.mark.parametrize("name", FOLDERS)
def test_every_stored_key_is_read_with_its_value(name, tmp_path):
    assert lost_in_migration(copy_of(name, tmp_path / "state")) == []


def test_so_is_every_key_that_no_stored_fleet_has_set(tmp_path):
    folder = copy_of("mid-round/aggregator", tmp_path / "state")
    put_as_format_1(folder, UNCOMMON)
    # What a device said in its own words is dropped, as it may quote a log.
    dropped = [f"device/full: {key}" for key in ("refused", "reason", "fault")]
    assert lost_in_migration(folder) == dropped


def test_a_key_that_the_migration_forgot_would_be_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("covey.state.migrate._rename", lambda records, key, **names: None)
    assert lost_in_migration(copy_of("mid-round/pump-1", tmp_path / "state")) == ["outbox: era"]


def test_a_gateway_that_had_no_job_yet_still_has_none(tmp_path):
    folder = copy_of("mid-round/depot", tmp_path / "state")
    job = msgspec.msgpack.decode(contents(folder)[1]["job"])
    put_as_format_1(folder, {"job": job | {"name": "a gateway that has no job yet"}})
    assert "job" not in migrated(folder)[1]


@pytest.mark.parametrize("edit", [{}, {"missing": [-999.0]}])
@pytest.mark.parametrize(
    "name", ["mid-round/aggregator", "mid-round/depot", "masked-sum/aggregator"]
)
def test_an_open_round_goes_on_with_the_data_settings_that_it_had(name, edit, tmp_path):
    folder = copy_of(name, tmp_path / "state")
    job = msgspec.msgpack.decode(contents(folder)[1]["job"])
    put_as_format_1(folder, {"job": job | {"data": job["data"] | edit}})

    with Database(folder, "aggregator") as database:
        records = Records(database)
        revisions = RevisionStore(records)
        revisions.load()
        (question,), data = records.each("poll/", Question), records.need("job", Job).data
        sums = [each.subject for each in records.each("sum/", masked_sum._State)]

    assert len(revisions.later) == len(edit)
    for instruction in (question.subject, question.instruction, *sums):
        assert revisions[instruction.revision].data == data


@pytest.mark.parametrize("share_written", [0.5, 1])
@pytest.mark.parametrize("name", ["mid-round/aggregator", "mid-round/depot", "mid-round/pump-1"])
def test_a_killed_migration_changes_nothing_and_is_whole_next_time(name, share_written, tmp_path):
    calm, killed = (copy_of(name, tmp_path / each) for each in ("calm", "killed"))
    before, arguments = contents(calm), [killed, owner_of(killed), str(share_written)]

    done = subprocess.run([sys.executable, "-c", KILL_IN_MIGRATION, *arguments], timeout=60)

    assert done.returncode == -signal.SIGKILL
    # From a copy, so that it is Covey that next opens what the kill left.
    assert contents(shutil.copytree(killed, tmp_path / "seen")) == before
    version, records = migrated(killed)
    assert (version, records) == migrated(calm)
    assert version == FORMAT_VERSION and records != before[1]


def test_a_migration_that_cannot_commit_changes_nothing_and_frees_the_folder(tmp_path, monkeypatch):
    calm, failed = (copy_of("mid-round/aggregator", tmp_path / each) for each in ("calm", "failed"))

    def refuse(database):
        raise StorageError("the disk is full")

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(Database, "commit", refuse)
        Database(failed, "aggregator")

    assert contents(failed) == contents(calm)
    assert migrated(failed) == migrated(calm)


@pytest.mark.parametrize(
    ("name", "command", "said"),
    [("aggregator", "status", "round"), ("pump-1", "doctor", "is sound")],
)
def test_a_command_that_only_reads_leaves_the_format_as_it_is(name, command, said, tmp_path):
    folder = copy_of(f"mid-round/{name}", tmp_path / "state")
    (folder / "token").unlink(missing_ok=True)  # So that the doctor calls no broker.
    before = contents(folder)

    words = [sys.executable, "-m", "covey", command, "--state", folder]
    done = subprocess.run(words, capture_output=True, text=True, timeout=60)

    assert said in done.stdout and contents(folder) == before and before[0] == 1


def test_a_folder_that_an_older_covey_is_running_on_can_be_read_but_is_not_migrated(tmp_path):
    folder = copy_of("mid-round/aggregator", tmp_path / "state")

    with closing(FolderLock(folder)):
        with Database(folder, "aggregator", to_read=True) as database:
            assert database.get("fleet")
        with pytest.raises(InputError, match="an older Covey is running"):
            Database(folder, "aggregator")

    assert contents(folder)[0] == 1
