"""Deals the sources' windows to any number of devices.

A device's share is worked out from the seed whenever it is needed, so it costs no memory. Windows
to train on and windows held out are dealt apart, so no row is on both sides anywhere in the fleet.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import msgspec
import numpy as np

from covey.data import Dataset, Windows
from covey.datasets import example_spec
from covey.errors import InputError, did_you_mean
from covey.job import Job
from simulations.fleet.corpus import (
    DataSource,
    FixedDataset,
    classes_of,
    joined,
    readable,
    with_classes,
)

MAX_DEVICES = 1_000_000
MAX_WINDOWS = 1_000_000
SPLITS = "file", "time", "dirichlet"
_LEAST_WINDOWS = 32
_DEFAULT_ALPHA = 0.5


class FleetData(Protocol):
    """The devices' names, and a way to open each one's dataset by its index."""

    names: list[str]
    classes: tuple[str, ...]

    def open(self, index: int, job: Job) -> Dataset: ...

    def view_of(self, job: Job) -> bytes:
        """The same for any two jobs that it opens alike."""


class OwnDatasets:
    """A `FleetData` whose devices each open their own dataset."""

    classes: tuple[str, ...] = ()

    def __init__(self, devices: Mapping[str, Callable[[Job], Dataset]]) -> None:
        self.names, self._openers = list(devices), list(devices.values())

    def open(self, index: int, job: Job) -> Dataset:
        return self._openers[index](job)

    def view_of(self, job: Job) -> bytes:
        return msgspec.msgpack.encode(example_spec(job))


@dataclass(frozen=True)
class Split:
    """How to deal the sources to devices. With no setting, each source is a device."""

    devices: int | None = None
    by: str = "file"
    alpha: float | None = None
    windows: int | None = None

    def __post_init__(self) -> None:
        if self.by not in SPLITS:
            raise InputError(
                f'there is no split "{self.by}"',
                f"Choose one of: {', '.join(SPLITS)}.{did_you_mean(str(self.by), SPLITS)}",
            )
        for name, most in (("devices", MAX_DEVICES), ("windows", MAX_WINDOWS)):
            count = getattr(self, name)
            if count is not None and not (
                isinstance(count, int | np.integer) and 1 <= count <= most
            ):
                raise InputError(f"{name} is {count!r}", f"Give a whole number from 1 to {most:,}.")
        if self.alpha is not None and self.by != "dirichlet":
            raise InputError("alpha has no effect on this split", "Add --split dirichlet.")
        if self.alpha is not None and not 0.001 <= self.alpha <= 1e6:
            raise InputError(f"alpha is {self.alpha}", "Give a number from 0.001 to 1,000,000.")


class _Place(NamedTuple):
    """A device's shard, its rank among the devices that draw from it, and their number."""

    shard: DataSource
    rank: int
    sharers: int


class Partition:
    """A `FleetData` whose devices are dealt their windows by a `Split`.

    Each device draws from one shard: a source, or several that were joined.
    """

    def __init__(self, sources: Sequence[DataSource], split: Split, seed: int) -> None:
        self._split, self._seed = split, seed
        self.classes, self.conventions = classes_of(sources), sources[0].conventions
        self._whole = split == Split()
        self.notes: list[str] = []
        if self._whole:
            self._shards, self.names = list(sources), [each.name for each in sources]
            return
        self.notes += [f"{s.name} was left out: {s.error.one_line}" for s in sources if s.error]
        sound = readable(sources)
        count = split.devices or len(sound)
        if split.by == "dirichlet" and not self.classes:
            raise InputError("--split dirichlet needs classes", "Split by file or by time.")
        shards = 1 if split.by == "dirichlet" else min(count, len(sound))
        self._shards = [joined("device", sound[first::shards]) for first in range(shards)]
        width = len(str(count))
        self.names = [
            f"{self._shards[i % shards].name[:85]}-{i + 1:0{width}}" for i in range(count)
        ]
        self._cuts: dict[str, np.ndarray] = {}
        self._drawn = [self._too_few(index) for index in range(shards)]
        if any(self._drawn):
            self.notes.append(
                f"{count:,} devices drew their windows with replacement from the logs' "
                f"{sum(len(each.sets['train']) for each in sound):,}, so many share data. A fleet "
                "this size with data of its own would learn more."
            )

    def open(self, index: int, job: Job) -> Dataset:
        return FixedDataset(self.source(index), job)

    def view_of(self, job: Job) -> bytes:
        return b""

    def source(self, index: int) -> DataSource:
        shard = self._shards[index % len(self._shards)]
        if self._whole:
            return shard
        random = np.random.default_rng(np.array([self._seed, index], np.uint32))
        deal = self._by_class if self._split.by == "dirichlet" else self._by_place
        dealt = deal(index, random)
        sets = {key: shard.sets[key].subset(np.sort(picks)) for key, picks in dealt.items()}
        if sets["train"].classes:  # A device knows only of the classes that it has met.
            met = _classes_in(sets["train"]) | _classes_in(sets["held_out"])
            own = tuple(sorted(sets["train"].classes[label] for label in met))
            sets = {key: with_classes(windows, own) for key, windows in sets.items()}
        return DataSource(self.names[index], sets, (), None, shard.conventions, shard.windowless)

    def _place(self, index: int) -> _Place:
        rank, shard = divmod(index, len(self._shards))
        sharers = len(range(shard, len(self.names), len(self._shards)))
        return _Place(self._shards[shard], rank, sharers)

    def _too_few(self, index: int) -> bool:
        place = self._place(index)
        have = len(place.shard.sets["train"])
        if self._split.windows and self._split.by == "dirichlet":
            return True
        return place.sharers * (self._split.windows or min(_LEAST_WINDOWS, have)) > have

    def _wanted(self, shard: DataSource, key: str) -> int:
        """A device's number of windows of this set, in proportion to its training windows."""
        have, train = len(shard.sets[key]), len(shard.sets["train"])
        windows = self._split.windows or min(_LEAST_WINDOWS, train)
        return max(min(have, 1), round(windows * have / train))

    def _by_place(self, index: int, random: np.random.Generator) -> dict[str, np.ndarray]:
        shard, rank, sharers = self._place(index)
        drawn, in_time = self._drawn[index % len(self._shards)], self._split.by == "time"
        dealt: dict[str, np.ndarray] = {}
        for key in sorted(shard.sets, key="train".__ne__):
            windows, wanted = shard.sets[key], self._wanted(shard, key)
            have = len(windows)
            if in_time and key == "held_out" and windows.classes:
                # These are the tails of each class, so a stretch of them would hold other classes.
                met = list(_classes_in(shard.sets["train"].subset(dealt["train"])))
                alike = np.flatnonzero(np.isin(np.asarray(windows.targets), met))
                dealt[key] = random.permutation(alike)[: max(wanted, have // sharers)]
            elif not drawn:
                order = np.arange(have) if in_time else _permutation(self._seed, have, 0)
                share = order[rank * have // sharers : (rank + 1) * have // sharers]
                dealt[key] = share[:wanted] if self._split.windows else share
            elif in_time and wanted <= have:
                dealt[key] = np.arange(wanted) + rank * (have - wanted) // max(1, sharers - 1)
            else:
                dealt[key] = random.choice(have, wanted, replace=wanted > have)
        return dealt

    def _by_class(self, index: int, random: np.random.Generator) -> dict[str, np.ndarray]:
        shard, count = self._shards[0], len(self.names)
        drawn, dealt = self._drawn[0], {}
        mix = self._mixes(random, 1)[0]
        for key, windows in shard.sets.items():
            if windows.targets is None:
                wanted = self._wanted(shard, key) if drawn else len(windows) // count
                dealt[key] = random.choice(len(windows), wanted)
                continue
            members = [np.flatnonzero(windows.targets == c) for c in range(len(windows.classes))]
            if drawn:
                counts = random.multinomial(self._wanted(shard, key), mix)
                picks = [
                    random.choice(each, size, replace=size > len(each))
                    for each, size in zip(members, counts, strict=True)
                    if len(each)
                ]
            else:
                first, last = self._cuts_for(key, members)[index : index + 2]
                picks = [
                    each[_permutation(self._seed, len(each), label)[first[label] : last[label]]]
                    for label, each in enumerate(members)
                ]
            dealt[key] = np.concatenate([np.zeros(0, np.int64), *picks])
        return dealt

    def _mixes(self, random: np.random.Generator, count: int) -> np.ndarray:
        """Class shares that average to the pooled data's. With even classes, it is Dir(alpha)."""
        train = self._shards[0].sets["train"]
        shares = np.bincount(np.asarray(train.targets), minlength=len(train.classes)) / len(train)
        alpha = self._split.alpha or _DEFAULT_ALPHA
        return random.dirichlet(alpha * len(shares) * shares + 1e-9, count)

    def _cuts_for(self, key: str, members: list[np.ndarray]) -> np.ndarray:
        """Where each device's share of each class begins, so that every window is dealt once."""
        if key not in self._cuts:
            random = np.random.default_rng([self._seed, MAX_DEVICES])
            ends = np.cumsum(self._mixes(random, len(self.names)) + 1e-12, 0)
            cuts = np.rint(ends / ends[-1] * [len(each) for each in members]).astype(np.int64)
            self._cuts[key] = np.vstack([np.zeros_like(cuts[:1]), cuts])
        return self._cuts[key]


@functools.lru_cache(256)
def _permutation(seed: int, count: int, purpose: int) -> np.ndarray:
    return np.random.default_rng([seed, MAX_DEVICES, purpose]).permutation(count)


def _classes_in(windows: Windows) -> set[int]:
    return set(np.asarray(windows.targets).tolist())
