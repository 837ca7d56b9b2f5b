"""A second copy of each small file that a device can't get back from its fleet.

Without one, an SD card that empties a file would lift its owner's requirement in silence.
"""

import contextlib
from pathlib import Path

import msgspec

from covey.encoding import decode_text
from covey.errors import InputError
from covey.state.files import DEVICE_KEY, make_folder, read_file, write_atomically
from covey.wire.token import decode_token
from edge_agent.session.trust import Trust

SPARES = "spare"
FILES = "id", "token", "keys", "require", "tags", "refuse-job"


def write_with_spare(path: Path, content: bytes) -> None:
    """The spare comes first, or a power cut could make a shorter content pass for damage."""
    _write_spare(path, content)
    write_atomically(path, content, secret=True)


def _write_spare(path: Path, content: bytes) -> None:
    make_folder(path.parent / SPARES)
    write_atomically(path.parent / SPARES / path.name, content, secret=True)


def _is_remains_of(content: bytes, whole: bytes) -> bool:
    """Cut short, or zeroed in part. Any other change that can be read is an edit, and stands."""
    kept = all(byte in (0, was) for byte, was in zip(content, whole, strict=False))
    return kept and len(content) <= len(whole)


def _is_sound(name: str, content: bytes) -> bool:
    try:
        if name == "keys":
            return bool(msgspec.msgpack.decode(content, type=Trust))
        if name == "token":
            return bool(decode_token(decode_text(content)))
        return "".join(content.decode().split()).isprintable()
    except (ValueError, msgspec.DecodeError, InputError):
        return False


def mend(folder: Path) -> list[str]:
    """Each of the two copies is made good from the other. Returns what the owner should know."""
    news = []
    for name in FILES:
        content, spare = read_file(folder / name), read_file(folder / SPARES / name)
        if content == spare:
            continue
        sound = content is not None and _is_sound(name, content)
        if spare is not None and (not sound or _is_remains_of(content or b"", spare)):
            write_atomically(folder / name, spare, secret=True)
            news.append(f"{folder / name} was damaged or missing, and its spare copy is used")
        elif content is not None and sound:
            with contextlib.suppress(OSError):  # An agent starts and serves on a full disk.
                _write_spare(folder / name, content)
    if (folder / "id").exists() and not (folder / DEVICE_KEY).exists():
        news.append(
            f"{folder / DEVICE_KEY} is missing, so this device gets a new key. To let it in again, "
            "run `covey revoke` for it on the aggregator, and give it a new token"
        )
    return news
