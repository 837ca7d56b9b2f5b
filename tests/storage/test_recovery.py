"""An aggregator on a real state folder loses its records, and its fleet goes on in virtual time."""

import fcntl
import os
import random
import stat

import pytest
from support.damage import DAMAGES, damage
from support.fleet import Fleet
from support.logs import make_job

from aggregator import backup, recovery
from aggregator.brokers.choice import BrokerLocation
from aggregator.controls import Resume, Revoke, Rollback
from aggregator.monitoring.lineage import read_model
from covey.errors import InputError
from covey.events import Save
from covey.privacy.ledger import read_ledger
from covey.privacy.protocol import Party
from covey.state.folder import Database
from covey.state.records import Records
from covey.wire.answers import Shares
from covey.wire.messages import Order, Report

EVERY_OTHER = "release.every=2", "release.rule=always", "train.steps=2"
MASKS = "privacy.secure_aggregation=true"
EPSILON = "privacy.epsilon=8", 'privacy.classes=["idle", "run", "stall"]', "train.method=local"
EPSILON += ("privacy.normalisation={flow=[12, 2], heat=[305, 15]}",)


class OnDisk(Database):
    """It commits each `Save`, as a shell does."""

    def apply(self, save):
        super().apply(save)
        self.commit()


def move_to_disk(host, folder, owner):
    folder.mkdir(exist_ok=True)
    rows, host.store = host.store.rows, OnDisk(folder, owner, create=True)
    host.store.apply(Save(rows))
    host.start()


def fleet_in(folder, logs, *settings, rounds=8):
    fleet = Fleet(make_job(*EVERY_OTHER, *settings, rounds=rounds), logs)
    records = fleet.aggregator.records
    records.put("broker", BrokerLocation("virtual"))
    fleet.aggregator.store.apply(*records.drain())
    move_to_disk(fleet.aggregator, folder, "aggregator")
    (folder / "aggregator.key").write_text(fleet.aggregator.secret.hex())
    fleet.until(lambda: len(fleet.core.fleet.roster.devices) == 3)
    fleet.aggregator.store.take_snapshot()  # As the shell does.
    return fleet


def serve(fleet, folder):
    fleet.aggregator.store = OnDisk(folder, "aggregator", create=True)
    fleet.aggregator.start()


def lose_records(fleet, folder, how="empty"):
    fleet.aggregator.store.close()
    if how == "stale":
        (folder / "stale").replace(folder / "state.db")
    else:
        damage(folder / "state.db", how)
    assert "goes on from its snapshot" in recovery.recover(folder, fleet.world.now)
    serve(fleet, folder)


def assert_no_number_is_used_twice(fleet):
    releases = {(x.release.number, x.release.digest) for x in fleet.sent(Order) if x.release}
    assert len(releases) == len(dict(releases)) > 2


@pytest.mark.parametrize("seed", range(8))
def test_it_reuses_no_release_number_and_no_epsilon(seed, pump_logs, tmp_path):
    chance = random.Random(seed)
    fleet = fleet_in(tmp_path, pump_logs, *[(), EPSILON, (*EPSILON, MASKS)][seed % 3])
    for _ in range(2):
        round = fleet.round + chance.randint(1, 3)
        fleet.until(lambda round=round: fleet.round >= round)
        fleet.wait(chance.uniform(0, 1))
        spent, served = read_ledger(fleet.aggregator.records).spent, fleet.serving()
        lose_records(fleet, tmp_path, DAMAGES[seed % 4])
        assert read_ledger(fleet.aggregator.records).spent == spent and bool(spent) == bool(
            seed % 3
        )
        fleet.wait(1)
        assert all(fleet.serving()[name] >= number for name, number in served.items())
    fleet.finish(20_000).wait(60)
    assert_no_number_is_used_twice(fleet)
    assert {host.model for host in fleet.devices.values()} == {read_model(fleet.aggregator.records)}


@pytest.mark.parametrize("how", ["empty", "stale"])
def test_it_undoes_no_revocation_and_no_rollback(how, pump_logs, tmp_path):
    fleet = fleet_in(tmp_path, pump_logs).finish()
    fleet.aggregator.store.copy_to(tmp_path / "stale")
    fleet.control(Revoke("pump-2"))
    fleet.control(Rollback(1))
    lose_records(fleet, tmp_path, how)
    assert fleet.device("pump-2").state == "revoked" and fleet.status.release == 1


@pytest.mark.parametrize("round", [0, 1])
def test_a_device_keeps_its_model_until_an_old_backup_has_made_another(round, pump_logs, tmp_path):
    fleet, file = fleet_in(tmp_path / "old", pump_logs), tmp_path / "fleet.zip"
    fleet.until(lambda: fleet.round == round)
    backup.back_up(tmp_path / "old", file)
    fleet.finish()
    last = fleet.status.release
    assert backup.restore(file, tmp_path / "new").paused == ()
    serve(fleet, tmp_path / "new")

    fleet.until(lambda: fleet.core.done or not all(x.model for x in fleet.devices.values()))
    assert min(fleet.serving().values()) > last
    assert_no_number_is_used_twice(fleet)
    assert any("these records lack" in each for each in fleet.notices)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


@pytest.mark.parametrize("round", [0, 3])
def test_a_restored_job_spends_no_epsilon_unasked(round, pump_logs, tmp_path):
    fleet, file = fleet_in(tmp_path / "old", pump_logs, *EPSILON), tmp_path / "fleet.zip"
    fleet.until(lambda: fleet.round == round)
    backup.back_up(tmp_path / "old", file)
    fleet.finish()
    assert backup.restore(file, tmp_path / "new").paused == ("pumps",)
    serve(fleet, tmp_path / "new")
    spent = read_ledger(fleet.aggregator.records).spent
    fleet.wait(3000)
    assert read_ledger(fleet.aggregator.records).spent == spent
    fleet.control(Resume())
    assert read_ledger(fleet.finish().aggregator.records).spent > spent


@pytest.mark.parametrize("how", DAMAGES[:3])
def test_a_damaged_backup_is_refused_and_no_other_file_is_overwritten(how, pump_logs, tmp_path):
    fleet_in(tmp_path / "old", pump_logs).finish()
    backup.back_up(tmp_path / "old", file := tmp_path / "fleet.zip")
    backup.back_up(tmp_path / "old", file)
    damage(file, how)
    with pytest.raises(InputError, match=r"damaged|not a whole backup"):
        backup.restore(file, tmp_path / "new")
    assert not (tmp_path / "new" / "aggregator.key").exists()
    (notes := tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="will not be overwritten"):
        backup.back_up(tmp_path / "old", notes)


@pytest.mark.parametrize("how", DAMAGES)
def test_a_lost_key_comes_back_alone_and_no_other_key_is_lost(how, pump_logs, tmp_path):
    fleet, file = fleet_in(folder := tmp_path / "own", pump_logs), tmp_path / "fleet.zip"
    backup.back_up(folder, file)
    fleet.finish()
    key = (folder / "aggregator.key").read_bytes()
    damage(folder / "aggregator.key", how)
    assert backup.restore(file, folder).only_the_key
    assert (folder / "aggregator.key").read_bytes() == key and fleet.status.done

    (other := tmp_path / "other").mkdir()
    (other / "log.csv").touch()
    with pytest.raises(InputError, match="something else"):
        backup.restore(file, other)
    (other / "aggregator.key").write_text("ab" * 32)
    backup.restore(file, other)
    assert [each.read_text() for each in other.glob("replaced-*")] == ["ab" * 32]


def test_no_file_keeps_a_masks_secrets_after_its_round(pump_logs, tmp_path):
    fleet = fleet_in(tmp_path / "aggregator", pump_logs, MASKS, rounds=2)
    move_to_disk(host := fleet.devices["pump-0"], tmp_path / "pump", "agent")
    secrets = set()

    def note_secrets():
        for _, party in Records(host.store).get("job/0/masking", list[tuple[int, Party]]) or ():
            fields = (getattr(party, name) for name in party.__struct_fields__)
            secrets.update(each for each in fields if isinstance(each, bytes) and len(each) >= 16)
        return fleet.core.done

    fleet.until(note_secrets)
    shares = [x.answer for x in fleet.sent(Report) if isinstance(x.answer, Shares)]
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert len(secrets) > 6 and not any(each in stored for each in secrets)
    pieces = [piece for each in shares for piece in each.pieces if piece]
    assert pieces and not any(each in stored for each in pieces)


def test_no_command_can_commit_while_the_owner_commits_or_empties_the_journal(tmp_path):
    """SQLite before 3.51.3 can corrupt a file if one does. That race can't be forced from here."""
    seen = {}

    def is_locked(statement):
        descriptor = os.open(tmp_path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            seen.setdefault(statement, True)
        else:
            seen[statement] = False
        os.close(descriptor)

    with Database(tmp_path, "aggregator", create=True) as database:
        database._db.set_trace_callback(is_locked)
        database.commit_saves([Save({"a": b"1"}), Save({"b": b"2"}, final=True)])
        database.scrub()
        database.get("a")
    risky = [x for x in seen if x.strip().startswith(("BEGIN", "COMMIT", "VACUUM", "PRAGMA wal_"))]
    assert len(risky) >= 4 and all(seen[each] for each in risky) and not all(seen.values())
