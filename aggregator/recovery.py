"""Brings back an aggregator's records from a copy: its own snapshot, or a backup.

A snapshot is taken before the fleet hears of a new release, of spent epsilon or of an operator's
change. So only rounds are lost with the records, and they are trained again.
"""

import shutil
import tempfile
from pathlib import Path

from aggregator.audit import audit_own
from aggregator.fleet.job_list import read_jobs
from aggregator.jobs.polls import skip_ids
from aggregator.key_file import KEY_FILE
from aggregator.moments import moment
from covey.errors import CoveyError
from covey.state.files import DATABASE, SNAPSHOT, set_database_aside
from covey.state.folder import Database
from covey.state.records import DamagedStateError, Records


def has_run(folder: Path) -> bool:
    """The records are made before either file, so if they are gone, they were lost."""
    return (folder / KEY_FILE).exists() or (folder / SNAPSHOT).exists()


def damage_in(folder: Path, name: str = DATABASE) -> str:
    """What is wrong with the records of a folder that has run; nothing if they are whole."""
    if not (folder / name).exists():
        return f"{folder / name} is missing"
    try:
        with Database(folder, "aggregator", to_read=True, name=name) as database:
            database.check()
    except DamagedStateError as error:
        return error.cause
    return ""


def _finals(folder: Path, name: str) -> int:
    with Database(folder, "aggregator", to_read=True, name=name) as database:
        return database.finals


def recover(folder: Path, now: float) -> str:
    """If need be, for the holder of the folder's lock. Returns what to tell the operator."""
    if not has_run(folder):
        return ""
    damage, no_snapshot = damage_in(folder), damage_in(folder, SNAPSHOT)
    if not (damage or no_snapshot) and _finals(folder, DATABASE) < _finals(folder, SNAPSHOT):
        damage = f"{folder / DATABASE} has lost what its snapshot has"
    if not damage:
        return ""
    if no_snapshot:
        raise CoveyError(
            f"{damage}, and {no_snapshot}",
            "Run `covey restore FILE` with a backup. For a new fleet, give --state a new folder.",
        )
    taken = moment((folder / SNAPSHOT).stat().st_mtime)
    text = f"{damage}. The fleet goes on from its snapshot of {taken}"
    with tempfile.TemporaryDirectory(dir=folder, prefix=".recovery") as scratch:
        shutil.copyfile(folder / SNAPSHOT, Path(scratch, DATABASE))
        put_back(Path(scratch), folder, text, now)
    return f"{text}, and trains any later rounds again. Check the disk."


def put_back(copy: Path, folder: Path, why: str, now: float) -> None:
    """Makes the records in the folder `copy` those of `folder`."""
    with Database(copy, "aggregator") as database:
        records = Records(database)
        for job in read_jobs(records):
            skip_ids(job.records(records))
        audit_own(records, "recover", "", why, now)
        database.commit_saves(records.drain())
        set_database_aside(folder)
        database.copy_to(folder / DATABASE)
