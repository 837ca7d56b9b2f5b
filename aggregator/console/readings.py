"""Reads the state folder for all visitors at once, so that many cost no more than one."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from aggregator.remote import snapshot
from covey.state.records import Records

T = TypeVar("T")

_FRESH_SECONDS = 0.25
_REST = 4
"""A reading is kept for this many times the CPU time that it took."""


class Reading(Generic[T]):
    """The snapshot is closed before any byte is sent, so a slow browser holds nothing open."""

    def __init__(self, folder: Path, read: Callable[[Records], T]) -> None:
        self._folder, self._read = folder, read
        self._lock = threading.Lock()
        self._value: T
        self._stale_at = 0.0

    def get(self) -> T:
        with self._lock:
            if time.monotonic() >= self._stale_at:
                began = time.thread_time()
                with snapshot(self._folder) as records:
                    self._value = self._read(records)
                cost = time.thread_time() - began
                self._stale_at = time.monotonic() + max(_FRESH_SECONDS, _REST * cost)
            return self._value

    def forget(self) -> None:
        with self._lock:
            self._stale_at = 0.0
