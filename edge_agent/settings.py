"""Who a device is and which fleet it belongs to, kept in plain files beside its records.

They are apart from the records so that a device whose records are damaged can rejoin by itself.
"""

import functools
import re
import socket
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from covey.encoding import decode_text
from covey.errors import InputError
from covey.job.privacy import LEAST_GROUP
from covey.state.files import DEVICE_KEY, read_file
from covey.state.folder import load_secret
from covey.wire.endpoint import Access, Endpoint, parse_url
from covey.wire.token import ENROL_USER, Token, decode_token, password_of
from edge_agent.session.identity import Identity
from edge_agent.session.trust import Trust
from edge_agent.spares import write_with_spare

_MAX_TOKEN_BYTES = 8192
_SHORTEST_TOKEN = 100
_TRUST_FILE = "keys"
_endpoint_at = functools.lru_cache(maxsize=2)(parse_url)  # The link is steered after each event.


def read_token(text: str) -> Token:
    """The token that `text` is, or that is in the file that `text` names."""
    if "covey1_" not in text or (len(text) < _SHORTEST_TOKEN and Path(text).is_file()):
        try:
            with Path(text).open("rb") as file:
                text = decode_text(file.read(_MAX_TOKEN_BYTES))
        except (OSError, ValueError):
            if len(text) < 30 or "/" in text:  # Otherwise it may be a secret part of one.
                raise InputError(
                    f'--join "{text}" is neither a token nor a file that can be read',
                    "Give it the output of `covey token`, or a file that holds that.",
                ) from None
    return decode_token(text)


def parse_tags(tags: tuple[str, ...]) -> dict[str, str]:
    pairs = {key.strip(): value.strip() for key, _, value in (tag.partition("=") for tag in tags)}
    texts = [*pairs, *pairs.values()]
    if len(pairs) > 16 or not all(0 < len(text) <= 100 and text.isprintable() for text in texts):
        raise InputError(
            "a --tag can't be used",
            "Write up to 16, like --tag city=oslo, with at most 100 characters on each side.",
        )
    return pairs


def check_data(data: Path, state: Path) -> None:
    if not data.exists():
        raise InputError(f"{data} does not exist", "Give --data the file or folder of the logs.")
    if any(data.resolve().is_relative_to((state / own).resolve()) for own in ("logs", "jobs")):
        raise InputError(
            f"{data} is where the agent keeps files of its own, which it may erase",
            "Give --state a folder of its own.",
        )
    if state.resolve() == data.resolve():
        raise InputError(
            f"--state and --data are both {data}, so the agent would read its own files as logs",
            "Give --state a folder of its own.",
        )


def load_identity(
    folder: Path, token: Token | None, name: str | None, tags: dict[str, str]
) -> Identity:
    if (folder / "aggregator.key").exists():
        raise InputError(
            f"{folder} is an aggregator's state folder", "Give the agent its own with --state."
        )
    token_file, name_file = folder / "token", folder / "id"
    known = read_token(str(token_file)) if token_file.exists() and token is None else None
    if token is not None and token_file.exists():
        _check_same_fleet(folder, token)
    token = token or known
    if token is None:
        raise InputError(
            f"{folder} has not joined a fleet",
            "Give --join a token from `covey token`, or set COVEY_TOKEN.",
        )
    old_name = name_file.read_text(errors="replace").strip() if name_file.exists() else None
    name = (name or old_name or socket.gethostname()).strip()
    if not 0 < len(name) <= 100 or not name.isprintable():
        raise InputError(
            f"{name!r} can't be a device's id", "Give --id 1 to 100 printable characters."
        )
    secret = load_secret(folder / DEVICE_KEY)
    if name != old_name:
        write_with_spare(name_file, f"{name}\n".encode())
    line = f"{token.encode()}\n".encode()
    # Nothing is written unless it is new, so that an agent starts and serves on a full disk.
    if known is None and not (token_file.exists() and token_file.read_bytes() == line):
        write_with_spare(token_file, line)
    return Identity(name, secret, token, tags, trust=load_trust(folder))


def load_trust(folder: Path) -> Trust | None:
    """If it is damaged, the device starts from its token, and follows the chain again."""
    try:
        return msgspec.msgpack.decode(read_file(folder / _TRUST_FILE) or b"", type=Trust)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def save_trust(folder: Path, trust: Trust) -> None:
    write_with_spare(folder / _TRUST_FILE, msgspec.msgpack.encode(trust))


def parse_requirement(text: str | None) -> int:
    """The least group that `--require` asks for; 0 for none."""
    if text is None or text.strip() == "none":
        return 0
    found = re.fullmatch(r"secure[-_]aggregation(?:=([0-9]{1,6}))?", text.strip())
    if found is None or int(found[1] or LEAST_GROUP) < LEAST_GROUP:
        raise InputError(
            f'--require "{text:.80}" is not a requirement',
            "Write --require secure-aggregation, or secure-aggregation=20 for sums of at least 20 "
            f"devices. The least is {LEAST_GROUP}.",
        )
    return int(found[1] or LEAST_GROUP)


def standing_requirement(folder: Path, text: str | None) -> int:
    """It is kept, so that a start without the flag never lifts it."""
    path = folder / "require"
    kept = path.read_text(errors="replace").strip() if path.exists() else None
    least = parse_requirement(kept if text is None else text)
    if text is not None and text.strip() != kept:
        write_with_spare(path, f"{text.strip()}\n".encode())
    return least


def standing(path: Path, given: tuple[str, ...]) -> tuple[str, ...]:
    """A repeated flag's values: those given, or else the last start's. "none" clears them."""
    kept = tuple(path.read_text(errors="replace").splitlines()) if path.exists() else ()
    values = () if given == ("none",) else given or kept
    if values != kept:
        write_with_spare(path, "".join(f"{each}\n" for each in values).encode(errors="replace"))
    return values


def _check_same_fleet(folder: Path, token: Token) -> None:
    try:
        fleet = read_token(str(folder / "token")).fleet
    except InputError:
        return  # The stored token is damaged, and the new one mends it.
    if fleet != token.fleet:
        raise InputError(
            f"{folder} belongs to another fleet than this token",
            "Give --state a new folder, or delete that one to leave the old fleet.",
        )


@dataclass(frozen=True)
class BrokerRoute:
    """What the owner says of the way to the fleet's broker."""

    broker: Endpoint | None = None
    access: Access = field(default_factory=Access)

    def to(self, trust: Trust) -> Endpoint:
        """If the owner named a broker that the fleet has left, its login goes to the new one."""
        found, given = _endpoint_at(trust.token.broker), self.broker
        if given and given.url in trust.left:
            found = replace(found, username=given.username, password=given.password)
            found = replace(found, query=given.query)
        elif given:
            found = given
        return replace(found, access=self.access.as_suits(found) if trust.left else self.access)


def with_login(endpoint: Endpoint, token: Token, secret: bytes, address: str = "") -> Endpoint:
    """On a broker that Covey runs, the token's login is good only for asking to join.

    A device that is enrolled gives its `address`.
    """
    if not token.password or (not endpoint.secure if token.pin else endpoint.username):
        return endpoint
    login = (address, password_of(secret)) if address else (ENROL_USER, token.password)
    return replace(endpoint, pin=token.pin, username=login[0], password=login[1])
