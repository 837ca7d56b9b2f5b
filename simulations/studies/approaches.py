"""Five ways to get a model from the same devices' data, each with what it costs.

`python -m` on this module runs one of them, so that its CPU and memory are its own.
"""

import math
import pickle
import resource
import statistics
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from aggregator.jobs.profiling import checked_profile
from aggregator.monitoring.status import read_status
from covey.data import Windows
from covey.errors import CoveyError
from covey.evaluation import evaluate
from covey.job import Job
from covey.plan import Plan, Trainer
from covey.predictor import Predictor
from covey.profile import pool
from covey.queries.picks import choose, record_type
from covey.tasks.task import Metrics
from covey.wire import cost
from covey.wire.chunks import CHUNK_BYTES
from covey.wire.envelope import Signer, sealed_size
from covey.wire.messages import Chunk
from covey.wire.topics import Lane, address_of, fleet_of, topic
from edge_agent.jobs.runtime import Runtime
from simulations.engine.run import running
from simulations.fleet.corpus import DataSource, FixedDataset, joined
from simulations.fleet.distortions import mislabelled
from simulations.fleet.scenario import Scenario
from simulations.fleet.splits import Partition, Split
from simulations.job_source import JobBundle
from simulations.report.measures import final_model
from simulations.report.records import Comparison
from simulations.studies import recipes

_SELECTED_SHARE = 0.1
_MOST_ALONE = 25
_SEEDS = 3


@dataclass(frozen=True)
class ApproachInputs:
    """The job, the devices and the test windows that every approach is given."""

    job: Job
    fleet: Partition
    scenario: Scenario
    test: list[Windows]

    def sources(self) -> Iterator[DataSource]:
        """Each sound device's windows. One with wrong labels has them in the cloud too."""
        conditions = self.scenario.assign(self.fleet.names, self.job.train.seed)
        for index, own in enumerate(conditions):
            source = self.fleet.source(index)
            if source.error is None and len(source.sets["train"]):
                sets = {key: source.sets[key] for key in ("train", "held_out")}
                if own.fault == "flip_labels":
                    sets = {key: mislabelled(w, self.fleet.classes) for key, w in sets.items()}
                yield DataSource(source.name, sets)


@dataclass(frozen=True)
class BundledInputs:
    """`ApproachInputs`, as they are sent to another process or machine."""

    bundle: JobBundle
    fleet: Partition
    scenario: Scenario
    test: list[Windows]


@dataclass
class _Costs:
    models: list[bytes] = field(default_factory=list)
    device_seconds: float = 0.0
    """Of one device, on average."""
    cloud_seconds: float = 0.0
    network: int = 0
    windows_per_second: float = 0.0
    held_out_loss: float = math.inf

    @property
    def seconds(self) -> float:
        """All the CPU time of a run with one device."""
        return self.cloud_seconds + self.device_seconds


class _Counting(Runtime):
    """Stands in for the trainer that it gives out, and counts the windows that it trains on."""

    samples = 0

    def trainer(self, plan: Plan) -> Any:
        self._trainer: Trainer = super().trainer(plan)
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_trainer"), name)

    def train(self, weights: np.ndarray, batches: Iterable[Any], *rest: Any, **named: Any) -> Any:
        def counted() -> Iterator[Any]:
            for batch in batches:
                self.samples += len(batch[0])
                yield batch

        return self._trainer.train(weights, counted(), *rest, **named)

    def features(self, weights: np.ndarray) -> Any:
        def counted(windows: np.ndarray) -> np.ndarray:
            self.samples += len(windows)
            return extract(windows)

        extract = self._trainer.features(weights)
        return counted


def _federate(job: Job, fleet: Partition, scenario: Scenario | None = None) -> _Costs:
    began, runtime = time.thread_time(), _Counting()
    with running(job, fleet, scenario, runtime=runtime, shortcuts=False) as run:
        run.finish()
    cloud, count = run.aggregator.cpu_seconds, len(fleet.names)
    devices = time.thread_time() - began - cloud
    status = read_status(run.aggregator.records, running=False)
    return _Costs(
        [final_model(run.aggregator.records, status)],
        devices / count,
        cloud,
        status.traffic.up + status.traffic.down,
        runtime.samples / (cloud + devices / min(count, job.train.devices_per_round)),
        recipes.held_out_loss(run.aggregator.records),
    )


def _in_one_place(job: Job, source: DataSource, devices: int) -> _Costs:
    """The costs are those of the run that is kept."""

    def train(recipe: Job) -> tuple[_Costs, float]:
        costs = _federate(recipe, Partition([source], Split(), 0))
        return costs, costs.held_out_loss

    return recipes.until_level(recipes.in_one_place(job, devices), train)


def _federated(mode: str, inputs: ApproachInputs) -> _Costs:
    job = recipes.federated(inputs.job, mode, len(inputs.fleet.names))
    return _federate(job, inputs.fleet, inputs.scenario)


def _alone(inputs: ApproachInputs) -> _Costs:
    sources = list(inputs.sources())
    sample = sources[:: math.ceil(len(sources) / _MOST_ALONE)]
    runs = [_in_one_place(inputs.job, each, 1) for each in sample]
    return _Costs(
        [costs.models[0] for costs in runs],
        device_seconds=statistics.mean(costs.seconds for costs in runs),
        windows_per_second=len(sources) * statistics.mean(c.windows_per_second for c in runs),
    )


def _on_the_wire(content: bytes) -> int:
    """The bytes that it takes if deflated, then sent as Covey sends any large object."""
    signer, packed = Signer(bytes(32)), zlib.compress(content)
    name = topic(fleet_of(signer.public), address_of(signer.public), Lane.UP)
    chunks = (
        Chunk(bytes(8), index, packed[at : at + CHUNK_BYTES])
        for index, at in enumerate(range(0, len(packed), CHUNK_BYTES))
    )
    sizes = (cost.publish_bytes(name, sealed_size(each)) for each in chunks)
    return sum(size + cost.PUBACK_BYTES for size in sizes)


def _upload_bytes(source: DataSource) -> int:
    """The traffic for each row once, however many windows it is in, and for each target."""
    parts = [block for each in source.sets.values() for block in each.row_blocks(1 << 16)]
    parts += [each.targets for each in source.sets.values() if each.targets is not None]
    return _on_the_wire(b"".join(each.tobytes() for each in parts))


def _selected(job: Job, sources: list[DataSource]) -> Iterator[DataSource]:
    """Each device's most novel windows, by the agent's own choice of what to upload."""
    profile = checked_profile(pool([FixedDataset(each, job).summary() for each in sources]), job)
    for index, source in enumerate(sources):
        random = np.random.default_rng([job.train.seed, index])
        share = job.upload.bytes / record_type(job.data).itemsize / len(source.sets["train"])
        sets = {}
        for key, part in source.sets.items():
            count = max(1, int((share or _SELECTED_SHARE) * len(part)))
            picks = choose(part, np.zeros(0), count, profile, None, random) if len(part) else []
            sets[key] = part.subset(np.array(sorted(picks), np.int64))
        yield DataSource(source.name, sets)


def _in_the_cloud(selective: bool, inputs: ApproachInputs) -> _Costs:
    job, sources, began = inputs.job, list(inputs.sources()), time.thread_time()
    sources = list(_selected(job, sources)) if selective else sources
    uploaded = sum(map(_upload_bytes, sources))
    device_seconds = (time.thread_time() - began) / len(sources)
    costs = _in_one_place(job, joined("cloud", sources), len(sources))
    network = uploaded + len(sources) * _on_the_wire(costs.models[0])
    return replace(
        costs, device_seconds=device_seconds, cloud_seconds=costs.seconds, network=network
    )


APPROACHES: dict[str, Callable[[ApproachInputs], _Costs]] = {
    "all raw data to the cloud": partial(_in_the_cloud, False),
    "selected data to the cloud": partial(_in_the_cloud, True),
    "each device alone": _alone,
    "federated, sync": partial(_federated, "sync"),
    "federated, async": partial(_federated, "async"),
}


def _peak_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss starts from the parent's.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def _scores(costs: _Costs, inputs: ApproachInputs) -> Metrics:
    scores = [evaluate(Predictor(each), inputs.job, *inputs.test) for each in costs.models]
    return _across(scores, np.mean)


def _across(scores: list[Metrics], statistic: Callable[[list[float]], Any]) -> Metrics:
    return {key: float(statistic([x.get(key, math.nan) for x in scores])) for key in scores[0]}


def measure(approach: str, inputs: ApproachInputs) -> Comparison:
    """Scores are means over the seeds, and costs are the first seed's."""
    job, devices = inputs.job, len(inputs.fleet.names)
    seeds = range(job.train.seed, job.train.seed + (_SEEDS if recipes.takes_steps(job) else 1))
    jobs = [structs.replace(job, train=structs.replace(job.train, seed=each)) for each in seeds[1:]]
    try:
        costs, memory = APPROACHES[approach](inputs), _peak_bytes()
        others = (APPROACHES[approach](replace(inputs, job=each)) for each in jobs)
        scores = [_scores(each, inputs) for each in (costs, *others)]
    except CoveyError as error:
        return Comparison(approach, devices, note=error.one_line)
    return Comparison(
        approach,
        devices,
        _across(scores, np.mean),
        costs.device_seconds,
        costs.cloud_seconds,
        memory,
        costs.network,
        costs.windows_per_second,
        seeds=len(seeds),
        spreads=_across(scores, partial(np.std, ddof=1)) if jobs else {},
    )


if __name__ == "__main__":
    approach, path = sys.argv[1], Path(sys.argv[2])  # The result replaces the inputs in this file.
    given: BundledInputs = pickle.loads(path.read_bytes())
    with given.bundle.opened() as job:
        row = measure(approach, ApproachInputs(job, given.fleet, given.scenario, given.test))
    path.write_bytes(pickle.dumps(row))
