"""What `covey check` says of a model: its tensors, its obstacles and the memory it will take."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from covey.algorithms import algorithm_of
from covey.compiler.architecture import load_network
from covey.compiler.cut import cut_plan
from covey.compiler.head import frozen_patterns
from covey.compiler.memory import step_memory
from covey.compiler.plan import assemble, build_objective, stand_in_profile, training_fault
from covey.graph.importer.finished import FinishedModel
from covey.graph.importer.interface import ModelFile
from covey.graph.importer.obstacles import Obstacle, Unrunnable
from covey.graph.objective import Network
from covey.graph.selection import select
from covey.graph.tensor import BATCH, placeholder, walk, weights_of
from covey.job import Job
from covey.job.traits import Trait
from covey.job_file import parse_job
from covey.plan import Plan
from covey.plan.halves import Cut, cut_of
from covey.profile import Profile


class TensorRow(msgspec.Struct, frozen=True):
    """One of a model's weights. Its role is "trained", "statistic" or "frozen"."""

    name: str
    shape: tuple[int, ...]
    role: str


class Unsupported(msgspec.Struct, frozen=True):
    """A node that no gradient can pass through."""

    node: str
    operator: str
    reason: str
    blocks: bool
    """False if nothing below it is trained."""


class CheckReport(msgspec.Struct, frozen=True):
    """The result of `covey check`, as `--json` prints it."""

    trainable: bool
    unsupported: list[Unsupported]
    parameters: int = 0
    """Trained weights."""
    frozen: int = 0
    tensors: list[TensorRow] = []
    must_freeze: list[str] = []
    batch_size: int | None = None
    memory_bytes: int | None = None
    """Of one step, beyond what onnxruntime itself takes."""
    min_onnxruntime: str | None = None
    fault: str | None = None
    """How a step of training departs from the model as onnxruntime runs it, if it does. Or
    what kind of file it is, if that kind can only be served."""
    split: Cut | None = None


def examine_job(job: Job) -> tuple[CheckReport, Plan | None]:
    try:
        network = load_network(job, ask=True)
    except FinishedModel as error:
        return _finished(error), None
    return examine(job, stand_in_profile(job, network), network)


def examine_file(path: Path, settings: Sequence[str]) -> tuple[CheckReport, Plan | None]:
    """Check a file that has no job. It is taken to be a regression with its own outputs."""
    try:
        file = ModelFile(path)
        rows, channels = file.likely_window()
        network = file.fit(rows, channels)
    except FinishedModel as error:
        return _finished(error), None
    except Unrunnable as error:
        return CheckReport(False, [_unsupported(each, True) for each in error.obstacles]), None
    model = {"task": "regress", "architecture": str(path), "normalise": False}
    job = parse_job(
        {"name": "check", "data": {"channels": ["x"], "target": "y"}, "model": model}, settings
    )
    job = replace(job, data=replace(job.data, channels=("x",) * channels, window=rows))
    outputs = network(placeholder("windows", [BATCH, rows, channels]), 0).size // BATCH
    profile = replace(
        stand_in_profile(job, network), target_mean=(0.0,) * outputs, target_scale=(1.0,) * outputs
    )
    return examine(job, profile, network)


def examine(job: Job, profile: Profile, network: Network) -> tuple[CheckReport, Plan | None]:
    job = replace(job, model=replace(job.model, class_weights="equal"))
    objective = build_objective(job, profile, network)
    chosen = select(objective.loss, frozen_patterns(job, objective.loss))
    noted = [n["_obstacle"] for n in walk([objective.loss]) if "_obstacle" in n.attributes]
    roles = dict.fromkeys(chosen.trained, "trained") | dict.fromkeys(chosen.statistics, "statistic")
    report = CheckReport(
        trainable=bool(chosen.trained) and not chosen.obstacles,
        unsupported=[_unsupported(each, each in chosen.obstacles) for each in noted],
        parameters=sum(x.size for x in chosen.trained),
        frozen=sum(x.size for x in chosen.frozen),
        tensors=[
            TensorRow(x.node["name"], x.shape, roles.get(x, "frozen"))
            for x in weights_of([objective.loss])
        ],
        must_freeze=[x.node["name"] for x in chosen.blocked],
    )
    if not report.trainable:
        return report, None
    plan, _ = assemble(job, profile, objective, seed=0)
    if fault := training_fault(job, objective, chosen):
        return replace(report, trainable=False, fault=fault), None
    if Trait.ACTIVATIONS in algorithm_of(job).gives:
        report = replace(report, split=cut_of(cut_plan(job, objective, chosen, plan)[0]))
    batch = job.optimiser.batch_size or 32
    memory = step_memory(job, objective.loss, chosen, batch)
    return replace(
        report, batch_size=batch, memory_bytes=memory, min_onnxruntime=plan.min_onnxruntime
    ), plan


def memory_needed(job: Job, profile: Profile, network: Network) -> int:
    objective = build_objective(job, profile, network)
    chosen = select(objective.loss, frozen_patterns(job, objective.loss))
    return step_memory(job, objective.loss, chosen, job.optimiser.batch_size or 32)


def _finished(error: FinishedModel) -> CheckReport:
    unsupported = [_unsupported(each, True) for each in error.obstacles]
    return CheckReport(False, unsupported, fault=error.one_line.rstrip("."))


def _unsupported(obstacle: Obstacle, blocks: bool) -> Unsupported:
    return Unsupported(obstacle.node, obstacle.operator, obstacle.reason, blocks)
