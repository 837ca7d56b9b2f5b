"""Finds the tags: columns that tell apart the series in one log, such as a room or a host."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable

import numpy as np

from covey.logs.frame import Frame
from covey.logs.names import fold, words
from covey.logs.timestamps import is_timestamp

_TAG_WORDS = frozenset(
    "tag tags room host hostname device sensor node station site location zone machine meter mac "  # noqa: SIM905
    "address serial imei sheet asset probe topic".split()
)
_ID_WORDS = frozenset(["id", "name", "no", "nr", "number", "code", "key", "uuid", "label"])
_INFLUX = frozenset(["_field", "_measurement"])
_LEAST_ROWS = 16
_MOST_SERIES = 1 << 16


@functools.lru_cache(maxsize=8192)
def is_tag_name(name: str) -> bool:
    """It ends in such a word: `sensor` and `sensor_id` may be tags, but not `sensor_health`."""
    parts = [word for word in words(name) if word not in _ID_WORDS]
    return fold(name) == "name" or not _TAG_WORDS.isdisjoint(parts[-1:])


def find_tags(sample: Frame, names: Iterable[str], key: str | None) -> list[str]:
    """Those of the columns that may be tags. `key` names the sensor, in long form."""
    influx, tags = not _INFLUX.isdisjoint(sample.columns), []
    for name in names:
        named, ends_in_id = is_tag_name(name), words(name)[-1:] == ["id"]
        if not (named or ends_in_id or sample.columns[name].dtype.kind == "S"):
            continue
        texts, codes = sample.categories(name)
        if is_timestamp(texts[0]):
            continue
        if len(sample) >= _LEAST_ROWS and 2 * len(texts) > len(sample):
            continue
        if not sample.is_numeric(name):
            certain, possible = named or influx, True
        else:  # "sensor 1" and "meter" may be readings.
            certain, possible = named and ends_in_id, named or ends_in_id
        if certain or (possible and _explains_ties(sample, codes, key)):
            tags.append(name)
    return tags


def _explains_ties(sample: Frame, codes: np.ndarray, key: str | None) -> bool:
    """Whether many readings share their time, but hardly any that also share this code."""
    if sample.times is None or len(sample) < _LEAST_ROWS:
        return False
    if (np.diff(sample.times) > 0).all():
        return False
    rows = list(
        zip(sample.times.tolist(), sample.categories(key or "").codes.tolist(), strict=True)
    )
    told_apart = len(set(zip(rows, codes.tolist(), strict=True)))
    return 3 * len(set(rows)) <= 2 * len(rows) and told_apart >= 0.98 * len(rows)


def series_of_rows(frame: Frame, names: Iterable[str]) -> tuple[list[tuple[str, ...]], np.ndarray]:
    """Each combination of these columns' texts, in order of first use, and each row's index."""
    columns = [frame.categories(name) for name in names]
    codes = np.zeros(len(frame), np.intp)
    for texts, own in columns:
        codes = np.unique(codes * len(texts) + own, return_inverse=True)[1]
    firsts = np.sort(np.unique(codes, return_index=True)[1])
    found = [tuple(texts[own[row]] for texts, own in columns) for row in firsts.tolist()]
    return found, np.argsort(codes[firsts])[codes]


class SeriesFinder:
    """Watches a log's frames for the tags by which it holds several series at once."""

    def __init__(self, taken: Collection[str], key: str | None) -> None:
        """`taken` are the columns that have another role."""
        self._examined, self._key = {*taken, key}, key
        self._series: dict[str, set[tuple[str, ...]]] = {}
        self._rows = 0
        self._changes: Counter[str] = Counter()
        self._without_time_passing: Counter[str] = Counter()

    def add(self, frame: Frame) -> None:
        if fresh := [name for name in frame.columns if name not in self._examined]:
            self._examined.update(fresh)
            self._series |= {tag: set() for tag in find_tags(frame.head(2000), fresh, self._key)}
        self._rows += len(frame)
        for tag, seen in self._series.items():
            changes = np.flatnonzero(np.diff(frame.categories(tag).codes))
            self._changes[tag] += len(changes)
            if frame.times is not None:
                self._without_time_passing[tag] += int((np.diff(frame.times)[changes] <= 0).sum())
            if len(seen) < _MOST_SERIES:
                seen.update(series_of_rows(frame, (self._key or "", tag))[0])

    def found(self) -> tuple[str, ...]:
        """A tag that changes now and then as time runs on, as a place may, is not among them."""
        found: dict[tuple[int, int], str] = {}
        for tag, seen in self._series.items():
            keys, changes = [key for key, value in seen if value], self._changes[tag]
            at_once = 2 * changes > self._rows or self._without_time_passing[tag] >= 0.4 * changes
            if changes and at_once and len(keys) > len(set(keys)):
                found.setdefault((len(seen), changes), tag)  # Another may say the same.
        return tuple(found.values())
