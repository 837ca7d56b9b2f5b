"""The lock by which a state folder has one owner."""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

from covey.errors import InputError
from covey.state.files import make_folder


class FolderInUseError(InputError):
    """Another process holds the state folder's lock."""


class FolderLock:
    """Held by the one process that owns a folder. The kernel frees it when that process dies."""

    def __init__(self, path: Path, patience: float = 1.0) -> None:
        try:
            make_folder(path)
            self._descriptor = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise InputError(
                f"can't use {path} as a state folder: {error.strerror}",
                "Give --state a folder that you can write to.",
            ) from None
        give_up = time.monotonic() + patience  # `covey status` holds it for an instant.
        while not _try_lock(self._descriptor):
            if time.monotonic() >= give_up:
                holder = os.read(self._descriptor, 20).decode(errors="replace").strip()
                self.close()
                raise FolderInUseError(
                    f"the state folder {path} is already in use, by process {holder}",
                    "Stop that process, or give this one its own folder with --state.",
                )
            time.sleep(0.02)
        with suppress(OSError):  # Only for the message above; a full disk must not stop a start.
            os.pwrite(self._descriptor, f"{os.getpid()}".encode().ljust(10), 0)

    def close(self) -> None:
        os.close(self._descriptor)


def _try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def in_use(path: Path) -> bool:
    try:
        with (path / "lock").open("rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
