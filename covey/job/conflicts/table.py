"""Walks every row, and has those of the sections that most jobs use."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from covey.job.aggregate import ROBUST_RULES, Cohorts
from covey.job.anomaly import Anomaly
from covey.job.augment import Augment
from covey.job.conflicts import Row
from covey.job.conflicts.privacy import privacy_conflicts
from covey.job.conflicts.tasks import TASK_ROWS
from covey.job.privacy import Privacy
from covey.job.upload import Upload

if TYPE_CHECKING:
    from covey.job.schema import Job

MAX_RIDGE_FEATURES = 2048


def conflicts(job: "Job") -> Iterator[tuple[str, str]]:
    for rows in (
        _tasks,
        *TASK_ROWS,
        _merging,
        _methods,
        _augmenting,
        _uploading,
        privacy_conflicts,
    ):
        yield from ((reason, fix) for applies, reason, fix in rows(job) if applies)


def objection_to_gateways(job: "Job") -> str:
    """A gateway sends a site's mean as one update, so only what is linear survives it."""
    if job.aggregate.rule != "mean":
        return (
            "a gateway can't serve this job: aggregate.rule must see each device's update, and a "
            'gateway sends their mean. Set aggregate.rule = "mean", or join the devices directly.'
        )
    if job.privacy != Privacy():
        return (
            "a gateway can't serve this job: [privacy] protects each device, and a gateway would "
            "read its site's updates and send them as one. Join the devices directly."
        )
    return ""


def _tasks(job: "Job") -> Iterator[Row]:
    task, data = job.model.task, job.data
    yield (
        task in ("classify", "regress") and not (data.target or data.labels),
        f'the task "{task}" needs data.target',
        "Name the column to predict under [data], or say in data.labels where labels are.",
    )
    yield (
        task != "classify" and job.release.rule in ("accuracy", "macro_f1"),
        f'release.rule = "{job.release.rule}" needs classes, and the task is "{task}"',
        'Use "loss".',
    )
    yield (
        task != "anomaly" and job.anomaly != Anomaly(),
        f'[anomaly] is set, but the task is "{task}"',
        "Remove that section.",
    )
    yield (
        task == "anomaly" and data.held_out == 0,
        "data.held_out is 0, so there are no windows to set the anomaly threshold on",
        "Hold some data out.",
    )
    yield (
        data.held_out == 0 and job.release.rule != "always",
        "data.held_out is 0, so the release gate has nothing to score",
        'Hold some data out, or set release.rule = "always".',
    )


def _merging(job: "Job") -> Iterator[Row]:
    settings, most = job.aggregate, job.train.devices_per_round
    yield (
        settings.mode == "sync" and settings.buffer,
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
        job.cohorts.tag is None and job.cohorts != Cohorts(),
        "[cohorts] does not say what a cohort is",
        'Set cohorts.tag, such as "city" for agents started with --tag city=oslo.',
    )


def _methods(job: "Job") -> Iterator[Row]:
    method, settings, train = job.train.method, job.aggregate, job.train
    yield (
        method == "scaffold" and (settings.optimiser != "momentum" or settings.rule != "mean"),
        "SCAFFOLD reads the fleet's mean update from how the weights move, which another "
        "aggregate.rule or aggregate.optimiser hides",
        "Remove those keys, or use optimiser.proximal against drift.",
    )
    yield (
        method == "gradient" and (job.optimiser.name != "sgd" or job.optimiser.clip),
        "a gradient that a device has clipped or rescaled no longer adds up to the pooled one",
        'Remove optimiser.name and optimiser.clip. For Adam, set aggregate.optimiser = "adam".',
    )
    yield (
        method in ("gradient", "ridge") and (train.steps or train.epochs or job.optimiser.proximal),
        f'train.method = "{method}" takes no local steps',
        "Remove train.steps, train.epochs and optimiser.proximal.",
    )
    if method != "ridge":
        return
    yield (
        job.model.task not in ("regress", "forecast")
        or (job.model.architecture, job.model.loss or "mse") != ("linear", "mse")
        or job.model.freeze
        or job.optimiser.l1,
        'ridge regression solves only the whole "linear" model for squared error, to regress or '
        "forecast",
        "Remove model.architecture, model.loss, model.freeze and optimiser.l1, or train.method.",
    )
    yield (
        settings.mode == "async" or settings.rule != "mean" or job.augment != Augment(),
        "ridge regression is solved from plain sums, in one round",
        "Remove aggregate.mode, aggregate.rule and [augment].",
    )
    yield (
        (features := job.data.window * len(job.data.channels)) > MAX_RIDGE_FEATURES,
        f"ridge regression takes up to {MAX_RIDGE_FEATURES:,} readings in a window, not "
        f"{features:,}, as its statistics grow with the square",
        "Lower data.window, or remove train.method.",
    )


def _augmenting(job: "Job") -> Iterator[Row]:
    augment, task, channels = job.augment, job.model.task, job.data.channels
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
        task == "forecast" and (augment.rotation or augment.scaling),
        "a forecast's target would not turn or stretch with its window",
        "Remove augment.rotation and augment.scaling.",
    )
    yield (
        task != "classify" and augment.balance,
        f'augment.balance needs classes, and the task is "{task}"',
        "Remove it.",
    )


def _uploading(job: "Job") -> Iterator[Row]:
    least = 4 * job.data.window * len(job.data.channels) + 16
    yield (
        job.upload != Upload() and job.upload.bytes < least,
        f"upload.bytes has no room for a window, which takes {least:,}",
        "Raise it, or remove [upload].",
    )
    yield (
        job.upload.bytes and job.model.task not in ("classify", "regress"),
        f'uploads are for labelling, and the task "{job.model.task}" learns from no labels',
        "Remove [upload].",
    )
