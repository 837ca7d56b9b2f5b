"""A second copy of each small file that a device can't get back from its fleet.

Without one, an SD card that empties a file would lift its owner's requirement in silence.
"""

import contextlib
from pathlib import Path

from covey.commands.log import log
from covey.state.files import make_folder, read_file, write_atomically

SPARES = "spare"
_FILES = "id", "token", "keys", "require", "tags", "refuse-job"


def write_with_spare(path: Path, content: bytes) -> None:
    """The spare comes first, or a power cut could make a shorter content pass for damage."""
    _write_spare(path, content)
    write_atomically(path, content, secret=True)


def _write_spare(path: Path, content: bytes) -> None:
    make_folder(path.parent / SPARES)
    write_atomically(path.parent / SPARES / path.name, content, secret=True)


def _is_remains_of(content: bytes | None, whole: bytes) -> bool:
    """Missing, cut short or zeroed in part. Any other change is an edit, and stands."""
    if content is None:
        return True
    kept = all(byte in (0, was) for byte, was in zip(content, whole, strict=False))
    return kept and len(content) <= len(whole)


def mend(folder: Path) -> None:
    """Each of the two copies is made good from the other."""
    for name in _FILES:
        content, spare = read_file(folder / name), read_file(folder / SPARES / name)
        if content == spare:
            continue
        if spare is not None and _is_remains_of(content, spare):
            write_atomically(folder / name, spare, secret=True)
            log.warning("%s was damaged or missing, and is back from its spare copy", folder / name)
        elif content is not None:
            with contextlib.suppress(OSError):  # An agent starts and serves on a full disk.
                _write_spare(folder / name, content)
