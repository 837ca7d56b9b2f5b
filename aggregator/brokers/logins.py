"""Who may log in to a broker that Covey runs, and to which topics. Both read Mosquitto's files."""

import base64
import hashlib
import hmac
from collections.abc import Collection
from pathlib import Path

from aggregator.fleet.roster import Device
from covey.state.files import write_atomically
from covey.wire.token import (
    ENROL_USER,
    HASH_BYTES,
    ITERATIONS,
    SALT_BYTES,
    hash_password,
    password_of,
)
from covey.wire.topics import Lane, topic

AGGREGATOR_USER = "aggregator"
PASSWORDS_FILE, ACL_FILE = "passwords", "acl"
_NO_LOGIN_FILE = "no-login"
Links = Collection[tuple[str, str]]
"""The addresses of each device that may send to another, and of that other."""


def write_logins(folder: Path, secret: bytes, enrol: str, devices: Collection[Device]) -> None:
    """`enrol` is the password that lets a device ask to join."""
    passwords = {AGGREGATOR_USER: password_of(secret, AGGREGATOR_USER), ENROL_USER: enrol}
    hashes = {user: hash_password(password) for user, password in passwords.items()}
    hashes |= {d.address: d.login for d in devices if len(d.login) == HASH_BYTES}
    lines = [
        b"%s:$7$%d$%s$%s\n"
        % (
            user.encode(),
            ITERATIONS,
            base64.b64encode(hashed[:SALT_BYTES]),
            base64.b64encode(hashed[SALT_BYTES:]),
        )
        for user, hashed in hashes.items()
    ]
    write_atomically(folder / PASSWORDS_FILE, b"".join(lines), secret=True)
    others = " ".join(each.address for each in devices if not each.login)
    write_atomically(folder / _NO_LOGIN_FILE, others.encode(), secret=True)


def write_acl(folder: Path, fleet: str, links: Links) -> None:
    """A device reads only its own topic, where only the aggregator and its neighbours write."""
    acl = f"""\
user {AGGREGATOR_USER}
topic read {topic(fleet, "+", Lane.JOIN)}
topic read {topic(fleet, "+", Lane.UP)}
topic write {topic(fleet, "+", Lane.WELCOME)}
topic write {topic(fleet, "+", Lane.DOWN)}

user {ENROL_USER}
topic write {topic(fleet, "+", Lane.JOIN)}
topic read {topic(fleet, "+", Lane.WELCOME)}

pattern write {topic(fleet, "%u", Lane.UP)}
pattern read {topic(fleet, "%u", Lane.DOWN)}
"""
    acl += "".join(_grant(a, topic(fleet, b, Lane.DOWN)) for a, b in sorted(links))
    write_atomically(folder / ACL_FILE, acl.encode(), secret=True)


def _grant(user: str, name: str) -> str:
    return f"\nuser {user}\ntopic write {name}\n"


def is_neighbour(folder: Path, user: str, name: str) -> bool:
    """Whether the user may write on another device's topic."""
    return _grant(user, name) in (folder / ACL_FILE).read_text()


def is_login(folder: Path, user: str, password: str) -> bool:
    for line in (folder / PASSWORDS_FILE).read_text().splitlines():
        name, _, hashed = line.partition(":")
        if name == user:
            salt, digest = map(base64.b64decode, hashed.split("$")[-2:])
            given = hashlib.pbkdf2_hmac("sha512", password.encode(), salt, ITERATIONS)
            return hmac.compare_digest(given, digest)
    return False


def without_login(folder: Path) -> frozenset[str]:
    """The addresses of the devices whose tokens gave them none."""
    return frozenset((folder / _NO_LOGIN_FILE).read_text().split())
