"""Writes fleets that were killed in the middle of their work, for `test_stored_state.py`.

It runs against the release that writes the format, not against today's code. For format 1 that is
commit db7bba9. With that release checked out at RELEASE:

    PYTHONPATH=RELEASE:RELEASE/tests python tests/stored/make.py

For a new format, port it to the release that brings that format, and leave the earlier folders as
they are. The cores run in virtual time, to stop at an exact moment, over real state folders. The
keys are made for the purpose, and protect nothing.
"""

import hashlib
import json
import multiprocessing
import os
import shutil
import signal
import sqlite3
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
from edge_agent.learning.worker import Trainers
from msgspec.structs import replace
from support.fleet import TappedWorld
from support.gateways import GatewayHost
from support.live import reading
from support.logs import job_text, write_log
from support.processes import covey, covey_json

from aggregator.brokers.choice import Doorway
from aggregator.controls import Request, Rollback
from aggregator.monitoring.tensorboard import EventLog
from covey.datasets import open_dataset
from covey.events import Tick
from covey.job_file import load_job
from covey.state.folder import FORMAT_VERSION, Database, load_secret
from covey.wire.instructions import Train
from covey.wire.messages import Order, Report
from edge_agent.jobs.installer import swap_file
from edge_agent.serving.recording import Recording
from edge_agent.settings import load_identity
from simulations.virtual import AggregatorHost, DeviceHost

LONG_AGO = 1_750_000_000
DOORWAY = Doorway("mqtt://127.0.0.1:20001", port=20001)
SMALL = "steps = 3\n[model.options]\nwidth = 8\ndepth = 1\n"


class Server:
    """What the shell does for an aggregator or a gateway, before its core starts and after."""

    def boot(self, name):
        self.folder = Path(name)
        self.folder.mkdir(exist_ok=True)
        self.secret = load_secret(self.folder / "aggregator.key")
        self.store = Database(self.folder, "aggregator", create=True)
        super().start()
        self.core.context.entropy = os.urandom
        self.core.context.records.put("doorway", DOORWAY)
        self.core.context.records.put("console", "")
        self.feed(Tick())

    def token(self, gateway=False):
        """It expired long ago, so it can't bring back a device that an upgrade forgot."""
        token = super().token(os.urandom(8), LONG_AGO + 86400, gateway=gateway)
        return replace(token, broker=DOORWAY.url)


class Aggregator(Server, AggregatorHost):
    def start(self):
        self.boot("aggregator")


class Gateway(Server, GatewayHost):
    def start(self):
        (own := Path("depot/uplink")).mkdir(parents=True)
        self.identity = load_identity(own, self.identity.token, "depot", {})
        self.boot("depot")


class Fleet:
    def __init__(self, devices, rounds, tables):
        Path("job.toml").write_text(job_text(rounds, devices, "mlp") + SMALL + tables)
        self.world = TappedWorld(0)
        self.world.now = LONG_AGO
        self.aggregator = Aggregator(self.world, load_job(Path("job.toml"), ()))
        self.aggregator.start()
        self.core, self.hosts = self.aggregator.core, [self.aggregator]

    def add(self, number, server=None, sensors=False, cache=False, **tags):
        (folder := Path(f"pump-{number}")).mkdir()
        if sensors:
            random = np.random.default_rng(number)
            rows = [json.dumps(reading(row, random)).encode() for row in range(240)]
            recording = Recording(None, folder / "logs", lambda windows: None)
            recording.inbox.put([("plant/pump", row) for row in rows], self.world.now)
            open_data = recording.open
        else:
            log = write_log(Path("logs", folder, "log.csv"), number, rows=64)
            open_data = partial(open_dataset, log.parent, cache=folder / "logs" if cache else None)
        identity = load_identity(folder, (server or self.aggregator).token(), folder.name, tags)

        class Device(DeviceHost):
            def swap(self, model):
                super().swap(model)
                swap_file(folder / "model.onnx", model)

        host = Device(self.world, identity, open_data, Trainers())
        host.store = Database(folder, "agent", create=True)
        host.start()
        self.hosts.append(host)
        return host

    def until(self, condition):
        assert self.world.run(condition, 3600)

    def settle(self):
        """What comes after this is only in each database's write-ahead log, as after any kill."""
        for host in self.hosts:
            host.store.commit()
            host.store._db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")

    def run_on(self, unheard, deaf):
        """For a few seconds, lose the answers of `unheard`, and what orders `deaf` picks."""
        addresses = {host.core.voice.address for host in unheard}
        self.world.lose = lambda address, message: (
            (isinstance(message, Report) and message.answer and address in addresses)
            or (isinstance(message, Order) and deaf(address))
        )
        self.world.run(lambda: False, 3)
        assert all(
            host.core.outbox.answer and host.core.outbox.residual().any() for host in unheard
        )


def mid_round():
    compressed = "[compression]\nupdate_bytes = 60\nstep_bytes = 100\n"
    fleet = Fleet(5, 9, compressed + "[release]\nevery = 2\nstages = []\n")
    site = Gateway(fleet.aggregator, "depot")
    fleet.hosts.append(site)
    fleet.add(0, cache=True)
    sensors, astray = fleet.add(1, sensors=True, source="topic"), fleet.add(2)
    fleet.add(3, site)
    behind = fleet.add(4, site)
    training = fleet.core.training
    fleet.until(lambda: (live := fleet.core.rollout.live) and live.number == 2)
    fleet.until(lambda: not training.poll.answered)  # So that the reset discards no update.
    fleet.aggregator.feed(Request("1", Rollback(1, True), "operator, on the command line"))
    fleet.core.context.records.delete("reply/1")
    fleet.until(lambda: training.progress.round == 7)
    fleet.settle()
    # A fault in its memory makes the next weights fail their hash.
    identity, weights = astray.core.holdings._newest
    astray.core.holdings._newest = identity, bytes(len(weights))
    known = fleet.core.context.roster.by_name["pump-2"]
    fleet.run_on([sensors, behind], lambda address: address == known.address and known.astray)
    assert known.astray and training.progress.era and len(training.poll.answered) == 1
    return fleet


def masked_sum():
    privacy = (
        '[privacy]\nsecure_aggregation = true\nepsilon = 8\nclasses = ["idle", "run", "stall"]\n'
    )
    privacy += "normalisation = { flow = [12, 2], heat = [307, 14] }\n"
    fleet = Fleet(3, 4, privacy + '[release]\nevery = 2\nstages = []\nrule = "always"\n')
    _, unheard, deaf = map(fleet.add, range(3))
    training = fleet.core.training
    fleet.world.lose = lambda address, message: (
        address == deaf.core.voice.address
        and isinstance(getattr(message, "task", None), Train)
        and message.task.round == 3
    )
    fleet.until(lambda: training.progress.round == 2 and training.poll)
    fleet.until(lambda: isinstance(training.poll.task, Train))
    fleet.settle()
    fleet.run_on([unheard], lambda address: address == deaf.core.voice.address)
    assert fleet.core.rollout.live and len(training.poll.answered) == 1
    return fleet


def canaries():
    release = '[release]\nstages = [0.5]\nsoak = 2\nrule = "always"\n'
    fleet = Fleet(4, 4, release + '[cohorts]\ntag = "city"\nrounds = 2\n')
    for number, city in enumerate(["lima", "lima", "oslo", "oslo"]):
        fleet.add(number, city=city)
    pipeline = fleet.core.rollout.pipeline
    fleet.until(lambda: pipeline.cohorts)
    fleet.settle()
    fleet.until(lambda: pipeline.canaries and pipeline.phase == "soak")
    return fleet


def run_and_die(story, folder):
    os.chdir(folder)
    fleet = story()
    for host in fleet.hosts:
        host.store.commit()
        if isinstance(host, Server):
            EventLog(host.folder).catch_up(host.records)
    os.kill(os.getpid(), signal.SIGKILL)


def shown_by(state):
    """What this release prints of a state folder."""
    shown = {name: covey_json(name, "--state", state) for name in ("status", "releases", "audit")}
    shown["exports"] = {}
    for number in filter(None, (each["release"] for each in shown["releases"]["releases"])):
        covey("export", "--state", state, "--release", number, "-o", state / "out.onnx")
        shown["exports"][number] = hashlib.sha256((state / "out.onnx").read_bytes()).hexdigest()
    return shown


for story in (mid_round, masked_sum, canaries):
    home = Path(__file__).resolve().with_name(f"format-{FORMAT_VERSION}")
    folder = home / story.__name__.replace("_", "-")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    child = multiprocessing.get_context("fork").Process(target=run_and_die, args=(story, folder))
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    for path in folder.glob("*/logs/rows.db"):
        with closing(sqlite3.connect(path, isolation_level=None)) as rows:
            rows.execute("UPDATE settings SET text = replace(text, ?, '/FLEET')", [str(folder)])
            rows.execute("VACUUM")
    for path in folder.rglob("*-shm"):  # SQLite rebuilds it from the log.
        path.unlink()
    with tempfile.TemporaryDirectory() as scratch:  # Reading a database would fold its log in.
        copy = shutil.copytree(folder, Path(scratch, "fleet"))
        shown = {key.parent.name: shown_by(key.parent) for key in copy.glob("*/aggregator.key")}
    (folder / "shown.json").write_text(json.dumps(shown, indent=1, sort_keys=True) + "\n")
