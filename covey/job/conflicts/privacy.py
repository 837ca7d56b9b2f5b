"""The rows for keys that would break what `[privacy]` promises."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from covey.job.aggregate import Aggregate
from covey.job.conflicts import Row
from covey.job.privacy import Privacy
from covey.privacy.graph import MAX_DEGREE, graph_for

if TYPE_CHECKING:
    from covey.job.schema import Job

_MOST_ROUNDS = 100_000
_MOST_SURVEYED = 300
_MASKING_KEYS = "min_group", "corrupt", "dropouts"
_NOISE_KEYS = "delta", "clip"


def privacy_conflicts(job: "Job") -> Iterator[Row]:
    privacy = job.privacy
    if privacy == Privacy():
        return
    yield from _idle_keys(job)
    if privacy.on:
        yield from _either(job)
    if privacy.secure_aggregation:
        yield from _under_masks(job)
    if privacy.epsilon is not None:
        yield from _under_noise(job)


def _idle_keys(job: "Job") -> Iterator[Row]:
    privacy, usual = job.privacy, Privacy()
    for keys, used, switch in (
        (_MASKING_KEYS, privacy.secure_aggregation, "privacy.secure_aggregation = true"),
        (_NOISE_KEYS, privacy.epsilon, "privacy.epsilon"),
        (("classes", "normalisation"), privacy.on, "privacy.secure_aggregation or privacy.epsilon"),
    ):
        for key in keys:
            yield (
                not used and getattr(privacy, key) != getattr(usual, key),
                f"privacy.{key} is set, but does nothing without {switch}",
                "Set that too, or remove it.",
            )
    yield (
        privacy.classes and job.model.task != "classify",
        f'privacy.classes is set, but the task "{job.model.task}" has no classes',
        "Remove it.",
    )
    yield (
        set(privacy.normalisation) - {*job.data.channels, job.data.target},
        "privacy.normalisation names a column that is neither a channel nor the target",
        f"The channels are: {', '.join(job.data.channels):.300}.",
    )


def _either(job: "Job") -> Iterator[Row]:
    masks = job.privacy.secure_aggregation
    key = "privacy.secure_aggregation" if masks else "privacy.epsilon"
    yield (
        job.aggregate.rule != "mean" or job.aggregate.cap != Aggregate().cap,
        "aggregate.rule and aggregate.cap compare single updates, "
        + ("which privacy.secure_aggregation hides" if masks else f"and {key} covers only a sum"),
        "Remove them.",
    )
    yield (
        job.upload.bytes,
        f"[upload] sends raw windows, which {key} can't protect",
        "Remove that section.",
    )
    yield (
        job.aggregate.mode == "async",
        f"{key} needs each round's devices chosen beforehand, and async mode merges whoever comes",
        "Remove aggregate.mode.",
    )
    yield (
        len({*job.data.channels} - {*job.privacy.normalisation}) > _MOST_SURVEYED,
        f"{key} finds the normalisation of {_MOST_SURVEYED} channels at most",
        "Give the others' in privacy.normalisation.",
    )
    yield (
        job.cohorts.tag,
        f"a cohort's model is made from a few devices' updates, which {key} is there to hide",
        "Remove [cohorts], or run a fleet for each cohort.",
    )


def _under_masks(job: "Job") -> Iterator[Row]:
    privacy, train = job.privacy, job.train
    yield (
        math.ceil(train.devices_per_round * train.quorum - 1e-9) < privacy.min_group,
        f"a masked round needs {privacy.min_group} updates (privacy.min_group), and gets fewer",
        "Raise train.devices_per_round or train.quorum.",
    )
    yield (
        privacy.classes and job.model.class_weights == "balanced",
        'model.class_weights = "balanced" needs class counts, and with privacy.classes no device '
        "is asked for them",
        "Remove one of the two.",
    )
    yield (
        train.quorum < 1 - privacy.dropouts - 1e-9,
        "train.quorum leaves out more devices than a masked sum is built to lose",
        "Raise it, or privacy.dropouts.",
    )
    yield (
        graph_for(train.devices_per_round, privacy.corrupt, privacy.dropouts) is None,
        f"privacy.corrupt and privacy.dropouts would give a device over {MAX_DEGREE} neighbours",
        f"Lower one of them, or set train.devices_per_round to {MAX_DEGREE} or less.",
    )


def _under_noise(job: "Job") -> Iterator[Row]:
    train = job.train
    yield (
        not 0 < train.rounds <= _MOST_ROUNDS,
        "privacy.epsilon is shared out among the rounds, so they need an end",
        f"Set train.rounds, to {_MOST_ROUNDS:,} at most.",
    )
    yield (
        train.quorum < 1 or train.selection != "random",
        "privacy.epsilon is accounted for its own way of choosing devices, and of waiting for them",
        "Remove train.quorum and train.selection.",
    )
    yield (
        train.method == "ridge" or job.model.task == "cluster",
        "ridge regression and clustering are solved from sums that no bound limits, so "
        "privacy.epsilon can't cover them",
        "Train a model by steps, or use privacy.secure_aggregation alone.",
    )
    yield (
        train.method == "scaffold",
        "SCAFFOLD reads the fleet's mean update from the weights, which privacy.epsilon clips "
        "and blurs",
        "Remove train.method, or use optimiser.proximal against drift.",
    )
    yield (
        job.model.class_weights == "balanced",
        'model.class_weights = "balanced" needs class counts, which privacy.epsilon hides',
        "Give the weights by name, or set augment.balance.",
    )
