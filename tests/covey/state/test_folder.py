import sqlite3

import pytest

from covey.errors import InputError
from covey.events import Save
from covey.state.folder import FORMAT_VERSION, Database, StorageError
from covey.state.lock import FolderLock, in_use
from covey.state.records import DamagedStateError, MemoryStore, Records


def saved(folder, **writes):
    with Database(folder, "agent", create=True) as database:
        database.apply(Save(writes))
        database.commit()


def test_only_what_was_committed_survives(tmp_path):
    saved(tmp_path, a=b"1", b=b"2")
    with Database(tmp_path, "agent") as database:
        database.apply(Save({"a": None, "c": b"3"}))
        assert database.names("") == ["b", "c"]
    with Database(tmp_path, "agent") as database:
        assert (database.names(""), database.get("a")) == (["a", "b"], b"1")


def test_records_show_their_unsaved_writes(tmp_path):
    saved(tmp_path, **{"k/a": b"1", "k/b": b"2", "l": b"3"})
    with Database(tmp_path, "agent") as database:
        records = Records(database)
        records.delete("k/a")
        records.put_bytes("k/c", b"")
        assert records.names("k/") == ["k/b", "k/c"] and records.get_bytes("k/a") is None
        assert records.drain() == [Save({"k/a": None, "k/c": b""})] and records.drain() == []


def test_a_family_of_records_is_read_whole_and_checked(tmp_path):
    saved(tmp_path, **{"k/b": b"\x02", "k/a": b"\x01", "l": b"\xa5plain"})
    with Database(tmp_path, "agent") as database:
        records = Records(database)
        assert records.each("k/", int) == [1, 2]
        records.delete("k/a")
        assert records.each("k/", int) == [2]
    path = tmp_path / "state.db"
    path.write_bytes(path.read_bytes().replace(b"plain", b"plane"))
    with Database(tmp_path, "agent") as database, pytest.raises(DamagedStateError):
        Records(database).each("l", str)


def test_a_flipped_bit_inside_a_record_is_noticed(tmp_path):
    saved(tmp_path, a=b"some weights")
    path = tmp_path / "state.db"
    path.write_bytes(path.read_bytes().replace(b"weights", b"weighte"))
    with (
        Database(tmp_path, "agent") as database,
        pytest.raises(DamagedStateError, match="checksum"),
    ):
        database.get("a")


def test_a_full_disk_is_explained_and_loses_nothing(tmp_path):
    saved(tmp_path, a=b"1")
    with Database(tmp_path, "agent") as database:
        database._db.execute("PRAGMA max_page_count = 5")
        with pytest.raises(StorageError, match="disk is full"):
            database.apply(Save({"a": b"2", "b": bytes(100_000)}))
    with Database(tmp_path, "agent") as database:
        assert database.get("a") == b"1"


def test_a_newer_format_and_the_other_sides_folder_are_refused_unchanged(tmp_path):
    saved(tmp_path, a=b"1")
    with pytest.raises(InputError, match="not an aggregator's"):
        Database(tmp_path, "aggregator", create=True)
    connection = sqlite3.connect(tmp_path / "state.db")
    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    connection.close()
    before = (tmp_path / "state.db").read_bytes()
    with pytest.raises(InputError, match="newer Covey"):
        Database(tmp_path, "agent", create=True)
    assert (tmp_path / "state.db").read_bytes() == before


def test_a_folder_has_one_owner_at_a_time(tmp_path):
    lock = FolderLock(tmp_path)
    with pytest.raises(InputError, match="already in use"):
        FolderLock(tmp_path, patience=0)
    assert in_use(tmp_path)
    lock.close()
    assert not in_use(tmp_path)


def test_a_large_memory_store_lists_what_a_database_does(tmp_path):
    saves = (
        Save({f"{family}/{index}": b"x" for family in ("a", "ab") for index in range(200)}),
        Save({"a/7": None, "a/new/1": b"y", "c/1": b"z", "never/there": None}),
    )
    memory = MemoryStore()
    with Database(tmp_path, "aggregator", create=True) as database:
        for save in saves:
            memory.apply(save)
            database.apply(save)
            for prefix in ("", "a", "a/", "a/7", "a/new/", "c/"):
                assert memory.names(prefix) == database.names(prefix)
