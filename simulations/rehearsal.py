"""Runs a job on a folder of logs in virtual time, and scores what it released."""

from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec.structs import replace

from aggregator.monitoring.status import read_status
from aggregator.monitoring.tensorboard import EventLog
from covey.errors import InputError
from covey.evaluation import caveats, evaluate
from covey.events import Notice
from covey.job import Job
from covey.predictor import Predictor
from covey.state.records import Records
from covey.windows import Dataset, Windows, open_dataset
from edge_agent.learning.baseline import has_own_baseline
from simulations import scorecard
from simulations.engine.pools import Pool
from simulations.engine.run import Run, check_job, running
from simulations.fleet.corpus import find_devices, read_sources
from simulations.fleet.scenario import Scenario
from simulations.fleet.splits import Division, Given, Split
from simulations.report import measures
from simulations.report.measures import Report
from simulations.report.page import write_page
from simulations.studies.compare import compare


def rehearse(
    job: Job,
    devices: Mapping[str, Callable[[Job], Dataset]],
    on_notice: Callable[[Notice], None] = lambda notice: None,
    on_round: Callable[[int], None] = lambda round: None,
) -> Records:
    """The aggregator's records at the end of the job."""
    with running(job, Given(devices), on_notice=on_notice) as run:
        for round in run.rounds():
            on_round(round)
        return run.aggregator.records


def report_on(records: Records, out: Path, test: Dataset | None) -> Report:
    """Writes the model into `out`, and scores that file."""
    status = read_status(records, running=False)
    path = out / ("model.onnx" if status.release else "candidate.onnx")
    path.write_bytes(measures.final_model(records, status))
    EventLog(out).catch_up(records)
    notes = status.notes
    if status.release is None:
        (out / "model.onnx").unlink(missing_ok=True)
        notes.append(f"nothing was released; {status.candidate}")
    troubled = [each for each in status.devices if each.reason and each.state != "offline"]
    notes += [f"{each.id}: {each.reason}" for each in troubled[:10]]
    if offline := sum(each.state == "offline" for each in status.devices):
        notes.append(f"{offline:,} of {len(status.devices):,} devices were offline at the end")
    model = Predictor.from_file(path)
    metrics = evaluate(model, model.job(), test.train) if test else {}
    return Report(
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
) -> Report:
    """Given a pool and `on_compared`, it also sets the other architectures beside this one."""
    split, scenario = split or Split(), scenario or Scenario()
    check_job(job, scenario)
    if on_compared and test is None and not job.data.held_out:
        raise InputError("--compare has no windows to score", "Give --test, or hold some data out.")
    if out.resolve().parent == fleet.resolve():
        raise InputError(f"{out} would be taken for a device next time", "Choose another --out.")
    if out.is_file():
        raise InputError(f"{out} is a file", "Give --out a folder.")
    if split.devices and split.devices < (job.train.min_devices or 0):
        job = replace(job, train=replace(job.train, min_devices=split.devices))
    division = Division(read_sources(fleet, job), split, job.train.seed)
    test_data = open_dataset(test, job, held_out=0) if test else None
    out.mkdir(parents=True, exist_ok=True)
    with running(job, division, scenario, pool, on_notice) as run:
        tracker = measures.Tracker(run, test_data.train if test_data else None)
        for round in run.rounds():
            tracker.after_round()
            on_round(round)
        report = report_on(run.aggregator.records, out, test_data)
        report.notes[:0] = [*division.notes, *_comings_and_goings(run)]
        if test and test.resolve() == fleet.resolve():
            report.notes.append("--test is the training folder, so the score flatters the model")
        report.curve, report.seconds = tracker.curve, run.seconds
        report.mb_per_month = measures.bill_of(run)
        scored = _score(run, report, test, test_data)
    if pool and on_compared:
        report.comparison = compare(job, division, scenario, scored, pool, on_compared)
        failed = [each for each in report.comparison if each.note]
        report.notes += [f"{x.architecture} on {x.devices:,}: {x.note}" for x in failed]
    report.page = str((out / "report.html").resolve())
    write_page(Path(report.page), report, job, split, scenario)
    return report


def _comings_and_goings(run: Run) -> list[str]:
    joined, size = run.aggregator.core.context.roster.by_name, len(run.devices)
    absent = sum(each.name not in joined for each in run.devices)
    never = f"{absent:,} of the fleet's {size:,} devices had not joined by the end"
    replaced = f"the fleet has {size:,} places, and {run.departed:,} devices left and were replaced"
    return [never] * bool(absent) + [replaced] * bool(run.departed)


def _score(run: Run, report: Report, test: Path | None, test_data: Dataset | None) -> list[Windows]:
    """Returns the windows that were scored."""
    job, path = run.job, Path(report.model)
    # A device that sat out, as for absurd readings, says nothing of the model.
    declined = {each.id for each in report.devices if each.state == "declined"}
    devices = measures.scored_devices(run)
    datasets = {each.name: each.view(honest=True).open(job) for each in devices}
    devices = [each for each in devices if each.name not in declined] or devices
    sound = {each.name: datasets[each.name] for each in devices}
    own: scorecard.Models = {}
    if has_own_baseline(job) or job.personal.layers:
        served = {each.name: model for each in devices if (model := run.served(each))}
        own = scorecard.save_own_models(served, path.parent) if served else {}
    fleets = Predictor.from_file(path)
    if test is None:
        report.metrics = scorecard.on_held_out(own or dict.fromkeys(sound, fleets), sound, job)
        report.scored_on = "the training devices' held-out windows"
        if len(run.devices) > measures.SCORED_DEVICES:
            report.scored_on = f"the held-out windows of {len(sound)} of the training devices"
        report.notes += [scorecard.SET_THE_THRESHOLD] * (job.model.task == "anomaly")
    elif own and (metrics := scorecard.on_own_tests(own, find_devices(test, job), job)):
        report.metrics, report.scored_on = metrics, "the test logs, each by its device's model"
    elif own:
        report.notes.append(scorecard.UNMATCHED)
    report.notes += scorecard.personal_notes(own, job, on_held_out=test is None)
    report.notes += caveats(job, report.metrics) + scorecard.scope_advice(datasets, job)
    parts = [test_data.train] if test_data else [each.held_out for each in sound.values()]
    report.confusion = measures.confusion_of(fleets, parts)
    report.spread = measures.spread_of(run, devices, path.read_bytes())
    return parts
