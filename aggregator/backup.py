"""A whole state folder in one ZIP file, and back."""

import os
import shutil
import tempfile
import time
import zipfile
import zlib
from contextlib import closing
from pathlib import Path

from aggregator.fleet.job_list import read_jobs
from aggregator.jobs.records import RunState
from aggregator.key_file import KEY_FILE
from aggregator.recovery import damage_in, put_back
from aggregator.remote import snapshot
from covey.errors import InputError
from covey.outputs import AGGREGATOR_STATE, check_state_folder
from covey.privacy.ledger import read_ledger
from covey.state.files import DATABASE, DEVICE_KEY, SNAPSHOT, replacing, sync
from covey.state.folder import Database
from covey.state.lock import FolderLock
from covey.state.records import Records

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
        for path in sorted(x for pattern in _KEPT for x in folder.glob(pattern) if x.is_file()):
            archive.write(path, path.relative_to(folder))


def restore(file: Path, folder: Path) -> list[str]:
    """Returns the names of the jobs that it has paused."""
    if not _is_backup(file):
        raise InputError(f"{file} is not a whole backup", "Give a file that `covey backup` wrote.")
    if (folder / DEVICE_KEY).exists():
        raise InputError(f"{folder} is an agent's state folder", "Give --state a new folder.")
    os.umask(0o077)
    check_state_folder(folder, AGGREGATOR_STATE)
    with (
        closing(FolderLock(folder)),
        tempfile.TemporaryDirectory(dir=folder, prefix=".restore") as name,
    ):
        _check_nothing_is_lost(folder, scratch := Path(name))
        _unpack(file, scratch)
        paused = _pause_private_jobs(scratch)
        (folder / SNAPSHOT).unlink(missing_ok=True)
        # The records come last, so that half a restore is refused, and can be run again.
        for path in sorted(x for pattern in _KEPT for x in scratch.glob(pattern) if x.is_file()):
            (place := folder / path.relative_to(scratch)).parent.mkdir(parents=True, exist_ok=True)
            sync(path)
            sync(path.replace(place).parent)
        put_back(scratch, folder, f"restored from {file.name}", time.time())
    return paused


def _check_nothing_is_lost(folder: Path, scratch: Path) -> None:
    if (folder / SNAPSHOT).exists():
        shutil.copyfile(folder / SNAPSHOT, scratch / DATABASE)
    if not (damage_in(folder) and damage_in(scratch)):
        raise InputError(
            f"{folder} holds a fleet that can still run, so it will not be overwritten",
            "Run `covey serve` on it, or give --state a new folder.",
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


def _pause_private_jobs(copy: Path) -> list[str]:
    """Only the operator knows whether the fleet went on to spend epsilon after the backup."""
    with Database(copy, "aggregator") as database:
        records, names = Records(database), []
        for job in (each for each in read_jobs(records) if not each.retired):
            own = job.records(records)
            if read_ledger(own).spent and not (own.get("run", RunState) or RunState()).done:
                own.put("run", RunState(paused=True, frozen=True))
                names.append(job.name)
        database.commit_saves(records.drain())
    return names
