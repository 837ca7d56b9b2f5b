"""Chooses a job's keys from the surveyed logs, and proves them by cutting real windows."""

import math
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from covey.classes import other_classes
from covey.conventions import agree
from covey.data.labels import is_path_rule, path_label
from covey.data.rate import SLOWEST
from covey.drafting import recipe, roles
from covey.drafting.clips import draft_clips, find_source
from covey.drafting.fleet import MAX_DEVICES, FleetSurvey, refuse_ambiguity, survey_fleet
from covey.drafting.path_labels import find_rule
from covey.drafting.tasks import CHOICES, find_event_files
from covey.drafting.windows import Drafting, DraftTrial
from covey.errors import InputError
from covey.job import Job
from covey.job.data import Data
from covey.job.traits import Trait
from covey.job_file import parse_job, reading_settings, row_named, with_settings
from covey.logs.files import is_log_name, list_files
from covey.logs.names import find_column, fold, listed
from covey.logs.sensor_files import recordings
from covey.logs.time_units import names_a_unit
from covey.sources import source_of
from covey.tasks import TASKS, task_of
from covey.tasks.task import Task

_BLAND_NAMES = ("", "log", "logs", "data", "fleet", "train", "devices", "csv", "raw")
_SLOW_ELAPSED_STEP = 5
_SLOW_DATED_STEP = 3600


@dataclass
class Draft:
    """A job that `covey init` has chosen, with its reasons."""

    job: Job
    table: dict[str, Any]
    """The keys to write, by section."""
    fleet: Path
    test: Path | None
    reasons: dict[str, str] = field(default_factory=dict)
    """Why a key has its value, by "section.key"."""
    notes: list[str] = field(default_factory=list)


def draft_job(logs: Path, settings: Sequence[str] = ()) -> Draft:
    """`settings` are kept as given, and the other keys are chosen around them."""
    fleet, test = _find_fleet(logs)
    draft = Drafting({"name": "-", "data": {}, "model": {"task": "anomaly"}}, settings)
    if source := find_source(fleet, draft.given("data")):
        trial = draft_clips(draft, source, fleet, test)
    else:
        trial = _draft_table(draft, fleet)
    refuse_ambiguity(trial.errors)
    if not (counts := trial.counts):
        raise trial.errors[0]
    job, stated = draft.job, draft.given("data")
    if Trait.CLASSES in task_of(job).gives and len(trial.classes) < 2:
        labels = job.data.target or job.data.labels
        lack = f'"{labels}" gives the windows only one class, which is too few to classify'
        if not (
            "task" in draft.given("model")
            or stated.keys() & {"target", "labels"}
            or roles.find_side_files(fleet)
        ):
            again = draft_job(logs, (*settings, "model.task=anomaly"))
            again.reasons["model.task"] = f"{lack}, so this learns what normal looks like."
            return again
        draft.notes.append(lack)
    if Trait.CLASSES in task_of(job).gives and is_path_rule(job.data.labels or ""):
        _list_classes(draft, trial, fleet)
    whole = "all" if len(counts) == draft.device_count else len(counts)
    draft.reasons["train.min_devices"] = (
        f"Each sub-folder or file counts as a device: {whole} of {draft.device_count} were read "
        "and have windows. Training starts once so many are ready, so set it for your real fleet."
    )
    draft.table.setdefault("train", {})["min_devices"] = len(counts)
    draft.table["name"] = _name(logs, f"{job.data.target or job.model.task} model")
    for setting in settings:
        draft.reasons.pop(setting.partition("=")[0].strip(), None)
    table, notes = with_settings(draft.table, settings), draft.notes + trial.notes
    return Draft(draft.job, table, fleet, test, draft.reasons, notes)


def _draft_table(draft: Drafting, fleet: Path) -> DraftTrial:
    settings, table, reasons, stated = (
        draft.settings,
        draft.table,
        draft.reasons,
        draft.given("data"),
    )
    reading, task = reading_settings(settings), _stated_task(draft)
    may_fail = task is None or TASKS[task].example_spec(reading).life
    events = find_event_files(fleet, bool(task)) if may_fail else None
    side_files = reading.labels or events or roles.find_side_files(fleet)
    surveyed = survey_fleet(fleet, replace(reading, labels=side_files))
    missing = () if "missing" in stated else roles.find_missing(surveyed.columns)
    if missing:
        surveyed = survey_fleet(fleet, replace(reading, labels=side_files, missing=missing))
        reasons["data.missing"] = "These lie far from all other readings, as error codes do."
    draft.notes, draft.device_count = surveyed.notes, surveyed.device_count
    task, data = _choose_task(
        surveyed, fleet, side_files, reading, "life" if events else task, reasons
    )
    data = _choose_channels(surveyed, data, reading, reasons, TASKS[task]) | data
    data |= _choose_pace(surveyed, reading, reasons) | ({"missing": missing} if missing else {})
    table |= {"data": data, "model": {"task": task}}
    if task in CHOICES:
        CHOICES[task](draft, surveyed)
    if solved := recipe.can_be_solved(table, settings):
        data["window"] = recipe.window_for(surveyed.step) or data["window"]
    fixed = "window" in stated or "data.window" in draft.suggested
    trial = _fit(table, settings, surveyed, reasons, fixed)
    if solved and not (surveyed.step or fixed) and (longer := recipe.untimed_window(trial)):
        data["window"] = longer
        trial = _fit(table, settings, surveyed, reasons, fixed=False)
    if solved:
        draft.table = with_settings(table, recipe.choose(trial.job, surveyed.step, reasons))
    return trial


def _list_classes(draft: Drafting, trial: DraftTrial, fleet: Path) -> None:
    """Otherwise each new file's name, or folder, would become a class of the running job."""
    data, found = trial.job.data, trial.classes
    if draft.device_count > MAX_DEVICES:
        names = filter(source_of(data).reads, list_files(fleet))
        labels = {path_label(fleet / name, data.labels or "") for name in names} - {""}
        found += other_classes(labels, found)
    if not trial.job.model.is_imported:
        draft.suggest("model.classes", found, "Add any new one here.")


def _stated_task(draft: Drafting) -> str | None:
    """A key of a task's own section names it too."""
    if "task" in (model := draft.given("model")):
        return row_named("model.task", str(model["task"]), "--set")
    return next((name for name, row in TASKS.items() if draft.given(row.section)), None)


def _name(logs: Path, subject: str) -> str:
    """The folder's, unless that says nothing of what is in it."""
    name = logs.resolve().name.partition(".")[0]
    name = subject if name.lower() in _BLAND_NAMES else name
    return name.encode(errors="replace").decode()[:100]


def _find_fleet(logs: Path) -> tuple[Path, Path | None]:
    """A folder that is already split for training and testing is not a fleet of two."""
    for name in ("train", "fleet"):
        if (logs / name).is_dir() and (logs / "test").is_dir():
            return logs / name, logs / "test"
    return logs, None


def _choose_task(
    surveyed: FleetSurvey,
    fleet: Path,
    side_files: str | None,
    given: Data,
    task: str | None,
    reasons: dict[str, str],
) -> tuple[str, dict[str, Any]]:
    data: dict[str, Any] = {}
    guess, column = roles.find_target(surveyed.columns) or ("anomaly", None)
    if given.target:
        name = find_column(given.target, [c.name for c in surveyed.columns], given, "the logs")
        column = next((c for c in surveyed.columns if c.name == name), None)
        guess = "regress" if column and not (column.whole and column.levels) else "classify"
    # Named, the target is no channel, so a later job that predicts it has the same channels.
    suggested, stated = TASKS[guess], TASKS[task] if task else None
    numeric = Trait.VALUES in suggested.gives
    tags = stated is not None and stated.example_spec(given).target == "tag"
    unused = stated is not None and (stated.precedes_labels or (tags and not numeric))
    may_classify = stated is None or Trait.CLASSES in stated.gives
    if column and (given.target or unused or task in (None, guess)) and not given.labels:
        data["target"] = column.name
        if unused:
            reasons["data.target"] = "The model learns without it."
        elif Trait.CLASSES in suggested.gives and column.levels:
            reasons["data.target"] = (
                f"The classes in the logs that were read: {listed(sorted(column.levels))}."
            )
        elif suggested.has_threshold:
            reasons["data.target"] = "These marks only score the model; it learns without them."
        elif numeric and not given.target:
            reasons["data.target"] = doubt = (
                f'"{column.name}" is a guess from its name. If it is a setpoint or an input, '
                "pass --set data.target=NAME or --set model.task=anomaly."
            )
            surveyed.notes.append(doubt)
    elif may_classify and (labels := side_files or _path_labels(fleet)):
        guess, data["labels"] = "classify", labels
    elif task is None:
        reasons["model.task"] = "No labels were found, so this learns what normal looks like."
    if side_files:
        data["labels"] = side_files
    unlabelled = not (data or given.labels or given.target) and may_classify
    if unlabelled and (folders := roles.folders_named_like_labels(surveyed)):
        reasons["data.labels"] = hint = (
            f"The folders {listed(folders)} count as devices. If they are labels, put them inside "
            f"a folder for each device (device-1/{folders[0]}/), and pass --set data.labels=folder."
        )
        surveyed.notes.append(hint)
    others = [c for c in surveyed.columns if c.name != data.get("target")]
    others = [c for c in others if c.name not in _copies_of_target(surveyed, data)]
    if group := roles.find_group(others):
        data["group"] = group.name
    return task or guess, data


def _path_labels(fleet: Path) -> str | None:
    names = [name for name, *_ in recordings(list_files(fleet)) if is_log_name(name)]
    return find_rule(fleet, names, clips=False)


def _copies_of_target(surveyed: FleetSurvey, data: dict[str, Any]) -> list[str]:
    """A model that read one of these would score perfectly, and learn nothing."""
    targets = [c for c in surveyed.columns if c.name == data.get("target")]
    return [
        c.name for t in targets for c in surveyed.columns if c is not t and roles.restates(c, t)
    ]


def _choose_channels(
    surveyed: FleetSurvey, data: dict[str, Any], given: Data, reasons: dict[str, str], task: Task
) -> dict[str, Any]:
    taken = [
        given.group or data.get("group"),
        None if task.predicts_channels else data.get("target"),
    ]
    columns = [c for c in surveyed.columns if fold(c.name) not in map(fold, filter(None, taken))]
    faults = {c.name: roles.why_not_a_channel(c, len(surveyed.surveys)) for c in columns}
    faults |= dict.fromkeys(_copies_of_target(surveyed, data), "the target again")
    if task.predicts_channels:  # What is forecast is wanted, even if it is a meter.
        faults |= {c.name: "" for c in columns if c.span and c.name == data.get("target")}
    if task.example_spec(given).life:
        faults |= {c.name: "" for c in columns if roles.is_age(c)}
    # If nothing else is left, a doubtful channel is better than none.
    channels = [c for c in columns if not faults[c.name]] or [c for c in columns if c.span]
    if not channels and given.channels == ("",):
        raise InputError(
            f"{next(iter(surveyed.surveys))} has no column of numbers",
            "See how it is read with `covey inspect`, or pass --set 'data.channels=[\"name\"]'.",
        )
    if left := [f"{c.name} ({faults[c.name]})" for c in columns if c not in channels]:
        reasons["data.channels"] = f"Left out: {listed(left)}."
    return {"channels": [column.name for column in channels]}


def _choose_pace(surveyed: FleetSurvey, given: Data, reasons: dict[str, str]) -> dict[str, Any]:
    steps = sorted(found.step for found in surveyed.surveys.values() if found.step)
    if not steps:
        return {"window": 32}
    step = surveyed.step
    # About 2.5 s catches a stride or a few turns of a shaft. Slower logs get 32 rows.
    pace: dict[str, Any] = {"window": 2 ** min(8, max(5, round(math.log2(2.5 / step))))}
    if not given.time_unit and (doubt := _doubt_about_time_unit(surveyed, steps)):
        reasons["data.time_unit"] = doubt
        surveyed.notes.append(doubt)
    if steps[-1] > SLOWEST * step:
        pace["period"] = float(f"{step:.2g}")
        reasons["data.period"] = f"The logs' steps run from {steps[0]:g} s to {steps[-1]:g} s."
    return pace


def _doubt_about_time_unit(surveyed: FleetSurvey, steps: list[float]) -> str:
    """A bare count of uptime can pass for slow seconds, or by its size for a date."""
    for found in surveyed.surveys.values():
        clock = found.place.clock
        if not (clock and found.step) or clock.columns.form != "number":
            continue
        (name,), (unit,) = clock.columns.names, clock.columns.roles
        slow = found.step > (_SLOW_DATED_STEP if clock.dated else _SLOW_ELAPSED_STEP)
        if not names_a_unit(name) and (slow or steps[-1] > 100 * steps[0]):
            return (
                f'"{name}" is taken to count {unit}, which puts rows {found.step:g} s apart. '
                'If they are not, set data.time_unit to "ms", "us" or "ns".'
            )
    return ""


def _fit(
    table: dict[str, Any],
    settings: Sequence[str],
    surveyed: FleetSurvey,
    reasons: dict[str, str],
    fixed: bool,
) -> DraftTrial:
    """State the logs' conventions, and unless the window is `fixed`, shorten it to suit them."""
    data, first_window, events = table["data"], table["data"]["window"], ""
    with tempfile.TemporaryDirectory() as scratch:

        def attempt() -> DraftTrial:
            job = parse_job(table, settings, source="--set")
            return DraftTrial.of(job, surveyed.devices, Path(scratch))

        trial = attempt()
        usual = agree(trial.conventions, [1] * len(trial.conventions))
        settled = trial.job.data.settled(usual)
        stated = {"sampling_period": settled.sampling_period, "units": settled.units}
        if "data.time_unit" in reasons:  # It would not follow a correction of the unit.
            del stated["sampling_period"]
        stated = {key: value for key, value in stated.items() if value}
        if usual.mixed:
            data |= stated
            trial = attempt()
        while not fixed and (why := trial.why_shorter(first_window)) is not None:
            data["window"] //= 2
            trial, events = attempt(), why or events
    data |= stated
    if trial.counts:
        usual_count = statistics.median_low(trial.counts)
        why = events or reasons.get("data.window", "") * fixed
        reasons["data.window"] = f"{why} A usual device has {usual_count:,} windows.".strip()
    return trial
