"""Gram matrices through their codec, and the fits that are made from them."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from covey.data.changes import has_changed, sketch_examples
from covey.data.view import MemoryTable, Windows
from covey.errors import GarbageError
from covey.solver import gram
from covey.solver.calibration import calibrated
from covey.solver.fit import CrossValidation, RidgeFit
from covey.solver.private import SHARES, FeatureFrame

CLASSES, FEATURES = 3, 24
MIXING = np.random.default_rng(0).normal(size=(FEATURES, FEATURES)) * np.logspace(-2, 2, FEATURES)


def device(seed, count=300, apart=1.5):
    """The classes lie in a row, so plain ridge regression would never predict the middle one."""
    random = np.random.default_rng(seed)
    labels, hidden = random.integers(CLASSES, size=count), random.normal(size=(count, FEATURES))
    hidden[:, 0] += apart * labels
    return np.eye(CLASSES)[labels], hidden @ MIXING + 100


def gram_of(y, x):
    rows = np.c_[np.ones(len(x)), y, x]
    return rows.T @ rows


def test_the_fit_is_scikit_learns_on_standardised_features():
    y, x = device(0)
    x[:, 3] = 5
    scaler = StandardScaler().fit(x)
    theirs = Ridge(len(x) * 0.01 / 2).fit(scaler.transform(x), y)

    ours = RidgeFit(gram_of(y, x), CLASSES, True).coefficients(0.01)

    np.testing.assert_allclose(ours[1:] * scaler.scale_[:, None], theirs.coef_.T, atol=1e-6)
    np.testing.assert_allclose(ours[0] + scaler.mean_ @ ours[1:], theirs.intercept_, atol=1e-6)


@pytest.mark.parametrize("count", [1, 5, 300])
@pytest.mark.parametrize(("budget", "error"), [(400, 0.5), (700, 0.03), (1500, 3e-4)])
def test_a_compressed_matrix_fits_its_bytes_and_keeps_its_counts(budget, error, count):
    y, x = device(1, count)
    x[:, 3] = 5

    payload = gram.compress(exact := gram_of(y, x), CLASSES, budget)
    back = gram.expand(payload, CLASSES, FEATURES)

    assert len(payload) <= budget and (back[:4, :4] == exact[:4, :4]).all()
    spread = np.r_[np.ones(CLASSES), np.where(x.std(0) > 0, x.std(0), 1)]
    gaps = (gram.moments(back)[1] - gram.moments(exact)[1]) / spread / spread[:, None]
    assert np.abs(gaps).max() < error + 0.01 * (count < 10)


def test_damage_is_refused_or_gives_a_matrix():
    payload, random = gram.compress(gram_of(*device(2)), CLASSES, 600), np.random.default_rng(0)
    refused = 0
    for _ in range(500):
        damaged = bytearray(payload[: random.choice([len(payload), random.integers(1, 600)])])
        damaged[random.integers(len(damaged))] = random.integers(256)
        try:
            with np.errstate(all="ignore"):
                assert gram.expand(bytes(damaged), CLASSES, FEATURES).shape == (28, 28)
        except GarbageError:
            refused += 1
    assert 100 < refused < 500


@pytest.mark.parametrize("devices", [1, 6])
def test_probabilities_are_true_on_new_windows_and_no_class_is_masked(devices):
    folds = [gram_of(*device(seed, 1800 // devices)) for seed in range(devices)]
    tried = CrossValidation(folds, CLASSES, True)
    logits, (y, x) = calibrated(tried, tried.best_penalty()), device(99, 20_000)

    said = softmax(x @ logits[1:] + logits[0], 1)

    right, confidence = said.argmax(1) == y.argmax(1), said.max(1)
    assert right[y[:, 1] == 1].mean() > 0.45  # No model can pass 0.55.
    for low in (0.4, 0.6, 0.8):
        alike = (low <= confidence) & (confidence < low + 0.2)
        assert right[alike].mean() == pytest.approx(confidence[alike].mean(), abs=0.04)


def test_no_private_answer_is_longer_than_one_whatever_the_device_holds():
    frame, random = FeatureFrame.read(None, FEATURES), np.random.default_rng(0)
    for _ in SHARES[:-1]:
        for scale in (1e-9, 1, 1e20):
            y, x = device(3, 20)
            answer = frame.answer([(y * scale, x * scale, random.random(20) * scale)], CLASSES)
            assert len(answer) == frame.size(CLASSES) and np.linalg.norm(answer) <= 1
        noisy = answer + random.normal(0, 5, len(answer))
        frame = FeatureFrame.read(frame.after(noisy, 5, CLASSES).pack(), FEATURES)


@pytest.mark.parametrize(
    ("first", "last", "relabelled", "changed"),
    [
        (0, 4020, 0, False),
        (20, 4020, 0, False),
        (0, 4800, 0, True),
        (800, 4800, 0, True),
        (0, 4000, 1, True),
    ],
)
def test_only_a_real_change_of_windows_or_labels_is_news(first, last, relabelled, changed):
    table = MemoryTable(np.random.default_rng(0).normal(size=(5000, 2)).astype(np.float32))
    every, labels = Windows(table, np.arange(4900), 8, (), None), np.arange(4900) % 2

    before = sketch_examples(every, np.arange(4000), labels)
    now = sketch_examples(every, np.arange(first, last), labels ^ relabelled)

    assert has_changed(before, now, 5) == changed
