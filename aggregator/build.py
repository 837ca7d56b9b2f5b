"""Carries out the `Compile` effect, for the server and the simulator alike."""

from msgspec.structs import replace

from aggregator.jobs.revising import Compile, Compiled, NotCompiled
from aggregator.jobs.settings import graph_keys
from covey.algorithms import algorithm_of
from covey.compiler.plan import compile_plan, split_plan, with_file_classes
from covey.compiler.trunk import load_trunk
from covey.compiler.warm_start import warm_start
from covey.errors import CoveyError, InputError
from covey.job.traits import Trait
from covey.plan.halves import WHOLE
from covey.revision import Revision, id_of, pack_revision, pack_trunk


def build(effect: Compile) -> Compiled:
    job, last, carried = effect.job, effect.last, 0.0
    # With no edit, it is compiled for a new class, and must fail if the file has no room for that.
    edited = last is None or graph_keys(last.job, job)
    profile = with_file_classes(job, effect.profile) if edited else effect.profile
    plan, weights = compile_plan(job, profile, job.train.seed)
    running = not plan.head and any(tensor.role == "statistic" for tensor in plan.tensors)
    if job.privacy.epsilon and running:
        raise InputError(
            "the model has running statistics, which the noise of privacy.epsilon would ruin",
            "Use layer normalisation in place of batch normalisation.",
        )
    files = [(each.architecture, each.start) for each in (job.model, (last or effect).job.model)]
    # A new file that has weights of its own is meant to be started from.
    revision = Revision.of(plan, profile)
    alike = last and last.revision.trunk_id == revision.trunk_id
    if last and alike and (plan.seed is not None or files[0] == files[1]):
        start = warm_start(last.revision, last.weights, revision, weights)
        plan, weights, carried = start.plan, start.weights, start.share
    trunk = pack_trunk(load_trunk(job)) if job.model.backbone else b""
    whole = b""
    if Trait.ACTIVATIONS in algorithm_of(job).gives:
        plan, rest = split_plan(job, profile, plan)
        whole = pack_revision(rest, profile)
        plan = replace(plan, metadata=plan.metadata | {WHOLE: id_of(whole).hex()})
    return Compiled(effect.owner, pack_revision(plan, profile), weights, carried, trunk, whole)


def try_to_build(effect: Compile, jobs: int) -> Compiled | NotCompiled:
    """An error is raised only if there is nothing else to run: no other job, and no model yet."""
    try:
        return build(effect)
    except CoveyError as error:
        if jobs == 1 and not (effect.owner or effect.last):
            raise
        return NotCompiled(effect.owner, error.one_line)
