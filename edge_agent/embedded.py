"""`covey.Agent`: the agent, on threads of the user's own program."""

import atexit
import contextlib
import datetime as dt
import math
import os
import queue
import threading
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from covey.data.in_memory import timed
from covey.errors import CoveyError, InputError
from covey.reactor import Reactor
from covey.wire.labels import LabelRange
from edge_agent.serving.places import Places
from edge_agent.serving.program import Program
from edge_agent.serving.service import Service
from edge_agent.startup import AgentOptions, OpenAgent

Reading = Mapping[str, Any]
Moment = dt.datetime | np.datetime64 | str | float
_ROWS_A_PAYLOAD, _MOST_BYTES = 100, 64_000
"""So that all the payloads that are on their way fit among those that wait to be stored."""
_DISK_SECONDS = 2.0
_DATES_FROM, _DATES_UNTIL = 1e8, 1e11


class EmbeddedAgent:
    """A device of the fleet, inside your own process. It stores what you push, trains on it, and
    scores it with the live release. It starts at once, and logs to the logger "covey".

    The arguments are the flags of `covey agent`, and `name` is its `--id`. `join` is needed only
    the first time. As beside `--sensors`, the logs in `data` are trained on, and not scored.
    """

    def __init__(
        self,
        join: str | None = None,
        *,
        state: str | os.PathLike[str] = "covey-agent",
        name: str | None = None,
        data: str | os.PathLike[str] | None = None,
        tags: Mapping[str, str] | None = None,
        broker: str | None = None,
        require: str | None = None,
    ) -> None:
        logs = None if data is None else Path(data).absolute()
        self._program, self._reactor = Program(), Reactor()
        options = AgentOptions(
            Path(state).absolute(),
            join,
            logs,
            name,
            () if tags is None else tuple(f"{k}={v}" for k, v in tags.items()) or ("none",),
            broker,
            require=require,
            places=Places(logs, None, None),
            program=self._program,
        )
        self._agent, self._error = OpenAgent(options, self._reactor), list[Exception]()
        self._thread = threading.Thread(target=self._run, name="covey agent", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def push(self, readings: Reading | Iterable[Reading] | Any) -> None:
        """Takes one reading, several, or a data frame. A reading has the job's channels, and may
        have a `time`. If it has the job's target too, it is labelled. It waits while the agent is
        behind."""
        for payload in _payloads(_rows_of(readings)):
            self._put(payload)

    def label(
        self,
        label: str,
        start: Moment,
        end: Moment,
        *,
        job: str | None = None,
    ) -> None:
        """Labels the readings from `start` to `end`, for one job or for all. Give the times as the
        readings have them: as datetimes, ISO text, an epoch in any unit, or elapsed seconds. For
        readings with none, give `time.time()`."""
        (first, zoned, dated), (last, *kind) = _moment(start), _moment(end)
        if not (first <= last and kind == [zoned, dated] and str(label).strip()):
            raise InputError("a label needs a name, and a start that is not after its end")
        added = LabelRange(first, last, str(label).strip(), zoned, dated)
        self._serving().recording.add_label(job or "", added)

    def predictions(self, wait: float = 0) -> list[dict[str, Any]]:
        """Those since the last call, waiting so many seconds for the first. There is one for each
        window from the first release on, and the newest 10,000 are kept."""
        self._serving()
        return [*map(msgspec.json.decode, self._program.predictions.take(wait))]

    def events(self, wait: float = 0) -> list[dict[str, Any]]:
        """As `predictions`. An event is kept on disk until it has been taken."""
        self._serving()
        return [*map(msgspec.json.decode, self._program.events.take(wait))]

    @property
    def releases(self) -> dict[str, int]:
        """The release that it serves, by the name of each job that has one."""
        return self._serving().releases()

    def close(self) -> None:
        """Stores what was pushed, and leaves in good order. The end of a `with` calls it."""
        atexit.unregister(self.close)
        self._reactor.stop()
        self._thread.join()
        if self._error:
            raise self._error.pop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self) -> None:
        try:
            self._agent.run()
        except Exception as error:
            self._error.append(error)

    def _serving(self) -> Service:
        serving = self._agent.setup.serving
        if self._error:
            raise self._error.pop()
        if self._reactor.stopping:
            raise CoveyError("the agent is closed", "Make another.")
        if serving is None or not serving.running:
            raise CoveyError(
                "this device was forgotten by its fleet", "Give it a new state folder."
            )
        return serving

    def _put(self, payload: bytes) -> None:
        give_up = time.monotonic() + _DISK_SECONDS
        while self._serving().recording.is_behind and time.monotonic() < give_up:
            time.sleep(0.01)
        while self._serving():
            with contextlib.suppress(queue.Full):
                return self._program.readings.put(payload, 0.5)


def _payloads(rows: list[Reading]) -> list[bytes]:
    try:
        texts = [msgspec.json.encode(row, enc_hook=_plain) for row in rows]
    except TypeError as error:
        raise InputError(f"a reading can't be used: {error}", "Give numbers.") from None
    if not (count := min(_ROWS_A_PAYLOAD, _MOST_BYTES // (1 + max(map(len, texts), default=0)))):
        raise InputError("a reading is too large", "Keep each under 64 kB, as JSON.")
    return [b"[%b]" % b",".join(texts[at : at + count]) for at in range(0, len(texts), count)]


def _rows_of(readings: Any) -> list[Reading]:
    if hasattr(readings, "columns"):
        readings = timed(readings).to_dict("records")
    with contextlib.suppress(TypeError):
        rows = [readings] if isinstance(readings, Mapping) else [*readings]
        if all(isinstance(each, Mapping) for each in rows):
            return [dict(each) for each in rows]
    raise InputError("a reading needs names for its values", 'Push one like {"x": 0.1, "y": 9.8}.')


def _plain(value: Any) -> Any:
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return str(value) if value.dtype.kind == "M" else value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _moment(when: Moment) -> tuple[float, bool, bool]:
    """Its seconds, whether they are UTC, and whether they count from 1970."""
    try:
        if isinstance(when, str | np.datetime64):
            when = dt.datetime.fromisoformat(str(when))
        if isinstance(when, dt.datetime):
            return when.replace(tzinfo=when.tzinfo or dt.UTC).timestamp(), bool(when.tzinfo), True
        seconds = float(when)
    except (TypeError, ValueError):
        raise InputError(
            f"{when!r:.60} is no time", "Give a datetime, ISO text or a number."
        ) from None
    while _DATES_UNTIL <= seconds < math.inf:
        seconds /= 1000
    return seconds, seconds >= _DATES_FROM, seconds >= _DATES_FROM
