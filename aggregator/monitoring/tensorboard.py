"""TensorBoard's event files, written with tensorboardX from the aggregator's records.

TensorBoard follows a file as it grows, so events are appended. The records are the truth: each
start begins a new file from them, and so does a file that has grown large.
"""

import contextlib
import sys
import time
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path

from aggregator.jobs.journal import Round, read_rounds
from aggregator.jobs.releases import ReleaseStore
from covey.state.records import Records


@contextlib.contextmanager
def _not_importable(*names: str) -> Iterator[None]:
    hidden = [name for name in names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


# tensorboardX imports each of these if it is installed. PyTorch alone takes 180 MB and 2 s.
with _not_importable("torch", "comet_ml", "boto3", "google.cloud"):
    from tensorboardX import RecordWriter  # type: ignore[import-untyped]
    from tensorboardX.proto import event_pb2, summary_pb2  # type: ignore[import-untyped]

FOLDER = "tensorboard"
_LARGEST_FILE = 16 << 20
_LARGEST_FLOAT = 3.4e38
_NAME = "events.out.tfevents.{}.covey"


class EventLog:
    """Copies the figures of rounds and candidates into event files in `folder`/tensorboard."""

    def __init__(self, folder: Path, run: str = "") -> None:
        """Each job after the first is a `run` of its own."""
        # tensorboardX would take a relative path that starts with "s3:" for a bucket.
        self._folder = folder.absolute() / FOLDER / run
        self._file: _EventFile | None = None
        self._round = self._serial = 0

    def catch_up(self, records: Records) -> None:
        """Append whatever is new in the records."""
        file, self._file = self._file, None  # A failed write may leave half an event in the file.
        if file is None or not file.path.exists() or file.path.stat().st_size > _LARGEST_FILE:
            file = self._begin(after=file.path if file else None)
        events = []
        for each in read_rounds(records, self._round):
            events.append(_scalars_event(each.closed, each.round, _figures(each)))
            self._round = each.round
        for entry in ReleaseStore(records).entries.values():
            if entry.serial > self._serial and entry.metrics:
                group = f"held_out {entry.cohort}".rstrip()
                scores = {f"{group}/{name}": value for name, value in entry.metrics.items()}
                events.append(_scalars_event(entry.created, entry.round, scores))
                self._serial = entry.serial
        if events:
            file.append(events)
        self._file = file

    def _begin(self, after: Path | None) -> "_EventFile":
        """Start a new file. Only `after` is kept: TensorBoard stops if its open file is deleted."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for old in set(self._folder.glob(_NAME.format("*"))) - {after}:
            old.unlink()
        now = time.time()
        # TensorBoard reads files in the order of their names, and never goes back to one.
        file = _EventFile(self._folder / _NAME.format(f"{now:.6f}"))
        version = event_pb2.Event(wall_time=now, file_version="brain.Event:2")
        # The start of a session tells a reader to drop what it has, since it all comes again.
        start = event_pb2.Event(wall_time=now, session_log={"status": "START"})
        file.append([version, start])
        self._round = self._serial = 0
        return file


class _EventFile:
    """An open event file, closed when it is dropped.

    `SummaryWriter` would write from a thread, where a full disk raises nothing to the caller.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._writer = RecordWriter(str(path))
        weakref.finalize(self, _close, self._writer)

    def append(self, events: list[event_pb2.Event]) -> None:
        for event in events:
            self._writer.write(event.SerializeToString())
        self._writer.flush()


def _close(writer: RecordWriter) -> None:
    with contextlib.suppress(OSError):  # `append` has already raised it.
        writer.close()


def _figures(each: Round) -> dict[str, float | None]:
    return {
        "train/loss": each.loss,
        "train/merged": each.merged,
        "train/chosen": each.chosen,
        "traffic/megabytes": each.spent / 1e6,
        "traffic/ratio": each.dense / each.spent if each.spent else None,
    }


def _scalars_event(when: float, step: int, scalars: Mapping[str, float | None]) -> event_pb2.Event:
    values = [
        summary_pb2.Summary.Value(tag=tag, simple_value=value)
        for tag, value in scalars.items()
        if value is not None and abs(value) < _LARGEST_FLOAT
    ]
    return event_pb2.Event(wall_time=when, step=step, summary=summary_pb2.Summary(value=values))
