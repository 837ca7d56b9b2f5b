"""Chooses how a drafted classifier learns: its front end, its method and the window for those."""

import math
from collections.abc import Sequence
from typing import Any

from covey.algorithms import algorithm_of
from covey.drafting.windows import DraftTrial, usual_length
from covey.errors import InputError
from covey.job import Job
from covey.job.traits import Trait
from covey.job_file import parse_job, with_settings
from covey.tasks import task_of

_SOLVED = "model.architecture=features"
_VIBRATION_STEP, _SLOW_STEP = 1e-3, 1.0
_LONG_WINDOW = 512
_MOST_CHANNELS = 80  # Their features must fit in a Gram matrix.
_SPECTRAL_FEATURES = 500


def can_be_solved(table: dict[str, Any], settings: Sequence[str]) -> bool:
    """Whether it classifies, and the user's own keys neither choose a model nor need steps."""
    given = with_settings({}, settings)
    try:
        job = parse_job(table, [_SOLVED, *settings])
    except InputError:
        return False
    chosen = "architecture" in given.get("model", {}) or job.model.start
    solves = Trait.UPDATES not in algorithm_of(job).gives
    few = len(job.data.channels) <= _MOST_CHANNELS
    return Trait.CLASSES in task_of(job).gives and solves and few and not chosen


def window_for(step: float) -> int | None:
    """For fast logs: about 2.5 s of motion, or a sixth of a second of vibration."""
    if not step or step > 0.01:
        return None
    if step > _VIBRATION_STEP:
        return int(2 ** min(10, round(math.log2(2.5 / step))))
    return int(2 ** min(13, max(10, round(math.log2(0.17 / step)))))


def untimed_window(trial: DraftTrial) -> int | None:
    """With no rate to go by, events of many thousands of rows are taken to be vibration."""
    shortest = min(map(usual_length, trial.events.values()), default=0)
    window = 2 ** min(11, (shortest // 16).bit_length() - 1)
    return window if window >= _LONG_WINDOW else None


def choose(job: Job, step: float, reasons: dict[str, str]) -> list[str]:
    """The recipe's settings, for the window that the logs' events have left."""
    reasons["model.architecture"] = 'For a neural network, write "hybrid", and remove any options.'
    if job.data.window >= _LONG_WINDOW:
        bins = min(64, _SPECTRAL_FEATURES // len(job.data.channels))
        reasons["model.options"] = "Fast signals differ in their spectra."
        return [_SOLVED, f"model.options.spectrum={bins}", f"model.options.envelope={bins // 2}"]
    if step >= _SLOW_STEP and not job.privacy.epsilon:
        reasons["train.method"] = "Slow readings count in combination, which a hidden layer learns."
        return [_SOLVED, "model.options.width=64", "train.method=local", "train.rounds=20"]
    return [_SOLVED]
