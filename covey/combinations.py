"""Refuses a job whose parts can't work together, with the reason and the fix.

The job's task, algorithm and stages declare what they give, hide and need. So do the job's other
keys, below.
"""

import itertools
from collections.abc import Iterator

from covey.algorithms import ALGORITHMS, algorithm_of, first_algorithm
from covey.errors import InputError
from covey.job import Job
from covey.job.aggregate import ROBUST_RULES, Aggregate, CohortSettings
from covey.job.privacy import Privacy
from covey.job.release import Personal, Upload
from covey.job.train import Augment
from covey.job.traits import Conflict, Need, TableRow, Trait
from covey.privacy.profiling import MOST_SURVEYED
from covey.sources import source_of
from covey.stages import stages_of
from covey.tasks import TASKS, task_of
from covey.tasks.pretrain import fixed_head


def check_combination(job: Job) -> None:
    """Raises `InputError` for the first thing that stands in the way."""
    task, algorithm, stages = task_of(job), algorithm_of(job), stages_of(job)
    rows: list[TableRow] = [source := source_of(job.data), task, algorithm, *stages]
    traits = source.gives | task.gives | algorithm.gives | Trait.EACH_ANSWER | Trait.EXACT_SUMS
    for stage in stages:
        traits &= ~stage.hides
    needing = [*rows, first_algorithm(job)]
    for need in itertools.chain(_needs(job), *(row.needs(job) for row in needing)):
        if not need.any_of & traits:
            hider = next((stage.key for stage in stages if stage.hides & need.any_of), "")
            names = {"task": job.model.task, "algorithm": algorithm.title, "stage": hider}
            raise InputError(need.reason.format(**names), need.fix)
    own = _task_keys(job), _merging(job), _devices(job), _privacy(job)
    for applies, reason, fix in itertools.chain(*(row.conflicts(job) for row in rows), *own):
        if applies:
            raise InputError(reason, fix)


def objection_to_gateways(job: Job) -> str:
    """A gateway sends a site's mean as one update, so only what is linear survives it."""
    if job.aggregate.rule != "mean":
        return (
            "a gateway can't serve this job: aggregate.rule must see each device's update, and a "
            'gateway sends their mean. Set aggregate.rule = "mean", or join the devices directly.'
        )
    if (algorithm := algorithm_of(job)).talks:
        return (
            f"a gateway can't serve this job: {algorithm.title} has messages of its own, which a "
            "gateway does not pass on. Join the devices directly."
        )
    if job.privacy != Privacy():
        return (
            "a gateway can't serve this job: [privacy] protects each device, and a gateway would "
            "read its site's updates and send them as one. Join the devices directly."
        )
    return ""


def _needs(job: Job) -> Iterator[Need]:
    """What the keys that belong to no row need."""
    model, merging = job.model, job.aggregate
    if job.release.rule in ("accuracy", "macro_f1"):
        reason = f'release.rule = "{job.release.rule}" needs classes, and the task is "{{task}}"'
        yield Need(Trait.CLASSES, reason, 'Use "loss".')
    if job.events.classes:
        reason = 'events.classes needs classes, and the task is "{task}"'
        yield Need(Trait.CLASSES, reason, "Remove it.")
    if job.upload.bytes or job.augment.rotation or model.start:
        reason = "[upload], augment.rotation and model.start are for tables of readings"
        yield Need(Trait.ROWS, reason, "Remove it.")
    if job.augment.balance:
        yield Need(
            Trait.CLASSES, 'augment.balance needs classes, and the task is "{task}"', "Remove it."
        )
    for key, is_set in (
        ("model.class_weights", model.class_weights != "equal"),
        ("privacy.classes", job.privacy.classes),
    ):
        if is_set:
            yield Need(
                Trait.CLASSES, key + ' is set, but the task "{task}" has no classes', "Remove it."
            )
    if model.class_weights == "balanced":
        yield Need(
            Trait.EXACT_SUMS,
            'model.class_weights = "balanced" needs class counts, which {stage} hides',
            "Give the weights by name, or set augment.balance.",
        )
    if model.start:
        reason = "model.start is for fine-tuning a network to classify or regress"
        yield Need(Trait.LABELS, reason, "Remove it, or change model.task.")
    if first_algorithm(job) is not algorithm_of(job):
        yield Need(
            Trait.EXACT_SUMS,
            "{stage} is shared out among rounds of one kind, and train.warm_start adds another",
            'Set train.method = "ridge", or train.warm_start = false.',
        )
    if merging.mode == "async" or merging.rule != "mean" or job.augment != Augment():
        yield Need(
            Trait.UPDATES,
            "{algorithm} is solved from plain sums of the devices' windows",
            'Remove aggregate.mode, aggregate.rule and [augment], or set train.method = "local".',
        )
    if job.personal.layers:
        yield Need(
            Trait.CLASSES | Trait.VALUES,
            'a personal model must win on known answers, and the task "{task}" has none',
            "Remove [personal].",
        )
    if job.upload.bytes:
        reason = 'uploads are for labelling, and the task "{task}" learns from no labels'
        yield Need(Trait.LABELS, reason, "Remove [upload].")
        reason = "[upload] sends raw windows, which {stage} can't protect"
        yield Need(Trait.EACH_ANSWER, reason, "Remove that section.")
    if merging.rule != "mean" or merging.cap != Aggregate().cap:
        reason = "aggregate.rule and aggregate.cap compare single updates, which {stage} hides"
        yield Need(Trait.EACH_ANSWER, reason, "Remove them.")
    if merging.mode == "async":
        yield Need(
            Trait.EACH_ANSWER,
            "{stage} needs each round's devices chosen beforehand, and async mode merges whoever "
            "comes",
            "Remove aggregate.mode.",
        )
    if job.cohorts.tag:
        yield Need(
            Trait.EACH_ANSWER,
            "a cohort's model is made from a few devices' updates, which {stage} is there to hide",
            "Remove [cohorts], or run a fleet for each cohort.",
        )


def _task_keys(job: Job) -> Iterator[Conflict]:
    task, name, data, model = task_of(job), job.model.task, job.data, job.model
    yield (
        Trait.LABELS in task.gives and not (data.target or data.labels),
        f'the task "{name}" needs data.target',
        "Name the column to predict under [data], or say in data.labels where labels are.",
    )
    yield (
        model.loss and model.loss not in task.losses,
        f'model.loss = "{model.loss}" doesn\'t fit the task "{name}"',
        f"Choose {', '.join(task.losses[:-1])} or {task.losses[-1]}.",
    )
    for section in {each.section for each in TASKS.values()} - {"", task.section}:
        settings = getattr(job, section)
        yield (
            settings != type(settings)(),
            f'[{section}] is set, but the task is "{name}"',
            "Remove that section.",
        )
    yield (
        job.events.off and not set(job.events.off) <= set(data.channels),
        "events.off names a column that is not a channel",
        f"The channels are: {', '.join(data.channels):.300}.",
    )
    yield (
        data.held_out == 0 and job.release.rule != "always",
        "data.held_out is 0, so the release gate has nothing to score",
        'Hold some data out, or set release.rule = "always".',
    )
    if model.start:
        yield fixed_head(job)
        yield (
            not model.normalise,
            "a job with model.start keeps that release's normalisation",
            "Remove model.normalise.",
        )


def _merging(job: Job) -> Iterator[Conflict]:
    settings, most = job.aggregate, job.train.devices_per_round
    for name, row in ALGORITHMS.items():
        given = row.section and getattr(job, row.section)
        is_set = given and (given != type(given)() or settings.mode == row.section)
        yield (
            is_set and row is not algorithm_of(job),
            f'the job asks for {row.title}, but train.method is not "{name}"',
            f"Set {row.chosen_by}, or else remove [{row.section}] and any aggregate.mode.",
        )
    yield (
        settings.mode != "async" and settings.buffer,
        "aggregate.buffer is set, but a sync round has no buffer",
        'Remove it, or set aggregate.mode = "async".',
    )
    yield (
        settings.mode == "async" and job.train.quorum < 1,
        "train.quorum is set, but in async mode no round waits for a quorum",
        "Remove it; aggregate.buffer says how many updates a merge takes.",
    )
    yield (
        (settings.buffer or 0) > most,
        f"aggregate.buffer could never fill, with train.devices_per_round = {most}",
        "Lower the one, or raise the other.",
    )
    yield (
        settings.rule in ROBUST_RULES and (settings.buffer or most * job.train.quorum) <= 2,
        f'aggregate.rule = "{settings.rule}" can\'t tell which of fewer than 3 updates is faulty',
        "Raise train.devices_per_round, or aggregate.buffer.",
    )
    yield (
        job.cohorts.tag is None and job.cohorts != CohortSettings(),
        "[cohorts] does not say what a cohort is",
        'Set cohorts.tag, such as "city" for agents started with --tag city=oslo.',
    )


def _devices(job: Job) -> Iterator[Conflict]:
    """Augmentation, personal models and uploads."""
    augment, channels = job.augment, job.data.channels
    named = [name for triad in augment.axes for name in triad]
    yield (
        len(set(named) & set(channels)) < len(named),
        "augment.axes names a channel twice, or one that data.channels does not",
        f"The channels are: {', '.join(channels):.300}.",
    )
    yield (
        augment.rotation and not named and not augment.triads(channels),
        "augment.rotation finds no three channels that differ only by x, y and z",
        'Name them: augment.axes = [["surge", "sway", "heave"]].',
    )
    yield (
        not job.personal.layers and job.personal != Personal(),
        "[personal] does not say what a device tunes",
        'Set personal.layers = ["head"], or ["*"] for the whole release.',
    )
    yield (
        job.personal.layers and job.data.held_out == 0,
        "data.held_out is 0, so a device has nothing to judge its personal model on",
        "Hold some data out, or remove [personal].",
    )
    least = 4 * job.data.window * len(channels) + 16
    yield (
        job.upload != Upload() and job.upload.bytes < least,
        f"upload.bytes has no room for a window, which takes {least:,}",
        "Raise it, or remove [upload].",
    )


def _privacy(job: Job) -> Iterator[Conflict]:
    privacy, usual = job.privacy, Privacy()
    for keys, used, switch in (
        (
            ("min_group", "corrupt", "dropouts"),
            privacy.secure_aggregation,
            "privacy.secure_aggregation = true",
        ),
        (("delta", "clip"), privacy.epsilon, "privacy.epsilon"),
        (("classes", "normalisation"), privacy.on, "privacy.secure_aggregation or privacy.epsilon"),
    ):
        for key in keys:
            yield (
                not used and getattr(privacy, key) != getattr(usual, key),
                f"privacy.{key} is set, but does nothing without {switch}",
                "Set that too, or remove it.",
            )
    yield (
        set(privacy.normalisation) - {*job.data.channels, job.data.target},
        "privacy.normalisation names a column that is neither a channel nor the target",
        f"The channels are: {', '.join(job.data.channels):.300}.",
    )
    yield (
        privacy.on and len({*job.data.channels} - {*privacy.normalisation}) > MOST_SURVEYED,
        f"[privacy] finds the normalisation of {MOST_SURVEYED} channels at most",
        "Give the others' in privacy.normalisation.",
    )
