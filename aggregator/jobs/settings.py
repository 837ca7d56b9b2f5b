"""The settings of a running job, and which edits can apply to a model that is already training."""

from typing import Any

from msgspec.structs import replace

from aggregator.fleet.hosted import Timing
from covey.algorithms import algorithm_of
from covey.combinations import check_combination
from covey.device_settings import pack_settings
from covey.errors import InputError
from covey.job import Job
from covey.job.privacy import Privacy
from covey.job.section import canonical, in_full
from covey.job.traits import Trait
from covey.privacy.strictness import SILENCE
from covey.revision import id_of
from covey.state.records import Records
from covey.tasks import task_of

# What was compiled into the plan. The rest of these sections only says how logs are read and
# how fast to learn.
_FIXED_DATA = ("channels", "target", "window", "horizon")
_FREE_OPTIMISER = ("rate", "schedule", "warmup", "batch_size", "proximal")


class JobSettings:
    """The job as it now stands. Its parts read it here, so that all of them see an edit at once."""

    def __init__(self, job: Job, records: Records) -> None:
        self._records = records
        self.stopped = False
        """A stricter privacy setting is wanted than the job can go on with."""
        self.apply(job)

    def apply(self, job: Job) -> None:
        self.job = job = canonical(job)
        self.timing = Timing(job.train.deadline, job.link)
        self.packed = pack_settings(replace(job, privacy=SILENCE) if self.stopped else job)
        """The part that devices get."""
        self.id = id_of(self.packed)
        self._records.put("job", in_full(job))

    def stop(self, stopped: bool) -> None:
        self.stopped = stopped
        self.apply(self.job)

    def end_after(self, rounds: int) -> None:
        self.apply(replace(self.job, train=replace(self.job.train, rounds=rounds)))

    def pause_after(self, failures: int) -> float:
        return min(2.0 ** min(failures, 20), self.job.train.deadline)


def apply_edit(running: Job, edited: Job) -> tuple[Job, list[str]]:
    """The job to go on with, and the keys whose edits were set aside."""
    fixed = {
        "data": _FIXED_DATA,
        "anomaly": ("scope",) * task_of(running).has_threshold,
        "cluster": running.cluster.__struct_fields__,
        "train": ("method", "warm_start")[: 1 + (Trait.UPDATES in algorithm_of(running).gives)],
        "privacy": _fixed_privacy(running.privacy, edited.privacy),
        "release": ("rule",) if running.privacy.epsilon else (),  # The gate's budget is set.
        "model": running.model.__struct_fields__,
        "optimiser": [k for k in running.optimiser.__struct_fields__ if k not in _FREE_OPTIMISER],
    }
    sections: dict[str, Any] = {}
    refused: list[str] = []
    for name, keys in fixed.items():
        old, new = getattr(running, name), getattr(edited, name)
        changed = {key: getattr(old, key) for key in keys if getattr(old, key) != getattr(new, key)}
        refused += [f"{name}.{key}" for key in changed]
        sections[name] = replace(new, **changed)
    if {"model.task", "data.target", "data.channels"} & set(refused):
        return running, refused  # It is another job, whose other keys may not suit this model.
    job = replace(edited, **sections)
    try:
        check_combination(job)
    except InputError:  # What is left of the edit conflicts with what must stay.
        return running, refused
    return job, refused


def _fixed_privacy(old: Privacy, new: Privacy) -> list[str]:
    """Masks may be added or strengthened at any time. Epsilon covers a job from its start."""
    free: list[str] = []
    if new.secure_aggregation and old.secure_aggregation:
        free = [key for key in ("min_group", "corrupt") if getattr(new, key) > getattr(old, key)]
    elif new.secure_aggregation and old.epsilon is None:  # Masks change how epsilon is accounted.
        free = ["secure_aggregation", "min_group", "corrupt", "dropouts"]
    return [key for key in old.__struct_fields__ if key not in free]
