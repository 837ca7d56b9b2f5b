"""Runs each approach on 1, 3 and 5 of a fleet's devices, and on all of them."""

import pickle
import random
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from covey import children
from covey.data import Windows
from covey.job import Job
from simulations.engine.pools import Pool
from simulations.fleet.scenario import Conditions, Group, Scenario
from simulations.fleet.splits import Division, Split
from simulations.report.records import Comparison
from simulations.studies import approaches
from simulations.studies.approaches import APPROACHES
from simulations.studies.luggage import Luggage

SIZES = 1, 3, 5
Shared = tuple[Luggage, Division, Scenario, list[Windows]]


def compare(
    job: Job,
    fleet: Division,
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
    shared = pool.share((Luggage.of(job), fleet, scenario, test))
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


def _narrowed(
    fleet: Division, scenario: Scenario, members: Sequence[int], seed: int
) -> tuple[Division, Scenario]:
    """A few of the devices, each with the data and the conditions that it has in the whole."""
    conditions, keys = scenario.assign(fleet.names, seed), Conditions.__struct_fields__
    groups = [
        Group(devices=(fleet.names[i],), **{key: getattr(conditions[i], key) for key in keys})
        for i in members
    ]
    few = Division([fleet.source(index) for index in members], Split(), seed)
    return few, Scenario(groups=tuple(groups))


def _in_a_fresh_process(
    shared: Shared, name: str, members: Sequence[int] | None, seed: int
) -> Comparison:
    luggage, fleet, scenario, test = shared
    if members:
        fleet, scenario = _narrowed(fleet, scenario, members, seed)
    with tempfile.TemporaryDirectory(prefix="covey-") as folder:
        parcel, log = Path(folder, "parcel"), Path(folder, "log")
        parcel.write_bytes(pickle.dumps((name, luggage, fleet, scenario, test)))
        command = [sys.executable, "-P", "-m", approaches.__name__, str(parcel)]
        if children.spawn(command, log, {"OPENBLAS_NUM_THREADS": "1"}).wait():
            why = children.last_words(log, 1) or "it was killed, most likely for lack of memory"
            return Comparison(name, len(fleet.names), note=why)
        row: Comparison = pickle.loads(parcel.read_bytes())
        return row
