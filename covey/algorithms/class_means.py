"""What a device in gradient rounds says of its classes, so that swapped labels can be found.

Updates can't show them. Sound devices with unlike classes pull against each other too, and within a
few rounds a network has learned to tell the mislabelled device by its readings, and to oblige it.
So a device also sends each class's mean level, spread and roughness: once, and when they change.
"""

import dataclasses
import weakref
from dataclasses import dataclass
from functools import partial

import numpy as np

from covey.data import Windows
from covey.data.changes import sketch_examples
from covey.data.view import Table, thinned
from covey.job import Job
from covey.job.traits import Trait
from covey.least_counts import LEAST_ROWS, LEAST_WINDOWS, rows_in
from covey.memo import NO_MEMO, Memo
from covey.predictor import outputs_for
from covey.profile import Profile
from covey.sensors import outline
from covey.solver.swaps import ClassMeans
from covey.sources import source_of
from covey.tasks import task_of
from covey.tasks.task import Examples
from covey.wire.answers import MOST_CLASS_MEANS_BYTES

_SAMPLED_WINDOWS = 64
_HASHED_ROWS = 4
_LEAST_SPREAD = 0.01  # Or rounding to 16 bits would pass for a difference.


@dataclass(frozen=True)
class PackedMeans:
    """Empty if the job wants none."""

    content: bytes = b""
    """float16: a row for each of the model's classes, NaN if it has too few, then the spread."""
    sketch: bytes = b""
    """Of the windows behind them, to tell when they are worth sending again."""


_recent = weakref.WeakKeyDictionary[Windows, tuple[Profile, PackedMeans]]()


def looks_for_swaps(job: Job) -> bool:
    """Not where cohorts are meant to differ, nor where nobody may see one device's answer."""
    allowed = job.train.screen and not (job.cohorts.tag or job.privacy.on)
    return allowed and Trait.CLASSES in task_of(job).gives


def _features(profile: Profile) -> np.ndarray:
    """Those of a window's outline that there is room for."""
    room = MOST_CLASS_MEANS_BYTES // 2 // (len(profile.classes) + 1)
    return thinned(np.arange(3 * len(profile.mean)), max(room, 1))[:room]


def pack_means(job: Job, profile: Profile, examples: Examples, memo: Memo = NO_MEMO) -> PackedMeans:
    if not (looks_for_swaps(job) and Trait.ROWS in source_of(job.data).gives):
        return PackedMeans()
    known = _recent.get(examples.windows)
    if known is None or known[0] != profile:
        known = _recent[examples.windows] = profile, _measure(job, profile, examples, memo)
    return known[1]


def _outlines(starts: np.ndarray, table: Table, window: int, profile: Profile) -> np.ndarray:
    windows = Windows(table, starts, window, (), None)
    return outputs_for(partial(outline, profile), windows, np.arange(len(starts)))


def _measure(job: Job, profile: Profile, examples: Examples, memo: Memo) -> PackedMeans:
    windows, indices, targets = examples.windows, examples.indices, examples.targets
    assert targets is not None
    features, apart, among = _features(profile), [], (windows.table, windows.window, profile)
    rows = np.full((len(profile.classes) + 1, len(features)), np.nan)
    for label in np.unique(targets[indices]):
        own = thinned(indices[targets[indices] == label], _SAMPLED_WINDOWS)
        if len(own) >= LEAST_WINDOWS and rows_in(len(own), job.data) >= LEAST_ROWS:
            outlines = memo.rows(_outlines, windows.starts[own], *among)[:, features]
            rows[label] = outlines.mean(0)
            apart.append(outlines - rows[label])
    rows[-1] = np.vstack(apart).std(0) if apart else 0
    starts = dataclasses.replace(windows, window=min(windows.window, _HASHED_ROWS))
    return PackedMeans(rows.astype("<f2").tobytes(), sketch_examples(starts, indices, targets))


def read_means(content: bytes, profile: Profile) -> ClassMeans | None:
    """None if they are misshapen."""
    shape = len(profile.classes) + 1, len(_features(profile))
    if not content or len(content) != 2 * shape[0] * shape[1]:
        return None
    rows = np.frombuffer(content, "<f2").reshape(shape).astype(np.float64)
    labels = np.flatnonzero(np.isfinite(rows[:-1]).all(1))
    return ClassMeans(labels, rows[labels], np.fmax(rows[-1], _LEAST_SPREAD))
