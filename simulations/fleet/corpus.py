"""A folder of logs, read once into windows that can be dealt out and sent to other machines."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from covey.classes import other_classes
from covey.conventions import Conventions, agree
from covey.data import Dataset, Windows
from covey.data.index import split
from covey.data.labels import is_side_file
from covey.data.marks import SPAN, hash_rows, rolling_hash
from covey.data.sources import NOTHING_YET
from covey.data.view import MemoryTable, Table
from covey.datasets import example_spec, open_dataset
from covey.errors import CoveyError, InputError
from covey.faults import Fault
from covey.job import Job
from covey.job.traits import Trait
from covey.logs.files import folder_of
from covey.logs.sensor_files import is_one_device
from covey.logs.text import is_cut_short
from covey.sources import source_of
from covey.sources.clips import ClipFile, ClipTable
from covey.state.files import folder_name
from covey.tasks.classify import fleet_labels

_LIVES_A_DEVICE = 5


@dataclass(frozen=True)
class DataSource:
    """The windows of one sub-folder or file."""

    name: str
    sets: dict[str, Windows] = field(default_factory=dict)
    """`train`, `held_out` and, for a job that uploads, `unlabelled`. Empty if it is unreadable."""
    notes: tuple[str, ...] = ()
    error: CoveyError | None = None
    conventions: Conventions = field(default_factory=Conventions)
    """The whole fleet's, in which its rows are."""
    windowless: tuple[str, ...] = ()
    notices: tuple[Fault, ...] = ()


class FixedDataset(Dataset):
    """A simulated device's data: windows with no logs behind them, so they never change."""

    losses = ()

    def __init__(self, source: DataSource, job: Job) -> None:
        self._source, self._spec, self.notes = source, example_spec(job), source.notes
        self.conventions, self.windowless = source.conventions, source.windowless
        self.notices = source.notices
        if not source.sets:
            self.check()
        self.train, self.held_out = source.sets["train"], source.sets["held_out"]

    def refresh(self) -> bool:
        return False

    def check(self) -> None:
        if error := self._source.error:
            raise type(error)(error.cause, error.fix)
        if not len(self.train):
            raise InputError("it was dealt no window", "Lower --devices, or give --windows.")

    def unlabelled(self) -> Windows:
        return self._source.sets["unlabelled"]

    def times(self, positions: np.ndarray) -> np.ndarray:
        """Zeros: they only fill their place in an upload, which a rehearsal counts and drops."""
        return np.zeros(positions.shape)

    def close(self) -> None:
        pass


def find_devices(fleet: Path, job: Job) -> dict[str, Path]:
    """The path of each device's logs, by its name. Each sub-folder or file is a device."""
    if not fleet.exists():
        raise InputError(
            f"{fleet} does not exist", "Give a folder with one sub-folder or log for each device."
        )

    def is_device(path: Path) -> bool:
        if path.is_dir():
            return not path.name.startswith((".", "__MACOSX"))
        return source_of(job.data).reads(path.name) and not is_side_file(path.name, job.data)

    paths = sorted(filter(is_device, fleet.iterdir())) if fleet.is_dir() else [fleet]
    if Trait.ROWS not in source_of(job.data).gives and paths and not any(map(Path.is_dir, paths)):
        paths = [fleet]  # One clip is no device.
    if not paths:
        raise InputError(f"{fleet} has no logs", "Put one sub-folder or log in it for each device.")
    paths = [fleet] if is_one_device(fleet) else paths
    stems = [path.name if path.is_dir() else path.name.partition(".")[0] for path in paths]
    names = stems if len(set(stems)) == len(stems) else [path.name for path in paths]
    return {name[:100]: path for name, path in zip(names, paths, strict=True)}


def read_sources(fleet: Path, job: Job) -> list[DataSource]:
    """A source for each device. One that can't be read keeps its error, as its device would."""
    devices = find_devices(fleet, job)
    if len(devices) == 1 and (groups := _long_table(next(iter(devices.values())), job)):
        return groups
    sources = [_read(name, path, job) for name, path in devices.items()]
    usual = agree([each.conventions for each in sources], [1] * len(sources))
    if usual.mixed:  # Devices would read their logs again too, once the aggregator had heard them.
        settled = replace(job, data=job.data.settled(usual))
        sources = [_read(name, path, settled) for name, path in devices.items()]
    return [dataclasses.replace(each, conventions=replace(usual, mixed=False)) for each in sources]


def _long_table(path: Path, job: Job) -> list[DataSource]:
    """One file is a fleet if it has groups: each is a device, or five lives are."""
    if not (job.data.group and path.is_file()) or job.upload.bytes:
        return []
    spec, sources = example_spec(job), []
    with closing(open_dataset(path, job, held_out=0)) as dataset:
        groups = dataset.groups()
    if spec.life:
        lives, stem = [*groups.values()], path.name.partition(".")[0]
        count, codes = max(1, len(lives) // _LIVES_A_DEVICE), np.asarray(dataset.train.groups)
        owned = ([np.asarray(x.groups)[0] for x in lives[at::count]] for at in range(count))
        groups = {
            f"{stem}-{at}": dataset.train.subset(np.isin(codes, x)) for at, x in enumerate(owned, 1)
        }
    for at, (name, windows) in enumerate(groups.items()):
        train, held_out = split(windows, np.zeros(len(windows)), spec, job.data.held_out)
        told = (dataset.notes, None, dataset.conventions, dataset.windowless, dataset.notices)
        sets = {"train": train, "held_out": held_out}
        source = DataSource(folder_name(name)[:100], sets, *told)
        sources.append(dataclasses.replace(source, notes=(), notices=()) if at else source)
    return sources if len(sources) > 1 else []


def open_tests(test: Path, job: Job, names: Collection[str]) -> dict[str, Windows]:
    """Each device's own test windows. Empty unless each is of one of those names."""
    devices = find_devices(test, job)
    if devices.keys() <= set(names):
        return {name: open_test(path, job).train for name, path in devices.items()}
    groups = open_test(test, job).groups() if job.data.group and len(devices) == 1 else {}
    found = {folder_name(name)[:100]: windows for name, windows in groups.items()}
    return found if found.keys() <= set(names) else {}


def _read(name: str, path: Path, job: Job) -> DataSource:
    sets, conventions = {}, Conventions()
    try:
        with closing(open_dataset(path, job, needs_windows=False)) as dataset:
            conventions = dataset.conventions
            sets = {"train": dataset.train, "held_out": dataset.held_out}
            sets |= {"unlabelled": dataset.unlabelled()} if job.upload.bytes else {}
            dataset.check()
    except CoveyError as error:
        return DataSource(name, sets, (), type(error)(error.cause, error.fix), conventions)
    return DataSource(
        name, sets, dataset.notes, None, conventions, dataset.windowless, dataset.notices
    )


def open_test(test: Path, job: Job) -> Dataset:
    """Refuses a file that is named like the logs and can't be read: the score would lack it."""
    dataset = open_dataset(test, job, held_out=0)
    files = dataset.files()
    kinds = {Path(each.name).suffix.lower() for each in files if each.windows}
    for name, _, error in files:
        if error and Path(name).suffix.lower() in kinds and not error.cause.endswith(NOTHING_YET):
            raise InputError(error.cause, f"{error.fix} Or move it out of {test}.".strip())
        if (
            not error
            and Trait.ROWS in source_of(job.data).gives
            and is_cut_short(path := folder_of(test) / name)
        ):
            raise InputError(f"{path} is cut short", f"Copy it again, or move it out of {test}.")
    return dataset


def share_in_training(test: Windows, sources: Sequence[DataSource]) -> float:
    """About what share of the test's readings a device trains on, but for patterns that recur."""

    if isinstance(test.table, ClipTable):
        return _share_of_clips(test.table, sources)

    def keys(windows: Windows) -> Iterator[np.ndarray]:
        blocks = (each for each in windows.row_blocks(1 << 16) if len(each) >= SPAN)
        return (rolling_hash(hash_rows(each), SPAN) for each in blocks)

    own, counts = np.unique(
        np.concatenate([np.zeros(0, np.uint64), *keys(test)]), return_counts=True
    )
    shared = np.zeros(len(own), bool)
    for source in sources:
        for found in keys(source.sets["train"]) if source.sets and len(own) else ():
            at = own.searchsorted(found) % len(own)
            shared[at[own[at] == found]] = True
    return float((shared & (counts == 1)).sum() / max(counts.sum(), 1))


def _share_of_clips(test: ClipTable, sources: Sequence[DataSource]) -> float:
    """Only files of equal size are read, to see if they are copies."""
    tables = (each.sets["train"].table for each in sources if each.sets)
    seen = [x for table in tables if isinstance(table, ClipTable) for x in table.clips]
    sizes = {x.stamp.size for x in seen} & {x.stamp.size for x in test.clips}

    def digests(clips: Sequence[ClipFile]) -> list[int]:
        return [hash(each.path.read_bytes()) for each in clips if each.stamp.size in sizes]

    return float(np.isin(digests(test.clips), digests(seen)).sum() / max(1, len(test.clips)))


def readable(sources: Sequence[DataSource]) -> list[DataSource]:
    sound = [each for each in sources if each.error is None]
    if not sound and sources[0].error:
        raise sources[0].error
    return sound


def classes_of(sources: Sequence[DataSource]) -> tuple[str, ...]:
    sets = (windows for each in sources for windows in each.sets.values())
    return tuple(other_classes((name for windows in sets for name in windows.classes), ()))


def joined(name: str, sources: Sequence[DataSource]) -> DataSource:
    """One source with the windows of them all."""
    if len(sources) == 1:
        return sources[0]
    tables = {id(w.table): w.table for each in sources for w in each.sets.values()}
    (table, lengths), classes = _end_to_end([*tables.values()]), classes_of(sources)
    firsts = dict(zip(tables, np.cumsum([0, *lengths]).tolist(), strict=False))

    def join(parts: list[Windows]) -> Windows:
        starts = np.concatenate([each.starts + firsts[id(each.table)] for each in parts])
        own = [(with_classes(x, classes).targets, x.groups, x.times) for x in parts]
        columns = zip(*own, strict=True)
        rest = (None if any(x is None for x in c) else np.concatenate(c) for c in columns)
        return Windows(table, starts, parts[0].window, classes, *rest)

    sets = {key: join([each.sets[key] for each in sources]) for key in sources[0].sets}
    windowless = other_classes((name for each in sources for name in each.windowless), classes)
    return DataSource(name, sets, (), None, sources[0].conventions, tuple(windowless))


def with_classes(windows: Windows, classes: tuple[str, ...]) -> Windows:
    """The same windows, with their labels numbered as in `classes`."""
    if windows.targets is None or not windows.classes or windows.classes == classes:
        return windows
    labels = fleet_labels(windows.targets, windows.classes, classes)
    return dataclasses.replace(windows, classes=classes, targets=labels)


def _end_to_end(tables: list[Any]) -> tuple[Table, list[int]]:
    """With each one's rows."""
    if isinstance(first := tables[0], ClipTable):
        clips = [clip for each in tables for clip in each.clips]
        return ClipTable(first.decoder, clips, None), [each.firsts[-1] for each in tables]
    values = [each.values for each in tables]
    return MemoryTable(np.concatenate(values)), [*map(len, values)]
