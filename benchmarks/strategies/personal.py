"""Each subject's first session trains and chooses, and its later sessions are only scored.

The scored subjects either train with the fleet, or join when its job is done. The figures are the
errors on all their later windows: of the release, and of what each one's device then serves.
"""

from collections.abc import Iterator

from aggregator.core import Edited
from benchmarks.strategies.harness import Harness, ResultRow, VirtualFleet, hapt_job, shown
from covey.datasets import open_dataset
from covey.evaluation import evaluate_each
from covey.predictor import Predictor

SETTINGS = ['personal.layers=["*"]', 'personal.layers=["head"]']


def later_errors(harness: Harness, seed: int, took_part: bool) -> list[float]:
    """Of the release, then for each of the settings."""
    others, scored = harness.logs(seed)
    job = hapt_job(seed, len(others) + took_part * len(scored))
    sessions = {each.name: sorted(each.iterdir()) for each in others + scored}
    first = {name: open_dataset(logs[0], job) for name, logs in sessions.items()}
    later = [
        (each.name, open_dataset(log, job, held_out=0).train)
        for each in scored
        for log in sessions[each.name][1:]
    ]
    late = [] if took_part else [each.name for each in scored]
    fleet = VirtualFleet(job, {name: d for name, d in first.items() if name not in late}).finish()
    for name in late:
        fleet.join(name, first[name], fleet.aggregator.token())
    for each in others:  # Their personal models would cost time, and are not scored.
        fleet.hosts[each.name].subscribe(None)
        fleet.hosts[each.name].feed = lambda event: None
    errors = []
    for settings in [[], *([each] for each in SETTINGS)]:
        fleet.aggregator.feed(Edited(hapt_job(seed, job.train.min_devices, *settings)))
        fleet.world.run(lambda: False, 60)
        pairs = [(Predictor(fleet.hosts[name].model), windows) for name, windows in later]
        errors.append(1 - evaluate_each(job, pairs)["accuracy"])
    return errors


def EXPERIMENT(harness: Harness) -> Iterator[ResultRow]:
    for took_part, who in ((True, "wearers who trained"), (False, "wearers who joined later")):
        release, *personal = zip(*harness.each_seed(later_errors, took_part), strict=True)
        yield ResultRow(f"Errors in a later session: {who}", "the release", release)
        for setting, errors in zip(SETTINGS, personal, strict=True):
            yield ResultRow("", shown([setting]), errors)
