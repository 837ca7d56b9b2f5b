"""A small file that says how much the store of readings held, and so shows what it has lost.

SQLite takes an empty file for a new one, and drops the damaged end of its journal in silence.
"""

import os
import struct
import time
import zlib
from pathlib import Path
from typing import NamedTuple

from covey.data.losses import SHOWN_SECONDS, Losses
from covey.faults import Code
from covey.state.files import read_file, write_atomically

_FORM = struct.Struct("<QQQd")


class Holdings(NamedTuple):
    """The store, after one of its commits."""

    serial: int = 0
    """The id of the last chunk that it had written."""
    readings: int = 0
    """How many it held that are nowhere else: payloads, and lines of logs that have gone."""


class StoreTally:
    """It also keeps the last damage, as the agent may restart before it has told its fleet."""

    def __init__(self, path: Path) -> None:
        self.path, self.losses, content = path, Losses(), read_file(path) or b""
        serial, readings, self._lost, self._lost_at = _FORM.unpack_from(content.ljust(_FORM.size))
        self.held = Holdings(serial, readings)
        self.sound = content == self._encoded()
        if not self.sound:
            self.held, self._lost, self._lost_at = Holdings(), 0, 0.0
        elif self._lost_at and self._is_recent():
            self._tell(f"the store in {path.parent} was damaged less than a day ago")

    def start(self, held: Holdings) -> None:
        self.held = held
        write_atomically(self.path, self._encoded())
        self.sound = True

    def update(self, held: Holdings) -> None:
        """In place, within one sector, and not synced: a tally that lags raises no alarm."""
        if held != self.held:
            self.held = held
            with open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
                os.pwrite(file.fileno(), self._encoded(), 0)

    def note_damage(self, cause: str, left: Holdings) -> None:
        self._lost = self._lost * self._is_recent() + max(0, self.held.readings - left.readings)
        self._lost_at = time.time()
        self._tell(cause)
        self.start(left)

    def _tell(self, cause: str) -> None:
        lost = f"{self._lost:,} reading(s) that were nowhere else are lost"
        lost = lost if self.sound else "it is not known if live readings were lost"
        text = f"{cause}. What could be read is kept, and logs on disk are copied again; {lost}."
        self.losses.add("store", Code.STORE_DAMAGED, text)
        self.losses.end("readings")
        if self._lost:
            self.losses.add("readings", Code.READINGS_LOST, count=self._lost)

    def _is_recent(self) -> bool:
        return abs(time.time() - self._lost_at) < SHOWN_SECONDS

    def _encoded(self) -> bytes:
        body = _FORM.pack(*self.held, self._lost, self._lost_at)
        return body + zlib.crc32(body).to_bytes(4)
