"""Rotates a fleet's keys, and moves it to another address. Either adds a version to its chain."""

import os
import shutil
from pathlib import Path

from msgspec.structs import replace

from aggregator.brokers import certificate, mosquitto
from aggregator.brokers.choice import BrokerLocation
from aggregator.controls import Delegate, Reply
from aggregator.fleet.job_list import read_jobs
from aggregator.fleet.keys import FleetKeys, read_keys, stored_keys, write_keys
from aggregator.jobs.releases import ReleaseStore
from aggregator.key_file import KEY_FILE, load_key, waiting_key
from aggregator.remote import send, snapshot
from covey.errors import CoveyError, InputError
from covey.state.files import DATABASE, SNAPSHOT, write_atomically
from covey.state.folder import Database, load_secret
from covey.state.records import Records
from covey.wire.endpoint import Endpoint, is_loopback, parse_address, parse_url
from covey.wire.envelope import Signer
from covey.wire.roots import DIGEST_BYTES, Root, SignedRoot

_MOST_RELEASED = 64


def _root_key(path: Path) -> Signer:
    try:
        return Signer(load_secret(path))
    except (CoveyError, OSError):
        raise InputError(f"{path} can't be used as a root key", "Name the key's file.") from None


def _authority(folder: Path, records: Records, root: Path | None) -> tuple[FleetKeys, Signer]:
    """The newest version, and the key that may sign the next."""
    if root:
        if not root.is_file():
            raise InputError(f"{root} does not exist", "Give --root the file of the root key.")
        signer = _root_key(root)
        if (keys := stored_keys(records)) is None or keys.root != signer.public:
            raise InputError(f"{root} is not this fleet's root key", "`covey keys show` names it.")
        return keys, signer
    signer = Signer(load_key(folder, records))
    if (keys := read_keys(records, signer.public)).root != signer.public:
        raise InputError(
            "this fleet has an offline root key, which must sign this", "Give --root FILE."
        )
    return keys, signer


def _released(records: Records) -> tuple[bytes, ...]:
    stores = (ReleaseStore(job.records(records)) for job in read_jobs(records) if not job.retired)
    out = (
        x.release for each in stores for x in each.entries.values() if x.state in ("live", "canary")
    )
    return tuple(each.digest[:DIGEST_BYTES] for each in out if each)[:_MOST_RELEASED]


def rotation(
    records: Records,
    keys: FleetKeys,
    last: Signer,
    online: Signer,
    root: Signer | None = None,
    pin: bytes = b"",
) -> Delegate:
    """The version after `keys`, signed by their root, `last`. With no `root`, `online` is that."""
    root = root or online
    new = Root(keys.version + 1, keys.key, root.public, online.public, online.exchange_key, pin)
    return Delegate(SignedRoot.of(replace(new, released=_released(records)), last, root))


def rotate(folder: Path, root: Path | None, new_root: Path | None, by: str) -> Reply:
    """`new_root` is made if it does not exist."""
    if new_root and new_root.resolve().is_relative_to(folder.resolve()):
        raise InputError(
            f"{new_root} is in the state folder", "Keep the root key off this machine."
        )
    secret = os.urandom(32)
    with snapshot(folder) as records:
        keys, last = _authority(folder, records, root)
        own = _root_key(new_root) if new_root else last if root else None
        pin = certificate.pin_for(secret) if records.need("broker", BrokerLocation).pin else b""
        control = rotation(records, keys, last, Signer(secret), own, pin)
    waiting = waiting_key(folder, Signer(secret).public)
    write_atomically(waiting, secret.hex().encode() + b"\n", secret=True)
    try:
        reply = send(folder, control, by)
    except InputError:
        waiting.unlink()
        raise
    with snapshot(folder) as records:
        load_key(folder, records)
    return reply


def move(folder: Path, address: str, out: Path, root: Path | None, again: bool, by: str) -> Reply:
    """Tell devices of the new address, and leave the fleet's state in `out` to be served there."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty", "Give -o a new folder.")
    if out.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{out} is in the state folder", "Give -o a folder outside it.")
    with snapshot(folder) as records:
        (keys, last), released = _authority(folder, records, root), _released(records)
        secret, here = load_key(folder, records), records.need("broker", BrokerLocation)
    if keys.moved_to and not again:
        raise InputError(
            f"this fleet has moved to {keys.moved_to} already",
            "Move it on from there. Or if it never ran there, give --again.",
        )
    there = _location(
        address, here, certificate.pin_in(folder / "broker" / mosquitto.KEY_FILE, secret, keys.pin)
    )
    out.mkdir(0o700, parents=True, exist_ok=True)
    exchange_key = Signer(secret).exchange_key
    new = Root(keys.version + 1, keys.key, keys.root, keys.key, exchange_key, there.pin, there.url)
    new = replace(new, own_broker=not there.port, released=released)
    reply = send(folder, Delegate(SignedRoot.of(new, last, last), again), by)
    try:
        _copy(folder, out, there)
    except (OSError, CoveyError) as error:
        raise CoveyError(
            f"can't write {out}: {error}", "Mend that, and run this with --again."
        ) from None
    return reply


def _location(address: str, here: BrokerLocation, pin: bytes) -> BrokerLocation:
    if "://" in address:
        url = parse_url(address).url
        return BrokerLocation(url, flags=(url, None, None))
    if not here.port:
        raise InputError(
            "these devices have no logins for a broker that Covey runs",
            "Give the URL of a broker of your own, as in mqtts://HOST:PORT.",
        )
    host, port = parse_address(address, "the address")
    embedded = is_loopback(host) and not here.pin
    url = Endpoint("mqtt" if embedded else "mqtts", host, port).url
    place = url.partition("://")[2]
    listen = place if is_loopback(host) else f"0.0.0.0:{port}"
    flags = "embedded" if embedded else "mosquitto", listen, place
    return BrokerLocation(url, b"" if embedded else pin, port, flags)


def _copy(folder: Path, out: Path, there: BrokerLocation) -> None:
    """The key comes last, so that half a copy can't be served."""
    left_out = shutil.ignore_patterns(f"{DATABASE}*", f"{KEY_FILE}*", SNAPSHOT, "lock", "*.log")
    shutil.copytree(folder, out, ignore=left_out, dirs_exist_ok=True)
    with Database(folder, "aggregator") as database:
        database.copy_to(out / DATABASE)
    with Database(out, "aggregator") as database:
        records = Records(database)
        keys = stored_keys(records)
        assert keys is not None
        write_keys(records, replace(keys, moved_to=""))
        records.put("broker", there)
        database.commit_saves(records.drain())
    write_atomically(out / KEY_FILE, (folder / KEY_FILE).read_bytes(), secret=True)
