"""A whole state folder in one ZIP file, and back."""

import os
import shutil
import tempfile
import time
import zipfile
import zlib
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from aggregator.fleet.job_list import read_jobs
from aggregator.fleet.roster import FleetState
from aggregator.jobs.records import RunState
from aggregator.key_file import KEY_FILE
from aggregator.recovery import damage_in, has_run, put_back
from aggregator.remote import snapshot
from covey.errors import InputError
from covey.job import Job
from covey.state.files import (
    DATABASE,
    DEVICE_KEY,
    SNAPSHOT,
    make_folder,
    read_file,
    replacing,
    sync,
)
from covey.state.folder import Database, load_secret
from covey.state.lock import FolderLock
from covey.state.records import Records
from covey.wire.envelope import Signer

_MARK = b"A backup of a Covey state folder. It holds the fleet's keys."
_KEPT = (
    *(f"{KEY_FILE}*", "console.token", "broker/tls.key"),
    *("uplink/**/*", "uploads*/**/*", "tensorboard/**/*"),
)
"""Beside the records. Each start writes the rest anew."""


def _is_backup(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == _MARK
    except (zipfile.BadZipFile, IsADirectoryError):
        return False


def back_up(folder: Path, out: Path) -> None:
    """Whether or not the aggregator runs."""
    if out.resolve().is_relative_to(folder.resolve()) or not out.resolve().parent.is_dir():
        raise InputError(f"{out} can't hold the backup", "Give -o a file outside the state folder.")
    if out.exists() and not (out.is_file() and (not out.stat().st_size or _is_backup(out))):
        raise InputError(
            f"{out} is not an earlier backup, so it will not be overwritten",
            "Move or delete it, or give -o another path.",
        )
    with snapshot(folder):
        pass  # It must be a fleet's folder.
    with (
        replacing(out.resolve(), secret=True) as part,
        tempfile.TemporaryDirectory(dir=part.parent, prefix=".backup") as scratch,
        zipfile.ZipFile(part, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive,
    ):
        with Database(folder, "aggregator", to_read=True) as database:
            database.copy_to(Path(scratch, DATABASE))
        archive.comment = _MARK
        archive.write(Path(scratch, DATABASE), DATABASE)
        for path in _kept_in(folder):
            archive.write(path, path.relative_to(folder))


@dataclass(frozen=True)
class Restored:
    """What a restore has done."""

    only_the_key: bool = False
    paused: tuple[str, ...] = ()
    """The names of jobs."""


def restore(file: Path, folder: Path) -> Restored:
    if not _is_backup(file):
        raise InputError(f"{file} is not a whole backup", "Give a file that `covey backup` wrote.")
    others = (x for x in folder.glob("[!.]*") if x.name not in ("lock", "lost+found"))
    ours = has_run(folder) or (folder / DATABASE).exists()
    if (folder / DEVICE_KEY).exists() or (any(others) and not ours):
        raise InputError(f"{folder} is in use for something else", "Give --state a new folder.")
    os.umask(0o077)
    with (
        closing(FolderLock(folder)),
        tempfile.TemporaryDirectory(dir=folder, prefix=".restore") as name,
    ):
        _unpack(file, scratch := Path(name))
        if whole := [each for each in (DATABASE, SNAPSHOT) if not damage_in(folder, each)]:
            _check_it_lacks_this_key(folder, whole[0], scratch / KEY_FILE)
            _move_in(scratch, folder, [scratch / KEY_FILE])
            return Restored(only_the_key=True)
        paused = _pause_private_jobs(scratch)
        (folder / SNAPSHOT).unlink(missing_ok=True)
        # The records come last, so that half a restore is refused, and can be run again.
        _move_in(scratch, folder, _kept_in(scratch))
        put_back(scratch, folder, f"restored from {file.name}", time.time())
    return Restored(paused=paused)


def _kept_in(folder: Path) -> list[Path]:
    return sorted(x for pattern in _KEPT for x in folder.glob(pattern) if x.is_file())


def _move_in(scratch: Path, folder: Path, files: list[Path]) -> None:
    """Another key is kept, as it may be the only copy."""
    if (old := read_file(folder / KEY_FILE)) and old != read_file(scratch / KEY_FILE):
        (folder / KEY_FILE).replace(folder / f"replaced-{zlib.crc32(old):08x}.key")
    for path in files:
        make_folder((place := folder / path.relative_to(scratch)).parent)
        sync(path)
        sync(path.replace(place).parent)


def _check_it_lacks_this_key(folder: Path, name: str, key_file: Path) -> None:
    public = Signer(load_secret(key_file)).public
    with Database(folder, "aggregator", to_read=True, name=name) as database:
        fleet = Records(database).get("fleet", FleetState)
    lacks = read_file(folder / KEY_FILE) != read_file(key_file)
    if not (lacks and fleet and fleet.key == public):
        raise InputError(
            f"{folder} holds a fleet whose records are whole, so it will not be overwritten",
            "Run `covey serve` on it, or give --state a new folder. To get back only a lost key, "
            "give a backup from since the last rotation.",
        )


def _unpack(file: Path, scratch: Path) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            if sum(each.file_size for each in archive.infolist()) > shutil.disk_usage(scratch).free:
                raise InputError(f"there is no room to unpack {file}", "Free some disk space.")
            archive.extractall(scratch)
        whole = (scratch / KEY_FILE).exists() and not damage_in(scratch)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError):
        whole = False
    if not whole:
        raise InputError(f"{file} is damaged", "Copy it again, or use another backup.")


def _pause_private_jobs(copy: Path) -> tuple[str, ...]:
    """Only the operator knows whether the fleet went on to spend epsilon after the backup."""
    with Database(copy, "aggregator") as database:
        records, names = Records(database), []
        is_gateway = records.need("fleet", FleetState).authority
        for job in (each for each in read_jobs(records) if not each.retired):
            own = job.records(records)
            done = (own.get("run", RunState) or RunState()).done
            if own.need("job", Job).privacy.epsilon and not (done or is_gateway):
                own.put("run", RunState(paused=True, frozen=True))
                names.append(job.name)
        database.commit_saves(records.drain())
    return tuple(names)
