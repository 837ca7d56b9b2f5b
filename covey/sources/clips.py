"""Files that are each one recording, as sounds and images are. They are read where they lie."""

import abc
import importlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from covey.data import WindowBatch, Windows
from covey.data.losses import Losses
from covey.errors import InputError
from covey.job.data import Data
from covey.logs.files import Stamp

_BATCH_VALUES = 1 << 18


def extra(module: str, name: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        fix = f"Install it: pip install 'covey[{name}]'"
        raise InputError(f"this job needs the extra `{name}`, for {module}", fix) from None


class Decoder(abc.ABC):
    """Reads one kind of file as rows of a job's channels."""

    suffixes: tuple[str, ...]
    kind: str
    """What a person calls such files."""
    grows = False
    """A file may be read while it is still being written."""

    def __init__(self, data: Data) -> None:
        self.data = data

    @classmethod
    def reads(cls, name: str) -> bool:
        return name.lower().endswith(cls.suffixes) and not name.rpartition("/")[2].startswith(".")

    @abc.abstractmethod
    def length(self, path: Path, *, growing: bool = False) -> int:
        """Its rows. Raises `InputError` if it is damaged, or unless it is `growing`, cut short."""

    @abc.abstractmethod
    def read(self, path: Path, start: int, count: int) -> np.ndarray:
        """float32 [count, channels], with zeros past its end."""

    def moments(self, sample: Windows) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and deviation, which the model's input is standardised by."""
        return sample.row_moments()

    def window_count(self, rows: int) -> int:
        """A clip that is shorter than a window is one."""
        return 1 + max(0, rows - self.data.window) // self.data.step

    def batches(self, path: Path, rows: int, first: int, stop: int) -> Iterator[WindowBatch]:
        """A file's windows, by their numbers, a few at a time."""
        return batches_of(
            self.data, str(path), lambda *span: self.read(path, *span), rows, first, stop
        )


def batches_of(
    data: Data,
    source: str,
    read: Callable[[int, int], np.ndarray],
    rows: int,
    first: int,
    stop: int,
) -> Iterator[WindowBatch]:
    size = 1 + _BATCH_VALUES // (max(data.window, data.step) * len(data.channels))
    for at in range(first, stop, size):
        starts = data.step * np.arange(at, min(at + size, stop))
        values = read(int(starts[0]), int(starts[-1] - starts[0]) + data.window)
        windows = np.stack([values[each : each + data.window] for each in starts - starts[0]])
        ends = np.minimum(starts + data.window, rows)
        times = tuple(round(end / data.rate, 6) if data.rate else None for end in ends.tolist())
        yield WindowBatch(source, windows, ends if data.rate else np.ones_like(ends), times)


class ClipFile(NamedTuple):
    """A file that can be read."""

    path: Path
    stamp: Stamp
    rows: int


class ClipTable:
    """Clips end to end, each made up to a window. Rows are decoded as they are needed."""

    def __init__(self, decoder: Decoder, clips: Sequence[ClipFile], cache: Path | None) -> None:
        self.decoder, self.clips, self.cache = decoder, clips, cache
        # Two rows apart, so that the windows of two clips are never taken for one stretch.
        self.firsts = np.cumsum([0, *(max(x.rows, decoder.data.window) + 2 for x in clips)])
        self.features: dict[bytes, dict[int, np.ndarray]] = {}
        """What `covey.sources.features` keeps: by trunk, and then by clip."""
        self.losses = Losses()

    def homes(self, starts: np.ndarray) -> list[int]:
        return list((self.firsts.searchsorted(starts, "right") - 1).tolist())

    def gather(self, starts: np.ndarray, length: int) -> np.ndarray:
        out = np.empty((len(starts), length, len(self.decoder.data.channels)), np.float32)
        for at, home in enumerate(self.homes(starts)):
            out[at] = self.decoder.read(
                self.clips[home].path, int(starts[at] - self.firsts[home]), length
            )
        return out
