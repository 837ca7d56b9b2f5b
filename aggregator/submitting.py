"""Turns an operator's file into a request: a job, a finished model, or a maintenance export.

Reading and checking happen in the operator's own process, so that the aggregator never waits.
"""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np

from aggregator.build import build
from aggregator.controls import Apply, Label, Propose, Reply, Request
from aggregator.core import Aggregator
from aggregator.fleet.hosted import at_a_gateway
from aggregator.fleet.job_list import read_jobs, records_of
from aggregator.fleet.roster import Device, FleetState
from aggregator.job_file import JobFile
from aggregator.jobs.records import Term
from aggregator.jobs.run import JobRun
from aggregator.jobs.settings import graph_keys
from aggregator.key_file import load_key
from aggregator.moments import moment
from aggregator.remote import send, snapshot
from covey.commands.text import size
from covey.compiler.plan import check_architecture
from covey.compiler.proposal import fit_proposal
from covey.compiler.trial import TrialRun
from covey.data.label_export import read_label_export
from covey.datasets import example_spec
from covey.errors import InputError
from covey.job import Job
from covey.job.section import canonical
from covey.job_file import named_files, parse_job
from covey.logs.names import listed
from covey.privacy.ledger import read_ledger
from covey.revision import Revision, RevisionStore
from covey.stages.rules import check_rule
from covey.state.folder import Database
from covey.state.lock import in_use
from covey.state.records import Records
from covey.wire.fields import MAX_PROPOSAL_BYTES

_PROFILE_SECONDS = 60.0


def apply_job(folder: Path, file: JobFile, by: str, *, dry_run: bool, local: bool = True) -> Reply:
    """A job that is not `local` may name no file that the fleet's jobs do not name already."""
    with snapshot(folder) as records:
        control = application(records, file, local=local)
    return _preview(folder, control) if dry_run else send(folder, control, by)


def application(records: Records, file: JobFile, *, local: bool = True) -> Apply:
    _refuse_at_a_gateway(records)
    loaded = file.start(file.standing(records))
    if not local:
        _refuse_new_files(loaded.job, records)
    # A model that is training already is not asked about again.
    jobs = (each.records(records).need("job", Job) for each in read_jobs(records))
    known = any(x.name == loaded.job.name and not graph_keys(x, loaded.job) for x in jobs)
    check_architecture(loaded.job, ask=not known)
    check_rule(loaded.job.aggregate)
    return Apply(loaded.job, loaded.overrides)


def _refuse_at_a_gateway(records: Records) -> None:
    if records.need("fleet", FleetState).authority:
        raise at_a_gateway()


def _files_of(job: Job) -> list[Path]:
    return [*named_files(job).values(), *map(Path, filter(None, [job.model.start]))]


def _refuse_new_files(job: Job, records: Records) -> None:
    jobs = (each.records(records).need("job", Job) for each in read_jobs(records))
    known = {path for each in jobs for path in _files_of(each)}
    if not known.issuperset(_files_of(job)):
        raise InputError(
            "the job names a file, which would be read or run on the aggregator",
            "Run `covey apply` there.",
        )


def _preview(folder: Path, control: Apply) -> Reply:
    """The aggregator's own core takes the request, and what it would store is thrown away."""
    with Database(folder, "aggregator", to_read=True) as database:
        database.freeze()
        core = Aggregator(None, load_key(folder, Records(database)), database, time.time())
        before = core.runs.get(control.settings.name)
        revision = before.settings.term.revision if before else 0
        core.fleet.take(Request("preview", control))
        reply = core.records.need("reply/preview", Reply)
        if reply.fix is not None:
            raise InputError(reply.text, reply.fix)
        run = core.runs[control.settings.name]
        lines, facts = _forecast(run, revised=0 < revision < run.settings.term.revision)
        if run.settings.job.privacy.epsilon:
            spent = read_ledger(records_of(core.records, run.name)).spent
            lines.append(
                f"Epsilon: {spent:.3g} of {run.settings.job.privacy.epsilon:g} stays spent"
            )
    text = "\n".join([f"Nothing is applied. It would be {reply.text}", *lines])
    return Reply(text, facts=reply.facts | facts)


def _forecast(run: JobRun, *, revised: bool) -> tuple[list[str], dict[str, object]]:
    settings, job = run.settings, run.settings.job
    left = max(0, settings.last_round - run.rounds.progress.round) if settings.last_round else None
    rounds = "with no end" if left is None else f"for up to {left:,} more round(s)"
    work = "serves what is proposed," if job.train.serve_only else f"trains {rounds},"
    lines, carried, setup = [f"It {work} on up to {len(run.participants):,} device(s)"], None, None
    known = run.revising.last.data.channels if run.revising.last else job.data.channels
    if new := [name for name in job.data.channels if name not in known]:
        lines.append(f"A device whose logs lack {listed(new)} takes no part, and keeps its release")
    if run.revisions.profiling and (effect := run.revising.rehearsal()):
        compiled = build(effect)
        carried, setup = compiled.carried, len(compiled.revision) + compiled.weights.nbytes
        lines.append(
            f"Carried over: {carried:.0%} of the new model's {len(compiled.weights):,} weights"
        )
        lines.append(f"Each device downloads about {size(setup)} for the new model, once")
    elif revised:
        carried = 1.0
        lines.append("Carried over: all the weights")
    if (allowance := run.rounds.progress.allowance) and left != 0:
        each = size(allowance.update + allowance.step)
        lines.append(f"The last round cost each of its devices about {each}")
    if revised and (live := run.releases.live):
        lines.append(f"Release {live.number} serves until a new one wins at the gate")
    return lines, {"carried": carried, "setup_bytes": setup, "rounds_left": left}


def _model_of(fleet: Records, name: str | None) -> tuple[Job, Revision | None]:
    """With the revision that it trains, once its devices have described their data."""
    if (job := (records := records_of(fleet, name)).get("job", Job)) is None:
        raise InputError("this gateway has no job yet", "Wait for its aggregator.")
    revisions = RevisionStore(records)
    revisions.load()
    revisions.graph = (records.get("term", Term) or Term()).graph
    own = revisions.current
    return job, revisions[own.whole_id] if own and own.whole_id else own


def read_proposal(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_PROPOSAL_BYTES + 1)
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}", "Name an .onnx file.") from None


def proposal(records: Records, path: Path, job_name: str | None) -> tuple[Propose, TrialRun]:
    job, own = _model_of(records, job_name)
    if own is None:
        raise InputError(
            "the job's devices have not yet described their data, so no model can be judged",
            "`covey status` says what it waits for.",
        )
    if job.model.backbone:
        fix = "Give its trunk as model.backbone, and the devices learn a head for it."
        raise InputError("a finished model can't be proposed to a job of images", fix)
    name, blank = _name_of(path), own.render(np.zeros(own.plan.size, np.float32), 0, {})
    packed, trial = fit_proposal(read_proposal(path), name, job, own, blank)
    return Propose(name, packed, own.graph, job=job.name), trial


def propose_model(folder: Path, path: Path, job_name: str | None, by: str) -> Reply:
    """It waits a while for a job whose devices are still describing their data."""
    read_proposal(path)
    give_up = time.monotonic() + _PROFILE_SECONDS
    while True:
        with snapshot(folder) as records:
            _refuse_at_a_gateway(records)
            if _model_of(records, job_name)[1] or time.monotonic() >= give_up or not in_use(folder):
                control, trial = proposal(records, path, job_name)
                break
        time.sleep(0.5)
    reply, packed = send(folder, control, by), control.revision
    cost = f"It takes {trial.megabytes:.0f} MB, and {trial.milliseconds:.2g} ms for a window here"
    facts = {"memory_mb": trial.megabytes, "window_ms": trial.milliseconds, "bytes": len(packed)}
    text = f"{reply.text}. {cost}, and each device downloads {size(len(packed))}"
    return Reply(text, facts=reply.facts | facts)


def labelling(
    records: Records,
    path: Path,
    job_name: str | None,
    columns: Mapping[str, str],
    settings: Sequence[str],
) -> Label:
    """`settings` change how this file is read, and not the job."""
    if not path.is_file():
        raise InputError(f"{path} is not a file", "Name the export, such as labels.csv.")
    (job, own), roster = _model_of(records, job_name), records.each("device/", Device)
    classes, data = own.profile.classes if own else job.model.classes, job.data
    if settings:
        data = parse_job(msgspec.json.decode(msgspec.json.encode(canonical(job))), settings).data
    if life := example_spec(job).life:
        classes = tuple(each for each in (*life.failures, *life.replacements) if each.isalpha())
    names = {each.name for each in roster}
    ranges = read_label_export(path, data, names, classes, columns, events=bool(life))
    for name in {x.name for x in roster if x.revoked} - {x.name for x in roster if not x.revoked}:
        ranges.pop(name, None)
    return Label(_name_of(path), ranges, job=job.name)


def send_labels(
    folder: Path,
    path: Path,
    job_name: str | None,
    columns: Mapping[str, str],
    by: str,
    settings: Sequence[str] = (),
) -> Reply:
    with snapshot(folder) as records:
        control = labelling(records, path, job_name, columns, settings)
    reply = send(folder, control, by)
    if not (every := [each for own in control.ranges.values() for each in own]):
        return reply
    first, last = (
        moment(x.start)[:16].replace("T", " ") if x.dated else f"{x.start:g} s"
        for x in (min(every), max(every))
    )
    labels = listed(sorted({each.label or "failed" for each in every}))
    return Reply(f"{reply.text}\nThey start from {first} to {last}: {labels}", facts=reply.facts)


def _name_of(path: Path) -> str:
    return path.name.encode(errors="replace").decode()[:100]
