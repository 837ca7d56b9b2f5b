"""Finds one window of some logs, and each sensor's share of a model's answer to it."""

import datetime as dt
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from covey.data import WindowBatch
from covey.data.ahead import LiveInputs
from covey.errors import InputError
from covey.evaluation import describe
from covey.job import Job
from covey.job.traits import Trait
from covey.logs.names import listed
from covey.logs.numbers import read_number
from covey.predictor import Predictor
from covey.sources import source_of
from covey.tasks import task_of
from covey.tasks.anomaly import BY_CHANNEL, shares_of

_EVALUATIONS, _MOST_ORDERS = 2000, 64


class Explanation(NamedTuple):
    """One window, and what a model made of it."""

    fields: dict[str, Any]
    """Its place and its prediction, as `covey predict` gives them."""
    window: np.ndarray
    shares: dict[str, float]
    effects: dict[str, float]
    """For values: what each sensor adds to the answer for a window of mean readings."""


def explain(
    model: Predictor, job: Job, data: Path, at: str | None, group: str | None
) -> Explanation:
    task, channels = task_of(job), job.data.channels
    if job.data.size or not (task.has_threshold or task.gives & (Trait.CLASSES | Trait.VALUES)):
        raise InputError(
            f"{model.name} has no answer that its sensors could share",
            "Explain a model of tables or sound that gives classes, values or anomaly scores.",
        )
    batch = _find_window(job, data, at, group)
    fields = next(batch.places()) | describe(model, job, batch.windows)[0]
    if fault := fields.get("sensor_fault"):
        raise InputError(f"that window can't be explained: {fault}", "Choose another with --at.")
    by_channel = model.named_outputs(batch.windows).get(BY_CHANNEL)
    parts = _shapley_values(model, job, batch.windows[0]) if by_channel is None else by_channel
    effects = {x: float(f"{part:.4g}") for x, part in zip(channels, parts.mean(0), strict=True)}
    fields.pop("shares", None)
    shares = shares_of(np.abs(parts).mean(0), channels)
    return Explanation(
        fields, batch.windows[0], shares, effects if Trait.VALUES in task.gives else {}
    )


def _shapley_values(model: Predictor, job: Job, window: np.ndarray) -> np.ndarray:
    """[outputs, channels]. Sensors are put back, in random orders, into a window of their means.

    For classes the answer is the logarithm of the odds, as a probability near 1 hardly moves.
    """
    task, channels, random = task_of(job), job.data.channels, np.random.default_rng(0)
    count, best = len(channels), model(window[None]).argmax()
    # The coming values of a known channel go with it. The calendar stays as it is.
    owners = [*range(count), *map(channels.index, job.forecast.known)]
    orders = [
        random.permutation(count)
        for _ in range(max(1, min(_MOST_ORDERS, _EVALUATIONS // count) // 2))
    ]

    def blank() -> np.ndarray:
        """A model that goes by each window's own size gets its rows in no order."""
        return np.array(model.profile.mean) if task.has_range else random.permutation(window)

    def answer(known: np.ndarray, others: np.ndarray) -> np.ndarray:
        mixed = window.copy()
        mixed[:, : len(owners)] = np.where(
            known[owners], window[:, : len(owners)], others[..., owners]
        )
        output = model(mixed[None]).ravel().astype(np.float64)
        if Trait.CLASSES not in task.gives:
            return output
        return np.log([(output[best] + 1e-30) / (np.delete(output, best).sum() + 1e-30)])

    steps = [
        np.diff([answer(ranks < taken, others) for taken in range(count + 1)], axis=0)[ranks]
        for order, others in ((each, blank()) for each in orders)
        for ranks in (order, count - 1 - order)
    ]
    return np.asarray(np.nan_to_num(np.mean(steps, 0)).T)


def _find_window(job: Job, data: Path, at: str | None, group: str | None) -> WindowBatch:
    """The first that ends at or after that time or row; with none given, the last."""
    number, ahead = read_number(at or ""), LiveInputs(data, job.data, job.forecast)
    found: dict[str, tuple[float, WindowBatch]] = {}
    ends: list[object] = []
    for batch in source_of(job.data).scan(data, job.data, []):
        batch = ahead.extend(batch)
        names = np.array(batch.groups or [batch.source] * len(batch.rows))
        for name in dict.fromkeys(names.tolist()) if group is None else {group} & {*names.tolist()}:
            own = batch.only(names == name)
            places = [
                row if time is None else time
                for time, row in zip(own.times, own.rows.tolist(), strict=True)
            ]
            ends = [*(ends[:1] or places[:1]), places[-1]]
            late = _lateness(places, at, number)
            first = int(np.argmin(np.where(late >= 0, late, np.inf))) if at else len(places) - 1
            if not at or 0 <= late[first] < found.get(name, (math.inf,))[0]:
                found[name] = late[first], own.only(np.arange(len(places)) == first)
    span = job.data.step_seconds * (job.data.overlap + 1) or math.inf
    nearest = min((late for late, _ in found.values()), default=math.inf)
    chosen = {name: batch for name, (late, batch) in found.items() if late == nearest <= span}
    if not chosen:
        whose = f' of "{group}"' * (group is not None)
        fix = (
            f"The first ends at {ends[0]}, and the last at {ends[1]}."
            if ends
            else "See which there are with `covey predict`."
        )
        raise InputError(f"{data} has no window{whose}" + f" at {at}" * bool(at), fix)
    if len(chosen) > 1:
        fix = "Choose one with --group." if job.data.group else "Name one file."
        raise InputError(f"several windows end there: those of {listed([*chosen])}", fix)
    return next(iter(chosen.values()))


def _lateness(places: list[Any], at: str | None, number: float | None) -> np.ndarray:
    if at is None:
        return np.zeros(len(places))
    if not isinstance(places[0], str) and number is not None:
        return np.array(places, float) - number
    try:
        wanted, times = dt.datetime.fromisoformat(at), map(dt.datetime.fromisoformat, places)
        # A time with no offset is that which the log's own clock showed.
        pairs = (
            (x, wanted)
            if x.tzinfo and wanted.tzinfo
            else (x.replace(tzinfo=None), wanted.replace(tzinfo=None))
            for x in times
        )
        return np.array([(time - own).total_seconds() for time, own in pairs])
    except (ValueError, TypeError):
        raise InputError(
            f"--at {at} is not a time like those of the logs", f"Write it like {places[0]}."
        ) from None
