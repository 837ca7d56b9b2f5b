"""Runs each approach on 1, 3 and 5 of a fleet's devices, and on all of them."""

import pickle
import random
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from covey import children
from covey.data import Windows
from covey.job import Job
from simulations.engine.pools import Pool
from simulations.fleet.scenario import Conditions, Group, Scenario
from simulations.fleet.splits import Partition, Split
from simulations.job_source import JobBundle
from simulations.report.records import Comparison
from simulations.studies import approaches
from simulations.studies.approaches import APPROACHES, BundledInputs

SIZES = 1, 3, 5


def compare(
    job: Job,
    fleet: Partition,
    scenario: Scenario,
    test: list[Windows],
    pool: Pool,
    on_compared: Callable[[int, int], None],
) -> list[Comparison]:
    count = len(fleet.names)
    drawn = random.Random(f"{job.train.seed} compare").sample(range(count), min(count, 100))
    sources = {index: fleet.source(index) for index in drawn}
    sound = [i for i, each in sources.items() if not each.error and len(each.sets["train"])]
    groups = [sorted(sound[:size]) for size in SIZES if size < count and size <= len(sound)]
    shared = pool.share(BundledInputs(JobBundle.of(job), fleet, scenario, test))
    # The longest go first, so that no worker is left with one at the end.
    tasks = [
        (shared, name, each, job.train.seed)
        for each in [None, *groups[::-1]]
        for name in APPROACHES
    ]
    on_compared(0, len(tasks))
    rows = []
    for _, row in pool.each(_in_a_fresh_process, tasks):
        rows.append(row)
        on_compared(len(rows), len(tasks))
    return sorted(rows, key=lambda row: (row.devices, list(APPROACHES).index(row.approach)))


def _narrowed(inputs: BundledInputs, members: Sequence[int], seed: int) -> BundledInputs:
    """A few of the devices, each with the data and the conditions that it has in the whole."""
    fleet = inputs.fleet
    conditions, keys = inputs.scenario.assign(fleet.names, seed), Conditions.__struct_fields__
    groups = [
        Group(devices=(fleet.names[i],), **{key: getattr(conditions[i], key) for key in keys})
        for i in members
    ]
    few = Partition([fleet.source(index) for index in members], Split(), seed)
    return replace(inputs, fleet=few, scenario=Scenario(groups=tuple(groups)))


def _in_a_fresh_process(
    shared: BundledInputs, name: str, members: Sequence[int] | None, seed: int
) -> Comparison:
    inputs = _narrowed(shared, members, seed) if members else shared
    with tempfile.TemporaryDirectory(prefix="covey-") as folder:
        path, log = Path(folder, "inputs"), Path(folder, "log")
        path.write_bytes(pickle.dumps(inputs))
        command = [sys.executable, "-P", "-m", approaches.__name__, name, str(path)]
        if children.spawn(command, log, {"OPENBLAS_NUM_THREADS": "1"}).wait():
            why = children.last_words(log, 1) or "it was killed, most likely for lack of memory"
            return Comparison(name, len(inputs.fleet.names), note=why)
        row: Comparison = pickle.loads(path.read_bytes())
        return row
