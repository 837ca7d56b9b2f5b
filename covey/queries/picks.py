"""The unlabelled windows that are most worth a label, within a byte budget.

A payload is a run of records: a window's first and last time, then its readings as float32.
"""

import zlib
from collections.abc import Callable
from functools import partial

import numpy as np

from covey.data import Windows
from covey.data.view import thinned
from covey.errors import CoveyError, GarbageError
from covey.job.data import Data
from covey.predictor import Predictor, outputs_for
from covey.profile import Profile
from covey.queries.kind import LocalQuery, QueryAnswer, QueryKind
from covey.revision import Revision
from covey.sensors import outline
from covey.wire.instructions import Query

_MOST_CANDIDATES = 5000
_MOST_COMPARED = 500
_REMEMBERED = 20_000


def record_type(data: Data) -> np.dtype:
    return np.dtype([("times", "<f8", (2,)), ("values", "<f4", (data.window, len(data.channels)))])


def _doubt(model: Predictor, windows: np.ndarray) -> np.ndarray:
    """Near 1 where the two likeliest classes tie."""
    second, first = np.sort(np.nan_to_num(model(windows)), 1)[:, -2:].T
    return 1 - first + second


def choose(
    pool: Windows,
    known: np.ndarray,
    count: int,
    profile: Profile,
    model: Predictor | None,
    random: np.random.Generator,
) -> list[int]:
    """One at a time, the window least like those `known` or chosen, weighted by the model's doubt.

    The distance keeps a batch from being many copies of one hard moment. It is drawn, not
    maximised, so that a lone glitch does not outrank a whole unseen activity.
    """
    every = np.arange(len(pool))
    outlines = outputs_for(partial(outline, profile), pool, every)
    doubt = outputs_for(partial(_doubt, model), pool, every) ** 2 + 1e-9 if model else 1.0
    nearest = np.full(len(pool), np.inf)
    for each in known if len(known) else [outlines.mean(0)]:
        nearest = np.minimum(nearest, ((outlines - each) ** 2).sum(1))
    chosen: list[int] = []
    for _ in range(min(count, len(pool))):
        worth = (np.sqrt(nearest) + 1e-9) * doubt if model else nearest**2 + 1e-9
        worth[chosen] = 0
        chosen.append(int(random.choice(len(pool), p=worth / worth.sum())))
        nearest = np.minimum(nearest, ((outlines - outlines[chosen[-1]]) ** 2).sum(1))
    return chosen


def _thinned(windows: Windows, most: int) -> Windows:
    return windows.subset(thinned(np.arange(len(windows)), most))


def _each(function: Callable[[np.ndarray], np.ndarray], windows: Windows) -> np.ndarray:
    return outputs_for(function, windows, np.arange(len(windows))) if len(windows) else np.zeros(0)


def _checksums(windows: np.ndarray) -> np.ndarray:
    return np.array([zlib.crc32(window.tobytes()) for window in windows], "<u4")


class Picks(QueryKind):
    """The one query that takes raw windows off a device."""

    sends_readings = True

    def answer(self, asked: LocalQuery) -> QueryAnswer:
        job, dataset, profile = asked.job, asked.dataset, asked.revision.profile
        record, pool = record_type(job.data), _thinned(dataset.unlabelled(), _MOST_CANDIDATES)
        count = min(asked.query.answer_bytes, job.upload.bytes) // record.itemsize
        sent = np.isin(_each(_checksums, pool), np.frombuffer(asked.memory, "<u4"))
        if sent.all() or not count:
            return QueryAnswer(b"", asked.memory)
        seen = (_thinned(each, _MOST_COMPARED) for each in (dataset.train, pool.subset(sent)))
        known = np.array([row for each in seen for row in _each(partial(outline, profile), each)])
        pool = pool.subset(~sent)
        random = np.random.default_rng([job.train.seed, asked.query.id, len(pool)])
        model = None
        if job.upload.selection == "uncertain" and profile.classes:
            if asked.weights is None:
                raise CoveyError("it was given no model to be uncertain with")
            model = Predictor(asked.revision.render(asked.weights, 0, {}))
        if job.upload.selection == "random":
            chosen = np.sort(random.permutation(len(pool))[:count])
        else:
            chosen = np.sort(choose(pool, known, count, profile, model, random))
        records = np.zeros(len(chosen), record)
        records["values"] = pool.take(chosen)
        records["times"] = dataset.times(pool.starts[chosen, None] + [0, pool.window - 1])
        memory = asked.memory + _checksums(records["values"]).tobytes()
        return QueryAnswer(records.tobytes(), memory[-4 * _REMEMBERED :])

    def read(self, payload: bytes, query: Query, revision: Revision) -> np.ndarray:
        record = record_type(revision.data)
        if len(payload) % record.itemsize:
            raise GarbageError("its windows are misshapen")
        records = np.frombuffer(payload, record)
        if not (np.isfinite(records["values"]).all() and (np.abs(records["times"]) < 1e15).all()):
            raise GarbageError("its windows hold numbers that are not finite")
        return records
