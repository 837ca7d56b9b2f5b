"""Every window of some logs, labelled or not, in bounded memory."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from covey.data.columns import ColumnNames
from covey.data.continuation import LogEnd, LogStart
from covey.data.cutter import WindowBatch, WindowCutter
from covey.data.joining import Neighbours
from covey.data.labels import holds_ranges, sort_files
from covey.data.log_rows import LogRows
from covey.data.sources import most_telling, only_order, unreadable
from covey.errors import InputError
from covey.job.data import Data
from covey.logs.clock import AmbiguousDates
from covey.logs.files import folder_of


def scan_windows(path: Path, data: Data, notes: list[str] | None = None) -> Iterator[WindowBatch]:
    """What gives no window is added to `notes`. Raises `InputError` if there is no window."""
    errors: list[InputError] = []
    left_out: list[str] = []
    orders: set[str | None] = set()
    any_rows = any_windows = False
    last: tuple[LogEnd, WindowCutter] | None = None
    unused: dict[str, str] = {}
    """A note for each file that has rows in no window."""

    logs = Neighbours.on_disk(folder_of(path), "", sort_files(path, data).logs)

    def scan(name: str, order: str | None = None) -> Iterator[WindowBatch]:
        nonlocal any_rows, any_windows, last
        file, beside = folder_of(path) / name, replace(logs, own=name)
        try:
            names = ColumnNames(data)
            reader, cutter = LogRows(file, names, "none", beside=beside), WindowCutter()
            reader.log.order_hint = order
            for rows in reader.read(to_end=True):
                any_rows = True
                if reader.clock and reader.clock.dated:
                    if last and LogStart.of(name, rows["time"], data).follows(*last[0]):
                        cutter.go_on_from(last[1], rows)
                        unused.pop(last[0].name, None)
                    last = LogEnd(name, float(rows["time"][-1])), cutter
                for batch in cutter.cut(rows, names, str(file), reader.clock):
                    any_windows = True
                    yield batch
        except OSError as error:
            raise unreadable(file, error) from None
        except InputError:
            if path.is_dir() and holds_ranges(file, data):
                return
            raise
        left_out.extend(f"{file}: {note}" for note in reader.notes)
        if count := cutter.unused(data):
            unused[name] = (
                f"{file}: {count:,} of its {reader.progress.rows:,} rows give no prediction, as "
                f"their recordings are shorter than a window of {data.window:,}"
            )
        orders.add(reader.clock.order if reader.clock else None)

    ambiguous: list[tuple[str, InputError]] = []
    for name in logs.names:
        try:
            yield from scan(name)
        except AmbiguousDates as error:
            ambiguous.append((name, error))
        except InputError as error:
            errors.append(error)
    agreed = only_order(orders)
    for name, doubt in ambiguous:
        try:
            if agreed is None:
                raise doubt
            yield from scan(name, agreed)
        except InputError as error:
            errors.append(error)
    if notes is not None:
        notes += [*(error.one_line for error in errors), *left_out, *unused.values()]
    if errors and (not any_rows or not path.is_dir()):
        raise most_telling(errors)
    if not any_windows:
        raise InputError(
            f"{path} has no usable window: no recording in it has {data.window:,} rows",
            "A recording ends at a gap in time, a missing channel or a change of group. "
            "`covey inspect FILE` shows how a log is read."
            + "".join(f" {note}." for note in left_out[:1] if "dropped" in note),
        )
