"""Files that a power cut leaves whole: either the old content or the new."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

DEVICE_KEY = "device.key"
DATABASE = "state.db"
DAMAGED = f"{DATABASE}.damaged"
SNAPSHOT = "snapshot.db"


def write_atomically(path: Path, content: bytes, *, secret: bool = False) -> None:
    with replacing(path, secret=secret) as temporary:
        temporary.write_bytes(content)


@contextmanager
def replacing(path: Path, *, secret: bool = False) -> Iterator[Path]:
    """An empty file to fill, which then takes the path's place."""
    temporary = path.with_name(f".{path.name}.part")
    try:
        temporary.unlink(missing_ok=True)
        temporary.touch(0o600 if secret else 0o644, exist_ok=False)
        yield temporary
        sync(temporary)
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            temporary.unlink()
    sync(path.parent)


def sync(path: Path) -> None:
    """Wait for the disk to have a file's content, or a folder's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    """With its parents, and so that a power cut does not take them away again."""
    missing = [each for each in (path, *path.parents) if not each.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for each in missing:
        sync(each.parent)


def read_file(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def set_database_aside(folder: Path) -> None:
    """The journal goes first, so that it never meets another file of that name."""
    for suffix in ("-wal", "-shm"):
        (folder / f"{DATABASE}{suffix}").unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        (folder / DATABASE).replace(folder / DAMAGED)
    sync(folder)


def is_agents_folder(folder: Path) -> bool:
    return (folder / DEVICE_KEY).exists() and (folder / DATABASE).exists()


def folder_name(text: str) -> str:
    """A job's name as one part of a path. Different names give different parts."""
    name = re.sub(
        r"^\.|[^\w .~-]", lambda found: quote(found[0], safe="").replace(".", "%2E"), text
    )
    short = name.encode()[:100].decode(errors="ignore")
    return name if len(name.encode()) <= 120 else f"{short}-{zlib.crc32(text.encode()):08x}"
