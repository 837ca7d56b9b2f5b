"""A revised model's profile. It keeps what it can of the last, so that old weights still fit."""

from msgspec.structs import replace

from covey.classes import ENOUGH_WINDOWS, other_classes
from covey.job import Job
from covey.profile import Profile, with_classes
from covey.revision import Revision
from covey.tasks import task_of

_MOST_SHIFT, _MOST_STRETCH = 3.0, 4.0


def _still_suits(old: tuple[float, float], new: tuple[float, float]) -> bool:
    near = abs(new[0] - old[0]) <= _MOST_SHIFT * old[1]
    return near and old[1] / _MOST_STRETCH <= new[1] <= old[1] * _MOST_STRETCH


def next_profile(job: Job, last: Revision, found: Profile | None = None) -> Profile:
    """`found` is from the devices, if they were asked. A new class comes after the old ones."""
    old, channels = last.profile, job.data.channels
    known = dict(zip(last.data.channels, zip(old.mean, old.scale, strict=True), strict=True))
    measured = (
        dict(zip(channels, zip(found.mean, found.scale, strict=True), strict=True)) if found else {}
    )
    changed = {k: v for k, v in measured.items() if not (k in known and _still_suits(known[k], v))}
    units = known | changed | job.privacy.normalisation
    mean, scale = zip(*(units.get(name, (0.0, 1.0)) for name in channels), strict=True)
    profile = replace(found or old, mean=mean, scale=scale)
    if not found and old.stillest:
        stillest = dict(zip(last.data.channels, old.stillest, strict=True))
        profile = replace(profile, stillest=tuple(stillest.get(name, 0) for name in channels))
    count = len(task_of(job).numeric_targets(job.data))
    if len(profile.target_mean) != count:  # It forecasts each of its channels.
        profile = replace(profile, target_mean=(0.0,) * count, target_scale=scale)
    before, now = (list(zip(x.target_mean, x.target_scale, strict=True)) for x in (old, profile))
    if len(before) == len(now) and all(map(_still_suits, before, now)):
        profile = replace(profile, target_mean=old.target_mean, target_scale=old.target_scale)
    counted = zip(profile.classes, profile.class_counts, strict=True)
    many = [name for name, count in counted if 2 * count >= ENOUGH_WINDOWS]  # Some are held out.
    grown = (*old.classes, *other_classes(many, old.classes))
    return with_classes(profile, job.model.classes or job.privacy.classes or grown)
