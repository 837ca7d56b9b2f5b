"""A sweep's finished trials, one JSON line each, so that it resumes after an interruption."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from covey.data.view import MemoryTable
from covey.version import VERSION
from simulations.fleet.corpus import Source
from simulations.studies.folds import Result, Trial


class _Line(msgspec.Struct, frozen=True):
    key: str
    settings: dict[str, Any]
    held_back: tuple[str, ...]
    result: Result


def fingerprint(sources: Sequence[Source]) -> bytes:
    digest = hashlib.sha256()
    for source in sources:
        table = source.sets["train"].table
        assert isinstance(table, MemoryTable)
        digest.update(table.values.tobytes())
        for windows in source.sets.values():
            digest.update(ascii((source.name, windows.classes)).encode() + windows.starts.tobytes())
            digest.update(b"" if windows.targets is None else windows.targets.tobytes())
    return digest.digest()


def key_of(trial: Trial, data: bytes) -> str:
    """It covers the job, the files that it names, the logs, the scenario and Covey's version."""
    digest = hashlib.sha256(VERSION.encode() + data + trial.luggage.encoded)
    digest.update(ascii((trial.split, trial.scenario, trial.held_back)).encode())
    for content in trial.luggage.files.values():
        digest.update(content or b"")
    return digest.hexdigest()[:32]


class Ledger:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.results: dict[str, Result] = {}
        content = path.read_bytes() if path.exists() else b""
        self._torn = not content.endswith(b"\n") and bool(content)
        for text in content.splitlines():
            try:
                line = msgspec.json.decode(text, type=_Line)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                continue  # A line that a crash cut short: its trial runs again.
            if not line.result.error:  # Its cause, such as a full disk, may have passed.
                self.results[line.key] = line.result

    def add(self, key: str, settings: dict[str, Any], trial: Trial, result: Result) -> None:
        line = msgspec.json.encode(_Line(key, settings, trial.held_back, result), enc_hook=str)
        with self._path.open("ab") as file:
            file.write(b"\n" * self._torn + line + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self.results[key], self._torn = result, False
