"""From a job to a plan."""

import json
from collections.abc import Sequence
from typing import Literal

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import numpy_helper

from covey.algorithms import algorithm_of
from covey.compiler.architecture import load_network
from covey.compiler.cut import cut_plan
from covey.compiler.fine_tuning import Pretrained
from covey.compiler.head import find_front_end, find_head, frozen_patterns
from covey.compiler.imported import ImportedNetwork
from covey.compiler.trunk import load_trunk
from covey.errors import InputError
from covey.graph.export import export_graph, export_header
from covey.graph.objective import Network, Objective
from covey.graph.selection import Selection, select
from covey.graph.step import build_step
from covey.graph.tensor import BATCH, Tensor, placeholder, rewrite, weights_of
from covey.graph.training_mode import for_inference, require_spread
from covey.graph.verification import step_fault
from covey.job import Job
from covey.job.section import in_full
from covey.job.traits import Trait
from covey.plan import Plan, TensorSpec
from covey.plan.features import FEATURES
from covey.plan.patterns import personal_names
from covey.plan.seeding import uniform
from covey.plan.trunk import TRUNK
from covey.predictor import SETTINGS
from covey.profile import Profile, Summary, profile_of
from covey.revision import encode_data, id_of, pack_trunk
from covey.tasks import task_of
from covey.tasks.task import ModelParts


def compile_plan(job: Job, profile: Profile, seed: int) -> tuple[Plan, np.ndarray]:
    """The plan and the first flat weights. The same arguments give the same bytes."""
    network = load_network(job)
    compiled = assemble(job, profile, build_objective(job, profile, network), seed, labelled=False)
    zeros, targets = (0.0,) * len(profile.mean), len(profile.target_mean)
    plain = replace(profile, mean=zeros, scale=(1.0,) * len(zeros))
    plain = replace(plain, target_mean=(0.0,) * targets, target_scale=(1.0,) * targets)
    _check_network(job, network, plain)
    return compiled


def assemble(
    job: Job, profile: Profile, objective: Objective, seed: int, labelled: bool = True
) -> tuple[Plan, np.ndarray]:
    """If `labelled`, the step's nodes are named by layer, as the release's always are."""
    chosen = _choose(job, objective)
    flat = [*chosen.trained, *chosen.statistics]
    values = _first_values([*flat, *chosen.frozen], seed)

    loss, inputs, outputs = objective.loss, list(objective.inputs), dict(objective.outputs)
    # Clustering has an output of this name already.
    head, features = find_head(loss) or (
        None,
        None if FEATURES in outputs else find_front_end(loss),
    )
    fixed = features is not None and not {*weights_of([features])} & {*flat}
    if features:
        outputs[FEATURES] = features
        if fixed:
            inputs.append(given := placeholder(FEATURES, features.shape))
            [loss] = rewrite([loss], lambda node, _: given if node.outputs == (features,) else None)
    graph = build_step(loss, chosen.trained, chosen.statistics, job.optimiser)
    step = export_graph("step", [*inputs, *graph.inputs], graph.outputs, labelled)
    released = dict(zip(outputs, for_inference(list(outputs.values())), strict=True))
    release = export_graph("model", inputs[: objective.released_inputs], released)
    del release.output[len(objective.outputs) :]  # The features keep their name inside.
    header, oldest = export_header([objective.loss])
    shared = [numpy_helper.from_array(values[x], x.node["name"]) for x in chosen.frozen]
    plan = Plan(
        tensors=(
            *(_spec(x, "trained") for x in chosen.trained),
            *(_spec(x, "statistic") for x in chosen.statistics),
        ),
        seed=seed % 2**64 if all("spread" in x.node.attributes for x in flat) else None,
        min_onnxruntime=oldest,
        header=header.SerializeToString(),
        step=step.SerializeToString(),
        release=release.SerializeToString(),
        frozen=onnx.GraphProto(initializer=shared).SerializeToString(),
        metadata=_metadata(job, profile)
        | objective.metadata
        | {"covey.data": encode_data(job.data)},
        head=head,
        front_end=fixed,
    )
    return plan, np.concatenate([values[x].ravel() for x in flat])


def split_plan(job: Job, profile: Profile, plan: Plan) -> tuple[Plan, Plan]:
    """The front and the whole of a model that has that ordinary plan."""
    objective = build_objective(job, profile, load_network(job))
    return cut_plan(job, objective, _choose(job, objective), plan)


def with_file_classes(job: Job, profile: Profile) -> Profile:
    """The profile to compile from: an ONNX file that names its classes fixes their order."""
    network = load_network(job) if profile.classes and job.model.is_imported else None
    return network.with_own_classes(profile) if isinstance(network, ImportedNetwork) else profile


def check_architecture(job: Job, *, ask: bool = True) -> None:
    """Raise `InputError` for whatever can be found wrong before any device has reported."""
    network = load_network(job, ask=ask)
    _check_network(job, network, profile := stand_in_profile(job, network))
    if Trait.ACTIVATIONS in algorithm_of(job).gives:
        job = replace(job, model=replace(job.model, class_weights="equal"))
        split_plan(
            job, profile, assemble(job, profile, build_objective(job, profile, network), 0)[0]
        )


def _check_network(job: Job, network: Network, profile: Profile) -> None:
    """The profile must be in the units of made-up readings: a mean of 0, and a scale of 1."""
    job = replace(job, model=replace(job.model, class_weights="equal"))
    objective = build_objective(job, profile, network)
    find_head(objective.loss)
    if fault := training_fault(job, objective, _choose(job, objective)):
        raise InputError(
            f"{job.model.architecture} can't be trained as it would be released: {fault}",
            "Freeze its layers from the first on (model.freeze) until `covey check` passes, or "
            "write the last one that you froze with other operators.",
        )


def training_fault(job: Job, objective: Objective, chosen: Selection) -> str | None:
    """How a step departs from the user's own model, if it does. The zoo's are tested already."""
    if not (job.model.architecture or "").lower().endswith((".py", ".onnx")):
        return None
    weights = [*chosen.trained, *chosen.statistics, *chosen.frozen]
    return step_fault(objective, chosen, _first_values(weights, seed=0))


def _choose(job: Job, objective: Objective) -> Selection:
    chosen = select(objective.loss, frozen_patterns(job, objective.loss))
    chosen.require_trainable(job.model.architecture or "the model")
    require_spread(objective.loss, chosen.statistics, job.optimiser.batch_size)
    if job.personal.layers:
        personal_names([x.node["name"] for x in (*chosen.trained, *chosen.statistics)], job)
    return chosen


def _first_values(weights: Sequence[Tensor], seed: int) -> dict[Tensor, np.ndarray]:
    values, start = {}, 0
    for x in weights:
        if "value" in x.node.attributes:
            values[x] = x.node["value"]
        else:
            drawn = uniform(seed, start, x.size, x.node["centre"], x.node["spread"])
            values[x] = drawn.reshape(x.shape)
        start += x.size
    return values


def _spec(x: Tensor, role: Literal["trained", "statistic"]) -> TensorSpec:
    given = x.node.attributes
    return TensorSpec(
        given["name"], x.shape, role, given.get("centre", 0.0), given.get("spread", 0.0)
    )


def _metadata(job: Job, profile: Profile) -> dict[str, str]:
    metadata = {
        "covey.channels": json.dumps(job.data.channels),
        "covey.classes": json.dumps(profile.classes),
        "covey.window": str(job.data.window),
        "covey.task": job.model.task,
    }
    sections = {name: getattr(job, name) for name in (task_of(job).used_section, "events") if name}
    if stated := {k: in_full(each) for k, each in sections.items() if each != type(each)()}:
        metadata[SETTINGS] = json.dumps(stated, separators=(",", ":"))
    metadata |= {"covey.rate": str(job.data.rate)} if job.data.rate else {}
    metadata |= {TRUNK: id_of(pack_trunk(load_trunk(job))).hex()} if job.model.backbone else {}
    return metadata | ({"covey.target": job.data.target} if job.data.target else {})


def _windows(job: Job) -> Tensor:
    if job.model.backbone:
        return placeholder("windows", [BATCH, load_trunk(job).features, 1])
    return placeholder("windows", [BATCH, job.data.window, len(job.data.channels)])


def build_objective(job: Job, profile: Profile, network: Network) -> Objective:
    """The architecture, with the task's head and loss around it."""
    if job.model.start:
        profile = Pretrained.read(job).units(profile)
    if isinstance(network, ImportedNetwork):
        return task_of(job).objective(network.parts(job, profile, _windows(job)))
    return task_of(job).objective(ModelParts(job, profile, network, _windows(job)))


def stand_in_profile(job: Job, network: Network) -> Profile:
    """For checks before any device has reported. It has as many classes as the network gives."""
    task, channels, classes = task_of(job), len(job.data.channels), 0
    if Trait.CLASSES in task.gives:
        plain = Profile((0.0,) * channels, (1.0,) * channels)
        y = network(ModelParts(job, plain, network, _windows(job)).normalised, 2)
        classes = max(y.size // BATCH, 2)
    targets = len(task.numeric_targets(job.data))
    names = {str(index): 1 for index in range(classes)}
    moments = (0.0,) * channels, (1.0,) * channels
    return profile_of(Summary(0, 0, *moments, names, (0.0,) * targets, (1.0,) * targets))
