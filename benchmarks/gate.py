"""How often the gate ships a candidate that is 3 points worse than the live release, or better.

    python -m benchmarks.gate --hapt DIR

Models of many kinds and sizes are trained on 10 of hapt's subjects, and the other 20 are the fleet.
A pair's true difference is on all the fleet's windows. In each seeded gate, 2 to 10 devices score
the pair on a fifth of their own, with the production code. Either they are all that answer of the
20, or they are the whole fleet. The gate asks only once here: in a fleet, it asks more if unsure.
"""

import argparse
import itertools
import warnings
from pathlib import Path

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier

from aggregator.jobs.evidence import Evidence, weigh
from aggregator.jobs.gate import judge
from benchmarks.strategies.harness import hapt_job
from covey.datasets import open_dataset
from covey.profile import Profile
from covey.tasks import task_of
from covey.wire.answers import DeviceScore, Scores
from edge_agent.jobs.scoring import Marks, spread_between

JOB, CLASSES, MODELS = hapt_job(0, 1), 6, 80
PROFILE = Profile((0,), (1,), tuple("abcdef"), (1,) * CLASSES)


def read(logs: Path) -> tuple[np.ndarray, np.ndarray]:
    """Each window's features, and its class."""
    windows = open_dataset(logs, JOB, held_out=0).train
    x = windows.take(np.arange(len(windows)))
    bands = np.abs(np.fft.rfft(x, axis=1))[:, 1:33].reshape(len(x), 8, 4, -1).mean(2)
    parts = x.mean(1), x.min(1), x.max(1), np.log(x.std(1)), np.log(bands).reshape(len(x), -1)
    return np.hstack(parts), windows.targets


def marks_of_a_model(seed: int, train: list, fleet: list) -> list[Marks]:
    random = np.random.default_rng(seed)
    model = [
        LogisticRegression(C=10 ** random.uniform(-2, 1)),
        ExtraTreesClassifier(30, random_state=seed),
        MLPClassifier(32, max_iter=60, random_state=seed),
        KNeighborsClassifier(15),
    ][seed % 4]
    subjects = random.choice(len(train), random.integers(3, len(train) + 1), replace=False)
    x, y = map(np.concatenate, zip(*(train[each] for each in subjects), strict=True))
    used = random.random(x.shape[1]) < random.uniform(0.5, 1)
    mean, scale, task = x.mean(0), x.std(0), task_of(JOB)
    model.fit(((x - mean) / scale)[:, used], y)
    outputs = [model.predict_proba(((x - mean) / scale)[:, used]) for x, _ in fleet]
    return [
        Marks(task.bounded_loss(each, y, PROFILE), each.argmax(1), y)
        for each, (_, y) in zip(outputs, fleet, strict=True)
    ]


def score(new: Marks, old: Marks, random: np.random.Generator) -> DeviceScore:
    """On one stretch of each class's windows."""
    stretches = []
    for label in range(CLASSES):
        places = np.flatnonzero(new.truth == label)
        start = random.integers(len(places) - len(places) // 5)
        stretches.append(places[start : start + len(places) // 5])
    at = np.sort(np.concatenate(stretches))
    new, old = (Marks(each.losses[at], each.said[at], each.truth[at]) for each in (new, old))
    counts, spread = tuple(map(len, stretches)), spread_between(new, old, JOB.data.overlap)
    scores = Scores(1, counts, len(at), new.tally(CLASSES), old.tally(CLASSES), spread=spread)
    return DeviceScore({}, scores)


def shipped(models: list[list[Marks]], points: int, whole: bool, gates: int) -> np.ndarray:
    """The share of gates that ship, with the evidence weighed and without."""
    hits = np.array([[(x.said == x.truth).sum() for x in each] for each in models])
    windows, verdicts = np.array([len(each.truth) for each in models[0]]), []
    for seed in range(gates):
        random = np.random.default_rng(seed)
        devices = random.choice(len(windows), 2 + seed % 9, replace=False)
        fleet = devices if whole else np.arange(len(windows))
        accuracy = 100 * hits[:, fleet].sum(1) / windows[fleet].sum()
        pairs = np.argwhere(abs(accuracy[:, None] - accuracy - points) < 0.2)
        new, old = (models[each] for each in random.choice(pairs))
        scores = [score(new[each], old[each], random) for each in devices]
        kinds = weigh(scores, len(devices), len(fleet)), Evidence(len(devices), len(fleet), 0)
        verdicts.append([not judge(scores, JOB, PROFILE, evidence) for evidence in kinds])
    return np.mean(verdicts, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hapt", type=Path, required=True)
    parser.add_argument("--gates", type=int, default=1000)
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # Some of the models are meant to be half trained.
    subjects = [read(each) for each in sorted(args.hapt.glob("*/user*"), key=lambda x: x.name)]
    train, fleet = subjects[::3], [each for at, each in enumerate(subjects) if at % 3]
    models = [marks_of_a_model(seed, train, fleet) for seed in range(MODELS)]
    print("| Scorers | Candidate | Ships | Without the evidence |\n|---|---|---|---|")
    for whole, points in itertools.product((False, True), (-3, 3)):
        ours, plain = shipped(models, points, whole, args.gates)
        who = "the whole fleet" if whole else "some of 20"
        print(f"| {who} | {points:+} points | {ours:.1%} | {plain:.1%} |", flush=True)


if __name__ == "__main__":
    main()
