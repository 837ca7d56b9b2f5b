"""Files that a power cut leaves whole: either the old content or the new."""

import os
import re
import zlib
from pathlib import Path
from urllib.parse import quote

DEVICE_KEY = "device.key"
DATABASE = "state.db"


def write_atomically(path: Path, content: bytes, *, secret: bool = False) -> None:
    temporary = path.with_name(f".{path.name}.part")
    try:
        temporary.unlink(missing_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(temporary, flags, 0o600 if secret else 0o644), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        if temporary.exists():
            temporary.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from None
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def read_file(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def is_agents_folder(folder: Path) -> bool:
    return (folder / DEVICE_KEY).exists() and (folder / DATABASE).exists()


def folder_name(text: str) -> str:
    """A job's name as one part of a path. Different names give different parts."""
    name = re.sub(
        r"^\.|[^\w .~-]", lambda found: quote(found[0], safe="").replace(".", "%2E"), text
    )
    short = name.encode()[:100].decode(errors="ignore")
    return name if len(name.encode()) <= 120 else f"{short}-{zlib.crc32(text.encode()):08x}"
