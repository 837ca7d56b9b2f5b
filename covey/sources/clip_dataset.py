"""A device's sounds or images as windows, labelled by their paths, a side file or the centre."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from covey.classes import class_key
from covey.data import Dataset, Windows
from covey.data.cache import CachedSource, LineRange, Piece
from covey.data.dataset import FileUse, summarise
from covey.data.events import ClassEvents
from covey.data.index import split
from covey.data.labels import LabelledSpan, Labels, sort_files
from covey.data.rows import OPTIONAL, ExampleSpec
from covey.data.view import thinned
from covey.errors import InputError
from covey.faults import Code, Fault
from covey.logs.files import Stamp, folder_of
from covey.logs.numbers import read_number
from covey.profile import Summary
from covey.sources.clips import ClipFile, ClipTable, Decoder
from covey.wire.labels import LabelRange

RECORDED = "recorded"
"""The folder, in a device's store, of the clips that the agent has kept of a pipe."""
NORMAL = "normal", "ok", "good", "healthy", "baseline", "pass", "false"
"""The labels that mark no anomaly, besides 0."""
MOST_WINDOWS = 20_000
_SUMMARISED = 200
_MAX_NOTES = 100


class ClipDataset(Dataset):
    """It has the interface of a table's dataset, and keeps no copy of any file."""

    def __init__(
        self,
        decoder: Decoder,
        path: Path | None,
        spec: ExampleSpec,
        cache: Path | None,
        held_out: float | None,
    ) -> None:
        self._decoder, self._path, self._spec, self._cache = decoder, path, spec, cache
        self._share = spec.data.held_out if held_out is None else held_out
        self._own = Labels(path or Path(), spec.data)
        self._central = Labels(Path(), replace(spec.data, labels=None))
        self._known: dict[tuple[Path, Stamp], ClipFile | InputError] = {}
        self._table, self._versions = ClipTable(decoder, [], cache), (0, 0)
        self._has_folders = False
        self._list()

    def refresh(self) -> bool:
        data, found = self._spec.data, []
        roots = [self._path] if self._path else []
        roots += [x for x in [self._cache and self._cache / RECORDED] if x and x.is_dir()]
        for root in roots:
            files = sort_files(root, data, self._cache, self._decoder.reads)
            found += [(folder_of(root) / name, stamp) for name, stamp in files.logs.items()]
            if root is self._path:
                self._own.load(files.sides, None)
                self._has_folders = any("/" in name for name in files.logs)
        versions = self._own.version, self._central.version
        if (found, versions) == ([*self._known], self._versions):
            return False
        self._known = {key: self._known.get(key) or self._look_at(*key) for key in found}
        self._versions = versions
        before, summary = self._examples, self._summary
        self._list()
        if self._examples == before:  # As when a file comes that is only there to be scored.
            self._summary = summary
        return self._examples != before

    def _look_at(self, path: Path, stamp: Stamp) -> ClipFile | InputError:
        try:
            return ClipFile(path, stamp, self._decoder.length(path))
        except InputError as error:
            return error

    def _list(self) -> None:
        spec, decoder, last = self._spec, self._decoder, self._table
        clips = [each for each in self._known.values() if isinstance(each, ClipFile)]
        self._table = table = ClipTable(decoder, clips, self._cache)
        table.features, table.losses = last.features, last.losses
        counts = np.array([decoder.window_count(each.rows) for each in clips], np.int64)
        ends = counts.cumsum()
        chosen = np.arange(0, counts.sum(), max(1, math.ceil(counts.sum() / MOST_WINDOWS)))
        homes = ends.searchsorted(chosen, "right")
        offsets = (chosen - (ends - counts)[homes]) * spec.data.step
        labels: list[str] = []
        for own in np.split(np.arange(len(homes)), np.flatnonzero(np.diff(homes)) + 1):
            labels += self._labels_of(clips[homes[own[0]]], offsets[own]) if len(own) else []
        windows = self._with_labels(
            Windows(table, table.firsts[homes] + offsets, spec.data.window, (), None), labels
        )
        homes = np.array(table.homes(windows.starts), np.int64)
        self.train, self.held_out = split(windows, homes, spec, self._share)
        self._counts, self._summary = Counter(homes.tolist()), None
        lengths = Counter({spec.data.window * 2: 1})  # No clip is too short for a window.
        self.events = dict.fromkeys(windows.classes, lengths)
        self.notes = tuple(each.one_line for each in self._errors)[:_MAX_NOTES]
        self.notices = (Fault(Code.FILES_SKIPPED, count=len(self._errors)),) * bool(self.notes)
        targets = None if windows.targets is None else windows.targets.tobytes()
        used = [(clips[at], count) for at, count in self._counts.items()]
        self._examples = used, windows.classes, targets, self.notes

    @property
    def losses(self) -> tuple[Fault, ...]:
        return self._table.losses.faults

    @property
    def _errors(self) -> list[InputError]:
        own = (each for each in self._known.values() if isinstance(each, InputError))
        return [*own, *self._own.errors.values()]

    def _labels_of(self, clip: ClipFile, offsets: np.ndarray) -> list[str]:
        """A window has the label of a range that it shares half of itself, or of that, with."""
        rate, window = self._spec.data.rate or math.inf, self._spec.data.window
        folder = folder_of(self._path) if self._path else clip.path.parent
        inside = clip.path.is_relative_to(folder)
        source = CachedSource(0, str(clip.path.relative_to(folder)) if inside else "", str(folder))
        seconds = clip.rows / rate
        began = clip.stamp.modified / 1e9 - seconds  # Labels from the centre go by the clock.
        dated = replace(source, start=began, end=began + seconds, zoned=True)
        spans = _spans(self._own, source, 0, seconds) if inside else []
        spans = [each for each in spans if self._is_meant(each.label, source.name)]
        spans += _spans(self._central, dated, began, seconds)
        starts, ends = offsets / rate, np.minimum(offsets + window, clip.rows) / rate
        labels = np.full(len(offsets), "", object)
        for start, end, label in spans:
            shared = np.minimum(ends, end) - np.maximum(starts, start)
            labels[2 * shared >= np.minimum(ends - starts, end - start)] = label
        return list(labels.tolist())

    def _is_meant(self, label: str, name: str) -> bool:
        """Files that are only there to be scored have names and a folder too."""
        rule, classes = self._spec.data.labels or "", self._spec.classes
        if rule == "folder" and "/" not in name and self._has_folders:
            return False
        by_name = rule == "file" or ("{label}" in rule.rpartition("/")[2])
        return not (by_name and classes) or class_key(label) in map(class_key, classes)

    def _with_labels(self, windows: Windows, labels: list[str]) -> Windows:
        if self._spec.target == "class":
            events = ClassEvents()
            codes = np.array([events.code_of(x) if x else -1 for x in labels], np.int64)
            classes = tuple(sorted(events.names))
            numbers = np.array([*map(classes.index, events.names), -1])[codes]
            return dataclasses.replace(windows, classes=classes, targets=numbers).subset(codes >= 0)
        flags = self._spec.target in OPTIONAL
        if flags and not any(labels):
            return windows
        values = np.array([_value_of(each, flags) for each in labels], np.float32)[:, None]
        return dataclasses.replace(windows, targets=values).subset(
            np.isfinite(values[:, 0]) | flags
        )

    def give_labels(self, ranges: tuple[LabelRange, ...]) -> None:
        if ranges != self._given:
            self._given = ranges
            self._central.give(ranges)

    def check(self) -> None:
        if len(self.train):
            return
        place, kind = self._path or "the pipe", self._decoder.kind
        for error in self._own.errors.values() if self._table.clips else self._errors:
            raise InputError(error.cause, error.fix)
        if not (self._table.clips or self._path):
            raise InputError("the pipe has no rows to learn from yet", "It is scored all the same.")
        if not self._table.clips:
            fix = f"It needs {kind}: {', '.join(self._decoder.suffixes)}."
            raise InputError(f"{place} has no logs with readings for every channel", fix)
        raise InputError(
            f'{place} has no labelled rows (data.labels = "{self._spec.data.labels or ""}")',
            f"Say in data.labels how the {kind} are labelled, or learn without labels: "
            'model.task = "anomaly".',
        )

    def summary(self) -> Summary:
        if self._summary is None:
            sample = self.train.subset(thinned(np.arange(len(self.train)), _SUMMARISED))
            moments = self._decoder.moments(sample)
            self._summary = summarise(self.train, len(self.held_out), self._spec, moments)
        return self._summary

    def files(self) -> list[FileUse]:
        folder = folder_of(self._path or Path())
        counts = {each.path: self._counts[at] for at, each in enumerate(self._table.clips)}
        return [
            FileUse(str(path.relative_to(folder)), counts.get(path, 0), _error_in(found))
            for (path, _), found in self._known.items()
            if path.is_relative_to(folder)
        ]

    def groups(self) -> dict[str, Windows]:
        return {}

    def rows(self) -> Iterator[np.ndarray]:
        """None: queries about a channel's readings are for tables."""
        return iter(())

    def close(self) -> None:
        pass


def _error_in(found: ClipFile | InputError) -> InputError | None:
    return found if isinstance(found, InputError) else None


def _spans(
    labels: Labels, source: CachedSource, began: float, seconds: float
) -> list[LabelledSpan]:
    """In seconds from the clip's start."""
    whole = Piece(0, 0, 0, 0, began, began + seconds, (), LineRange(0, 0), 0)
    return [
        LabelledSpan(x.start - began, x.end - began, x.label) for x in labels.spans(source, whole)
    ]


def _value_of(label: str, is_flag: bool) -> float:
    number = read_number(label)
    if number is not None and abs(number) < 1e38:
        return number
    return float(class_key(label) not in NORMAL) if is_flag and label else math.nan
