"""The settings of a running job, and what each edit of them means for its model."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from aggregator.fleet.hosted import Timing
from aggregator.jobs.records import Term
from covey.algorithms import algorithm_of
from covey.combinations import check_combination
from covey.device_settings import pack_settings
from covey.errors import InputError
from covey.job import Job
from covey.job.privacy import Privacy
from covey.job.section import canonical, in_full
from covey.job.tasks import ForecastSettings
from covey.job.traits import Trait
from covey.privacy.strictness import SILENCE
from covey.revision import id_of
from covey.state.records import Records
from covey.tasks import task_of

# What a job is about. With another value it would be another job, whose models could not be
# compared.
_FIXED = {
    "model": ("task",),
    "data": ("source", "target", "horizon"),
    "forecast": ForecastSettings.__struct_fields__,
    "life": ("cap", "unit", "quantiles"),
}
_OF_THE_PROFILE = "classes", "normalisation"
_FREE_OPTIMISER = ("rate", "schedule", "warmup", "batch_size", "proximal")


class JobSettings:
    """The job as it now stands. Its parts read it here, so that all of them see an edit at once."""

    def __init__(self, number: int, job: Job, records: Records) -> None:
        self.number, self._records = number, records
        self.term = records.get("term", Term) or Term()
        self.authority = b""
        self.stopped = records.get("stopped", bool) or False
        """A stricter privacy setting is wanted than the job can go on with."""
        self.apply(job)

    @property
    def last_round(self) -> int:
        """0 if there is none."""
        return self.term.last_round(self.job)

    def apply(self, job: Job) -> None:
        self.job = job = canonical(job)
        self.timing = Timing(job.train.deadline, job.link)
        told = replace(job, privacy=SILENCE) if self.stopped else job
        self.packed = pack_settings(told, self.term.graph, self.authority)
        """The part that devices get."""
        self.id = id_of(self.packed)
        self._records.put("job", in_full(job))

    def set_term(self, term: Term) -> None:
        self.term = term
        self._records.put("term", term)
        self.apply(self.job)

    def pass_on(self, authority: bytes) -> None:
        self.authority = authority
        self.apply(self.job)

    def stop(self, stopped: bool) -> None:
        self.stopped = stopped
        self._records.put("stopped", stopped)
        self.apply(self.job)

    def end_after(self, rounds: int) -> None:
        self.apply(replace(self.job, train=replace(self.job.train, rounds=rounds)))

    def pause_after(self, failures: int) -> float:
        return min(2.0 ** min(failures, 20), self.job.train.deadline)


def _differing(old: Job, new: Job, keys: Mapping[str, Sequence[str]]) -> list[str]:
    return [
        f"{name}.{key}"
        for name, section in keys.items()
        for key in section
        if getattr(getattr(old, name), key) != getattr(getattr(new, name), key)
    ]


def graph_keys(old: Job, new: Job) -> list[str]:
    """The keys that differ, and call for a model to be compiled anew."""
    takes_steps = Trait.UPDATES in algorithm_of(new).gives
    # With any architecture but an .onnx file, the layout is only that of proposed models.
    unused = "normalise", *["layout"] * (not new.model.is_imported)
    compiled = {
        "data": ("channels", "window", "rate"),
        "model": ["standardises", *(x for x in new.model.__struct_fields__ if x not in unused)],
        "optimiser": [key for key in new.optimiser.__struct_fields__ if key not in _FREE_OPTIMISER],
        "train": ("method", "warm_start")[: 1 + takes_steps],
        "split": ["at"] if new.split.at else ["at", "device_mb"],
        "graph": ["readings"],
        "cluster": new.cluster.__struct_fields__,
        "privacy": _OF_THE_PROFILE,
    }
    return _differing(old, new, compiled)


def revises(old: Job, new: Job) -> bool:
    """Whether an edit changes what the model's weights mean."""
    kept = {key: getattr(old.data, key) for key in ("aliases", "held_out", "store_mb")}
    return (replace(new.data, **kept), new.life) != (old.data, old.life) or bool(
        graph_keys(old, new)
    )


def apply_edit(running: Job, edited: Job) -> tuple[Job, list[str]]:
    """The job to go on with, and the keys whose edits were set aside."""
    fixed = {
        "anomaly": ("scope",) * task_of(running).has_threshold,
        "privacy": _fixed_privacy(running.privacy, edited.privacy),
    }
    if running.privacy.epsilon:  # Its budget has been shared out, and none is left for a profile.
        stated = {*running.data.channels, *edited.privacy.normalisation}
        known = stated >= {*edited.data.channels} and running.data.target
        fixed |= {
            "train": ("method",),
            "release": ("rule",),
            "data": () if known else ("channels",),
        }
    refused = _differing(running, edited, _FIXED) + _differing(running, edited, fixed)
    if _differing(running, edited, _FIXED) or "data.channels" in refused:
        return running, refused  # Its other keys may not suit this model.
    job = edited
    for name, key in (each.split(".") for each in refused):
        kept = {key: getattr(getattr(running, name), key)}
        job = replace(job, **{name: replace(getattr(job, name), **kept)})
    try:
        check_combination(job)
    except InputError:  # What is left of the edit conflicts with what must stay.
        return running, refused
    return job, refused


def refusal(keys: list[str], running: Job) -> InputError:
    """Why those keys can't change."""
    fix = "Change it back, or give the job another name, to run it beside this one."
    if running.privacy.epsilon and "data.channels" in keys:
        fix = f"Give each new channel's privacy.normalisation, as epsilon can't pay for it. {fix}"
    return InputError(f"{', '.join(keys)} can't change once a job has a model", fix)


def _fixed_privacy(old: Privacy, new: Privacy) -> list[str]:
    """Masks may be added or strengthened at any time. Epsilon covers a job from its start."""
    free: list[str] = []
    if new.secure_aggregation and old.secure_aggregation:
        free = [key for key in ("min_group", "corrupt") if getattr(new, key) > getattr(old, key)]
    elif new.secure_aggregation and old.epsilon is None:  # Masks change how epsilon is accounted.
        free = ["secure_aggregation", "min_group", "corrupt", "dropouts"]
    return [key for key in old.__struct_fields__ if key not in (*free, *_OF_THE_PROFILE)]
