"""Runs a job on a folder of logs in virtual time, and scores what it released."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from aggregator.controls import Override
from aggregator.monitoring.status import read_status
from covey.algorithms import algorithm_of
from covey.classes import other_classes
from covey.commands.text import size
from covey.data import Dataset
from covey.datasets import open_dataset
from covey.errors import InputError
from covey.evaluation import evaluate, job_of, unknown_classes_note
from covey.events import Notice
from covey.job import Job
from covey.job.traits import Trait
from covey.job_file import named_files
from covey.logs.names import listed
from covey.outputs import Outputs
from covey.predictor import Predictor
from covey.state.records import Records
from simulations import scorecard
from simulations.engine.pools import Pool
from simulations.engine.run import Run, check_job, running
from simulations.fleet.corpus import (
    DataSource,
    classes_of,
    find_devices,
    open_test,
    read_sources,
    readable,
    share_in_training,
)
from simulations.fleet.scenario import Scenario
from simulations.fleet.splits import FleetData, OwnDatasets, Partition, Split
from simulations.outputs import CANDIDATE, MODEL, PAGE, check_apart, event_files, rehearsal_outputs
from simulations.report import measures
from simulations.report.page import render_page
from simulations.report.records import SimulationReport
from simulations.steps import OperatorStep, take_steps
from simulations.studies.compare import compare
from simulations.studies.recipes import for_fleet_of


def report_on(records: Records, out: Outputs, test: Dataset | None) -> SimulationReport:
    """Writes the model and its curves, and scores that file."""
    status = read_status(records, running=False)
    path = out.folder / (MODEL if status.release else CANDIDATE)
    out.write({path.name: measures.final_model(records, status), **event_files(records)})
    notes = status.notes
    if status.release is None:
        notes.append(f"nothing was released; {status.candidate}")
    troubled = [each for each in status.devices if each.reason and each.state != "offline"]
    notes += [f"{each.id}: {each.reason}" for each in troubled[:10]]
    if offline := sum(each.state == "offline" for each in status.devices):
        notes.append(f"{offline:,} of {len(status.devices):,} devices were offline at the end")
    model = Predictor.from_file(path)
    metrics = evaluate(model, job_of(model), test.train) if test else {}
    if test:
        lacking = unknown_classes_note(model, test.train)
        notes += [f"in the test logs, {note}" for note in (*test.notes[:10], *lacking)]
    return SimulationReport(
        status.round,
        str(path.resolve()),
        status.release,
        metrics,
        "the test logs",
        status.traffic,
        status.idle_mb_per_month,
        notes,
        status.devices,
        status.privacy,
    )


def simulate(
    job: Job,
    fleet: Path,
    out: Path,
    test: Path | None = None,
    on_notice: Callable[[Notice], None] = lambda notice: None,
    on_round: Callable[[int], None] = lambda round: None,
    *,
    split: Split | None = None,
    scenario: Scenario | None = None,
    pool: Pool | None = None,
    on_compared: Callable[[int, int], None] | None = None,
    steps: Sequence[OperatorStep] = (),
    overrides: Mapping[str, Override] = {},
) -> SimulationReport:
    """Run the job and write its report. Given a pool and `on_compared`, compare approaches too."""
    split, scenario = split or Split(), scenario or Scenario()
    check_job(job, scenario)
    if on_compared and test is None and not job.data.held_out:
        raise InputError("--compare has no windows to score", "Give --test, or hold some data out.")
    check_apart(out, fleet, test)
    inputs = [fleet, *filter(None, [test]), *named_files(job).values()]
    inputs += [path for step in steps for path in step.files]
    outputs = rehearsal_outputs(out, inputs, own_models=scorecard.has_own_models(job))
    job = for_fleet_of(job, split.devices) if split.devices else job
    sources = read_sources(fleet, job)
    readable(sources)
    for each in sources:  # Its report would name no file or column, but here its logs are at hand.
        if each.error:
            on_notice(Notice(f"{each.name}: {each.error.one_line}", True))
    partition = Partition(sources, split, job.train.seed)
    settled = replace(job, data=job.data.settled(partition.conventions))
    test_data = open_test(test, settled) if test else None
    out.mkdir(parents=True, exist_ok=True)
    devices: FleetData = partition
    if steps:  # Each device reads its logs again, as a revision or another job says.
        read, logs = partial(open_dataset, needs_windows=False), find_devices(fleet, job)
        devices = OwnDatasets({name: partial(read, path) for name, path in logs.items()})
        devices.classes = partition.classes
    with running(job, devices, scenario, pool, on_notice) as run:
        tracker = measures.CurveTracker(run, test_data.train if test_data else None)
        for round in run.rounds():
            tracker.after_round()
            on_round(round)
        outputs.clear()
        report = report_on(run.aggregator.records, outputs, test_data)
        report.notes[:0] = [*partition.notes, *_source_notes(sources), *_membership_notes(run)]
        if test_data and (share := share_in_training(test_data.train, sources)) >= 0.01:
            seen = f"{share:.0%} of the test readings were trained on"
            report.notes.append(f"{seen}, so the score flatters the model")
        report.notes += _direct_notes(run)
        report.curve, report.seconds = tracker.curve, run.seconds
        report.mb_per_month = measures.bill_of(run)
        scored = scorecard.score(run, report, outputs, test, test_data)
        if steps:
            report.steps = take_steps(run, steps, overrides, test)
            report.notes += [f'after "{x.step}", {note}' for x in report.steps for note in x.notes]
    if pool and on_compared:
        report.comparison = compare(job, partition, scenario, scored, pool, on_compared)
        report.notes += [f"in the comparison, {note}" for note in scorecard.own_model_notes(job)]
        failed = [each for each in report.comparison if each.note]
        report.notes += [f"{x.approach} on {x.devices:,}: {x.note}" for x in failed]
    report.page = str((out / PAGE).resolve())
    report.show_as(page := render_page(report, job, split, scenario))
    outputs.write({PAGE: page})
    return report


def _source_notes(sources: list[DataSource]) -> list[str]:
    """A device's report names no file or label, but here its logs are at hand."""
    notes = [f"{each.name}: {note}" for each in sources if each.notices for note in each.notes]
    lost = other_classes((n for each in sources for n in each.windowless), classes_of(sources))
    unlearned = f"{listed(lost)} is not learned: no event of it lasts data.window rows"
    return [unlearned] * bool(lost) + notes[:10]


def _membership_notes(run: Run) -> list[str]:
    joined, size = run.aggregator.core.fleet.roster.by_name, len(run.devices)
    absent = sum(each.name not in joined for each in run.devices)
    never = f"{absent:,} of the fleet's {size:,} devices had not joined by the end"
    replaced = f"the fleet has {size:,} places, and {run.departed:,} devices left and were replaced"
    return [never] * bool(absent) + [replaced] * bool(run.departed)


def _direct_notes(run: Run) -> list[str]:
    if sent := sum(each.direct for each in run.devices):
        each = size(sent // len(run.devices))
        return [f"besides that traffic, each device sent about {each} to other devices"]
    if Trait.PEERS in algorithm_of(run.job).gives:
        return ["no site trained by itself. Rehearse that with --set scenario.outage_hours=24"]
    return []
