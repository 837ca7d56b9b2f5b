"""A device's classes, and how long their events last. An event is a run of rows of one class."""

import math
from collections import Counter, defaultdict

import numpy as np

from covey.classes import class_key


class ClassEvents:
    """Numbers the classes as their labels are met, and counts their events by length."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._codes: dict[str, int] = {}
        self._ended: Counter[tuple[int, int]] = Counter()
        self._code, self._rows = math.nan, 0

    def code_of(self, label: str) -> float:
        code = self._codes.setdefault(class_key(label), len(self.names))
        self.names[code : code + 1] = [max([label, *self.names[code : code + 1]])]
        return code

    def starts(self, codes: np.ndarray, first: np.ndarray) -> np.ndarray:
        """Which of these next rows start an event. `first` marks those that start a recording."""
        before = np.r_[self._code, codes[:-1]]
        starts = first | (codes != before)
        places = np.flatnonzero(starts)
        lengths, ended = np.diff(places, prepend=-self._rows), before[places]
        labelled = np.isfinite(ended)
        self._ended.update(
            zip(ended[labelled].astype(int).tolist(), lengths[labelled].tolist(), strict=True)
        )
        self._code = float(codes[-1])
        self._rows = len(codes) - (int(places[-1]) if len(places) else -self._rows)
        return np.asarray(starts)

    def lengths(self) -> dict[str, Counter[int]]:
        """For each class, how many of its events have each number of rows."""
        last = [] if math.isnan(self._code) else [(int(self._code), self._rows)]
        found: dict[str, Counter[int]] = defaultdict(Counter)
        for (code, rows), count in (self._ended + Counter(last)).items():
            found[self.names[code]][rows] = count
        return dict(found)
