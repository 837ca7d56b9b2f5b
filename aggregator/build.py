"""Carries out the `Compile` effect, for the server and the simulator alike."""

from aggregator.jobs.profiling import Compile, Compiled
from covey.compiler.plan import compile_plan
from covey.errors import InputError
from covey.revision import pack_revision


def build(effect: Compile) -> Compiled:
    job = effect.job
    plan, weights = compile_plan(job, effect.profile, job.train.seed)
    running = not plan.head and any(tensor.role == "statistic" for tensor in plan.tensors)
    if job.privacy.epsilon and running:
        raise InputError(
            "the model has running statistics, which the noise of privacy.epsilon would ruin",
            "Use layer normalisation in place of batch normalisation.",
        )
    return Compiled(pack_revision(plan, effect.profile), weights)
