"""Reads and steers an aggregator through its state folder, whether or not it is running."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aggregator.controls import AnyControl, Forget, Reply, Request
from aggregator.fleet.job_list import read_jobs
from aggregator.fleet.roster import FleetState
from aggregator.key_file import load_key
from covey.errors import CoveyError, InputError
from covey.events import Clock
from covey.operator_log import OperatorLog
from covey.state.files import DAMAGED, DEVICE_KEY
from covey.state.folder import Database
from covey.state.lock import FolderInUseError, FolderLock, in_use
from covey.state.records import DamagedStateError, Records

_STARTING_SECONDS = 30.0
_REPLY_SECONDS = 30.0


@contextmanager
def snapshot(folder: Path) -> Iterator[Records]:
    """The records as they stand. It waits for an aggregator that is only just starting."""
    give_up = time.monotonic() + _STARTING_SECONDS
    while in_use(folder) and not _started(folder) and time.monotonic() < give_up:
        time.sleep(0.1)
    with Database(folder, "aggregator", to_read=True) as database:
        database.freeze()
        if database.get("broker") is None:
            raise InputError(f"{folder} holds no fleet yet", "Start one with `covey serve`.")
        yield Records(database)


def _started(folder: Path) -> bool:
    if (folder / DEVICE_KEY).exists():
        return True  # It is an agent's, which `Database` will say.
    try:
        with Database(folder, "aggregator", to_read=True) as database:
            return database.get("broker") is not None
    except (InputError, DamagedStateError):
        return False


def send(folder: Path, control: AnyControl, by: str) -> Reply:
    request = Request(f"{time.time_ns()}-{uuid.uuid4().hex}", control, by)
    with snapshot(folder):
        pass  # It must be a fleet's folder. A snapshot held for long would let the journal grow.
    with Database(folder, "aggregator") as database:
        records = Records(database)
        records.put(f"request/{request.id}", request)
        database.commit_saves(records.drain())
        give_up = time.monotonic() + _REPLY_SECONDS
        while (reply := records.get(f"reply/{request.id}", Reply)) is None:
            if time.monotonic() > give_up:
                raise CoveyError(
                    "the aggregator has not answered",
                    "The request is stored, and will be carried out as soon as it can be.",
                )
            if not in_use(folder):
                _carry_out(folder, database)
            time.sleep(0.05)
        records.delete(f"reply/{request.id}")
        database.commit_saves(records.drain())
        if isinstance(control, Forget) and reply.fix is None:
            _erase_files(folder, database)
    if reply.fix is not None:
        raise InputError(reply.text, reply.fix)
    return reply


def _erase_files(folder: Path, database: Database) -> None:
    from aggregator.upload_files import erase_uploads, uploads_folder

    records = Records(database)
    for job in read_jobs(records):
        erase_uploads(job.records(records), uploads_folder(folder, job))
    database.commit_saves(records.drain())
    database.scrub()
    database.take_snapshot()
    for path in folder.glob(f"{DAMAGED}*"):
        path.unlink()


def _carry_out(folder: Path, database: Database) -> None:
    """With no server, run its core here. Devices hear of it when the server next starts."""
    from aggregator.core import Aggregator
    from aggregator.fleet.fleet import Fleet

    try:
        lock = FolderLock(folder, patience=0)
    except FolderInUseError:
        return
    try:
        records, now = Records(database), time.time()
        secret = load_key(folder, records)
        if records.need("fleet", FleetState).authority:  # A gateway has no job of its own.
            fleet = Fleet(secret, records, Clock(now), OperatorLog(records))
        else:
            fleet = Aggregator(None, secret, database, now).fleet
        for request in records.each("request/", Request):
            fleet.take(request)
            database.commit_saves(fleet.settle())
    finally:
        lock.close()
