"""Finds the devices whose sums would spoil a solved head: absurd ones, and mislabelled ones.

A device is mislabelled if the others' model does worse on it than guessing, and far worse than
on the usual device. One that is only unusual is kept: a model that includes it can fit it.
That finds labels that are mostly wrong. `swaps` finds a few, and needs fewer devices.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from covey.solver.fit import CrossValidation, fold_count, squared_error

ABSURD = "its features are absurdly large, so its sums are left out. Check its sensors and units."
CONTRARY = (
    "its labels contradict the other devices', so its sums are left out. Check its labels and its "
    "sensors."
)
_LEAST_DEVICES = 4
_ABSURD_SIZE = 30.0
_TIMES_USUAL = 2.0
_NO_SKILL = 1.5
"""A device's error as a share of guessing's."""

Grams = Mapping[str, Callable[[], np.ndarray]]


@dataclass(frozen=True)
class _Trial:
    """Judges devices by models to which none has given more than the usual weight."""

    grams: Grams
    weights: Mapping[str, float]
    targets: int
    scaled: bool

    def errors(self, among: list[str], judged: list[str]) -> np.ndarray:
        """For each that is `judged`, as shares of guessing's: without it, and with all `among`."""
        side = len(self.grams[among[0]]())
        folds = np.zeros((fold_count(len(among), side), side, side))
        homes = {name: at % len(folds) for at, name in enumerate(among)}
        for name, home in homes.items():
            folds[home] += self.grams[name]() * self.weights[name]
        tried = CrossValidation(list(folds), self.targets, self.scaled)
        l2, guess = tried.best_penalty(), tried.whole.coefficients(np.inf)
        models = [fit.coefficients(l2) for fit in (*tried.without, tried.whole)]
        variance = squared_error(tried.total, guess) / tried.whole.count + 1e-30
        errors = np.zeros((len(judged), 2))
        for row, name in zip(errors, judged, strict=True):
            gram = self.grams[name]()
            row[:] = [squared_error(gram, models[at]) for at in (homes.get(name, -1), -1)]
            row /= max(squared_error(gram, guess), variance * gram[0, 0])
        return errors


def find_absurd(grams: Grams) -> dict[str, str]:
    """Why each of some devices is left out."""
    if len(grams) < _LEAST_DEVICES - 1:
        return {}
    sizes = {}
    for name, read in grams.items():
        gram = read()
        sizes[name] = np.sqrt(abs(gram.diagonal()[1:].mean()) / gram[0, 0])
    most = _ABSURD_SIZE * max(1, np.median(list(sizes.values())))
    return {name: ABSURD for name, size in sizes.items() if size > most}


def find_contrary(grams: Grams, targets: int, scaled: bool, classes: bool) -> dict[str, str]:
    """The same."""
    if len(names := list(grams)) < _LEAST_DEVICES:
        return {}
    counts, shares = {}, {}
    for name, read in grams.items():
        gram = read()
        counts[name], shares[name] = gram[0, 0], gram[0, 1 : targets + 1] / gram[0, 0]
    usual = np.median(list(counts.values()))
    trial = _Trial(grams, {name: min(1, usual / counts[name]) for name in names}, targets, scaled)
    without, within = trial.errors(names, names).T
    doubted = (without > max(0.6 * _NO_SKILL, np.median(without))) & (within > _NO_SKILL / 3)
    if classes:  # Of a class that few have, the others can't say.
        own = np.array([shares[name] for name in names])
        doubted &= own @ ((own > 0).sum(0) >= _LEAST_DEVICES) > 0.75
    if not doubted.any():
        return {}
    # Each has blurred the others' models, so all are judged again without those in doubt.
    without = trial.errors(list(itertools.compress(names, ~doubted)), names)[:, 0]
    contrary = doubted & (without > max(_NO_SKILL, _TIMES_USUAL * np.median(without[~doubted])))
    contrary &= within > _TIMES_USUAL * np.median(within[~doubted])
    return dict.fromkeys(itertools.compress(names, contrary), CONTRARY)
