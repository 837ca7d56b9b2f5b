"""Power cuts in which writes that were not synced are lost or torn.

A real aggregator and a real agent run a job under strace. Each cut is at a seeded place in one's
calls. The production code then opens what the disk may hold, and must have all that the process had
said on the wire by then.
"""

import hashlib
import random
import shutil

import pytest
from support.logs import job_text
from support.power_cuts import Disk, published, read_calls, traced
from support.processes import COVEY, Processes, children_of, need
from support.wiretap import Wiretap

from aggregator import recovery
from aggregator.core import Aggregator
from aggregator.key_file import load_key
from aggregator.remote import snapshot
from aggregator.tokens import mint, new_issue
from covey.errors import CoveyError
from covey.state.folder import Database, load_secret
from covey.state.records import Records
from covey.wire.answers import Update
from covey.wire.messages import Join, Order, Report, Verdict, Welcome
from covey.wire.topics import parse
from edge_agent.core import Agent
from edge_agent.settings import load_identity

CUTS_A_SIDE = 500


@pytest.fixture(scope="module")
def run(tmp_path_factory, pump_logs):
    need("strace")
    fleet = Processes(folder := tmp_path_factory.mktemp("traced"))
    (job := folder / "job.toml").write_text(
        job_text(12, 1) + "[release]\nevery = 3\nrule = 'always'"
    )
    try:
        flags = "--broker", f"mqtt://127.0.0.1:{fleet.mosquitto()}", "--console", "off"
        serve = *COVEY, "serve", job, "--state", fleet.state, *flags
        fleet.start("aggregator", *traced(folder / "aggregator.trace"), *serve)
        fleet.says("aggregator", "serving ")
        with snapshot(fleet.state) as records:  # `covey token` would write, outside the trace.
            token = mint(fleet.state, records, new_issue(0, 0)).encode()
        agent = "agent", "--state", folder / "pump", "--data", pump_logs / "pump-0", "--join", token
        fleet.start("pump", *traced(folder / "pump.trace"), *COVEY, *agent)
        fleet.says("aggregator", "the job is done")
    finally:
        for name in ("pump", "aggregator"):
            for child in children_of(fleet.running[name].pid) if name in fleet.running else ():
                child.terminate()
                fleet.running[name].wait(60)
        fleet.stop()
    fleet.calls = {x: [*read_calls(folder / f"{x}.trace")] for x in ("pump", "aggregator")}
    fleet.tap, fleet.opened = Wiretap(load_secret(fleet.state / "aggregator.key")), {}
    for side, calls in fleet.calls.items():
        disk = Disk(folder / side)
        for call in calls:
            disk.take(call)
        said(fleet, disk)
    return fleet


def said(run, disk):
    messages = [each for stream in disk.sent.values() for each in published(stream)]
    for each in messages:
        if each not in run.opened:
            run.opened[each] = run.tap.read(*each)
    return [(parse(each[0])[0], run.opened[each]) for each in messages]


def orders_taken(run, disk):
    """The newest that had reached the process."""
    heard = (run.opened.get(each) for stream in disk.heard.values() for each in published(stream))
    return max((each.seq for each in heard if isinstance(each, Order)), default=0)


def check_aggregator(folder, messages, *_):
    assert recovery.recover(folder, 0.0) == "", "a power cut must damage nothing"
    with Database(folder, "aggregator", create=True) as database:
        core = Aggregator(None, load_key(folder, Records(database)), database, 0.0)
    orders = [(address, each) for address, each in messages if isinstance(each, Order)]
    assert {x for x, each in messages if isinstance(each, Welcome)} <= {*core.fleet.roster.devices}
    for address, order in orders:
        device = core.fleet.roster.devices[address]
        assert device.sent >= order.seq and device.heard >= order.heard
        if order.receipt:
            assert device.account(0).receipt == order.receipt or device.heard > order.heard
        if order.release:
            assert core.run.releases.numbered(order.release.number).release.digest == (
                order.release.digest
            )
    if orders:
        trained = {x.instruction.id for _, x in orders if hasattr(x.instruction, "restart")}
        taken = {
            x.receipt.id for _, x in orders if x.receipt and x.receipt.verdict is Verdict.ACCEPTED
        }
        stored = sum(
            len(poll.answered) for poll in core.run.polls.by_id.values() if poll.id in taken
        )
        assert core.run.rounds.progress.round + stored >= len(trained & taken)


def check_device(folder, messages, digests, taken):
    if not any(isinstance(each, Join | Report) for _, each in messages):
        with Database(folder, "agent", create=True) as database:
            return database.check()
    with Database(folder, "agent", create=True) as database:
        database.check()
        core = Agent(load_identity(folder, None, None, {}), database, random.Random(), 0.0)
        residual = core.run.outbox.residual()
    assert {address for address, _ in messages} == {core.session.address}
    for report in (each for _, each in messages if isinstance(each, Report)):
        stored = core.session.enrolment._stored.seq
        assert stored >= report.seq and core.run.release.live.number >= report.release
        if report.release:
            for name in ("model.onnx", "jobs/pumps/model.onnx"):
                digest = hashlib.sha256((folder / name).read_bytes()).digest()
                assert digests[digest] >= report.release
        if isinstance(report.answer, Update):
            assert residual is not None
            # It is still held, unless an order has come since, which may have settled it.
            assert core.run.outbox.answer == report.answer or taken > report.seen


def cut_power(run, side, tmp_path, count, **disk_options):
    """Most cuts come just before a sync, when the most is at stake, or just after it has spoken."""
    chance, calls = random.Random(side), run.calls[side]
    tense = [i for i, call in enumerate(calls) if call[0].endswith("sync")]
    tense += [i + 1 for i, call in enumerate(calls[:-1]) if call[0] == "sendto"]
    writes = [i for i, call in enumerate(calls) if call[0] != "openat" and i > tense[0]]
    places = sorted(chance.choice(chance.choice([tense, tense, writes])) for _ in range(count))
    orders = (each for each in run.opened.values() if isinstance(each, Order))
    digests = {each.release.digest: each.release.number for each in orders if each.release}
    disk, done, out = Disk(run.folder / side, **disk_options), 0, tmp_path / "remains"
    for place in places:
        for call in calls[done:place]:
            disk.take(call)
        done = place
        shutil.rmtree(out, ignore_errors=True)
        disk.write_remains(out, chance)
        out.mkdir(exist_ok=True)
        check = check_device if side == "pump" else check_aggregator
        check(out, said(run, disk), digests, orders_taken(run, disk))
    return said(run, disk)


@pytest.mark.parametrize("side", ["aggregator", "pump"])
def test_nothing_that_was_acknowledged_is_lost(run, side, tmp_path):
    messages = cut_power(run, side, tmp_path, CUTS_A_SIDE)
    assert sum(isinstance(each, Order | Report) for _, each in messages) > 12


@pytest.mark.parametrize("side", ["aggregator", "pump"])
def test_a_disk_that_ignores_syncs_fails_the_same_checks(run, side, tmp_path):
    with pytest.raises((AssertionError, CoveyError, OSError)):
        cut_power(run, side, tmp_path, 50, obeys_sync=False)


def test_with_the_power_on_the_model_of_the_disk_is_the_disk(run, tmp_path):
    disk = Disk(real := run.folder / "pump")
    for call in run.calls["pump"]:
        disk.take(call)
    disk.write_remains(out := tmp_path / "remains")
    for name in ("state.db", "device.key", "model.onnx", "jobs/pumps/model.onnx"):
        assert (out / name).read_bytes() == (real / name).read_bytes()
