"""Finds the devices whose sums would spoil a solved head: absurd ones, and mislabelled ones.

A device is mislabelled if the others' model does no better on it than guessing, and far worse than
on the usual device. One that is only unusual is kept: a model that includes it can fit it.
"""

from collections.abc import Callable, Mapping

import numpy as np

from covey.solver.fit import CrossValidation, fold_count, squared_error

ABSURD = "its features are absurdly large, so its sums are left out. Check its sensors and units."
CONTRARY = (
    "its labels contradict the other devices', so its sums are left out. Check its labels and its "
    "sensors."
)
_LEAST_DEVICES = 4
_ABSURD_SIZE = 30.0
_TIMES_USUAL = 2.5
_NO_SKILL = {True: 0.8, False: 1.5}
"""A device's error as a share of guessing's, by whether the targets are classes."""


def screen(
    grams: Mapping[str, Callable[[], np.ndarray]], targets: int, scaled: bool, classes: bool
) -> dict[str, str]:
    """Why each of some devices is left out. They are fewer than half."""
    if len(grams) < _LEAST_DEVICES - 1:
        return {}
    counts, sizes, present = {}, {}, {}
    for name, read in grams.items():
        gram = read()
        counts[name], present[name] = gram[0, 0], gram[0, 1 : targets + 1] / gram[0, 0]
        sizes[name] = np.sqrt(abs(gram.diagonal()[1:].mean()) / gram[0, 0])
    most = _ABSURD_SIZE * max(1, np.median(list(sizes.values())))
    found = {name: ABSURD for name, size in sizes.items() if size > most}
    if len(names := [name for name in grams if name not in found]) < _LEAST_DEVICES:
        return found
    # No device has more than the usual say in judging the others.
    usual, folds = (
        np.median(list(counts.values())),
        np.zeros((fold_count(len(names), len(gram)), *gram.shape)),
    )
    for at, name in enumerate(names):
        folds[at % len(folds)] += grams[name]() * min(1, usual / counts[name])
    tried = CrossValidation(list(folds), targets, scaled)
    l2, guess = tried.best_penalty(), tried.whole.coefficients(np.inf)
    models = [fit.coefficients(l2) for fit in (*tried.without, tried.whole)]
    variance = squared_error(tried.total, guess) / tried.whole.count + 1e-30
    errors = np.zeros((len(names), 2))
    for at, name in enumerate(names):
        gram = grams[name]()
        guessed = max(squared_error(gram, guess), variance * gram[0, 0])
        errors[at] = [squared_error(gram, models[n]) / guessed for n in (at % len(folds), -1)]
    limit = max(_NO_SKILL[classes], _TIMES_USUAL * np.median(errors[:, 0]))
    contrary = (errors[:, 0] > limit) & (errors[:, 1] > _NO_SKILL[classes] / 2)
    if classes:  # Of a class that few have, the others can't say.
        shares = np.array([present[name] for name in names])
        contrary &= shares @ ((shares > 0).sum(0) >= _LEAST_DEVICES) > 0.75
    return found | {name: CONTRARY for name, bad in zip(names, contrary, strict=True) if bad}
