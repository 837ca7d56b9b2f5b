"""The file of the online key. A new key waits beside it, until the records name it."""

import contextlib
from pathlib import Path

from aggregator.fleet.keys import stored_keys
from covey.state.folder import load_secret
from covey.state.records import Records

KEY_FILE = "aggregator.key"


def waiting_key(folder: Path, public: bytes) -> Path:
    return folder / f"{KEY_FILE}.{public[:8].hex()}"


def load_key(folder: Path, records: Records) -> bytes:
    """It also finishes a rotation, so a crash at any point leaves one whole key or the other."""
    if keys := stored_keys(records):
        with contextlib.suppress(FileNotFoundError):
            waiting_key(folder, keys.key).replace(folder / KEY_FILE)
    return load_secret(folder / KEY_FILE)
