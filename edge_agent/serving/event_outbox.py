"""Keeps events on disk until they are delivered, and the open ones until they end."""

import contextlib
from collections.abc import Collection
from pathlib import Path

import msgspec

from covey.data.losses import Losses
from covey.faults import Code, Fault
from edge_agent.serving.events import OpenEvents
from edge_agent.serving.kept_file import KeptFile
from edge_agent.serving.sinks import MAX_WAITING, Sink

EVENTS_FILE = ".events"
_RETRY_SECONDS = 1.0


class _Stored(msgspec.Struct):
    waiting: list[bytes] = []
    open: dict[str, OpenEvents] = {}
    """By job."""


class EventOutbox:
    """With no `sink`, events are only watched for the console."""

    def __init__(self, folder: Path, sink: Sink | None, losses: Losses) -> None:
        cost = "any events that waited are lost, and those that were open will not be ended"
        self._file, self.sink = KeptFile(folder / EVENTS_FILE, losses, cost), sink
        self._stored, self._retry_at = _Stored(), 0.0
        self._saved = self._file.read()
        with contextlib.suppress(msgspec.DecodeError):
            self._stored = msgspec.msgpack.decode(self._saved, type=_Stored)
        self._unsent = [*self._stored.waiting]

    def open_in(self, job: str) -> OpenEvents:
        return self._stored.open.setdefault(job, {})

    def open_outside(self, jobs: Collection[str]) -> list[OpenEvents]:
        return [each for job, each in [*self._stored.open.items()] if each and job not in jobs]

    def send(self, messages: list[bytes], now: float) -> None:
        """Call it often. A message is written before it is sent."""
        stored, sink = self._stored, self.sink
        if messages or (self._file.unsaved and now >= self._retry_at):
            self._retry_at = now + _RETRY_SECONDS
            stored.waiting = (stored.waiting + messages * bool(sink))[-MAX_WAITING:]
            self._save()
        if sink:
            sink.send([*self._unsent, *messages], now)
            self._unsent = []
            if stored.waiting and sink.delivered:
                stored.waiting = []
                self._save()

    def _save(self) -> None:
        self._saved = msgspec.msgpack.encode(self._stored)
        self._file.write(self._saved)

    @property
    def safe(self) -> bool:
        """Whether a power cut would lose none."""
        return not (self._file.unsaved and self._stored.waiting)

    def trouble(self, now: float) -> Fault | None:
        fault = self.sink and self.sink.trouble(now)
        return Fault(Code.EVENTS_UNDELIVERED, detail=fault.detail) if fault else None

    def close(self) -> None:
        if self.sink and self.sink.close():
            self._stored.waiting = []
        if any(self._stored.open.values()) or self._saved:
            self._save()
