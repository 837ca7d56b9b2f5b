"""Writes fleets that were killed in the middle of their work, for `test_stored_state.py`.

Run it when a release brings a new format, to write that format's folder beside this file:

    PYTHONPATH=.:tests python tests/stored/make.py

Leave the earlier folders as they are: each was written by its own release's version of this script.
The cores run in virtual time, to stop at an exact moment, over real state folders. The keys are
made for the purpose, and protect nothing.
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
from types import SimpleNamespace

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
from msgspec.structs import replace
from support.fleet import TappedWorld
from support.gateways import GatewayHost
from support.live import reading
from support.logs import job_text, write_log
from support.processes import covey, covey_json

from aggregator.brokers.choice import BrokerLocation
from aggregator.controls import Request, Rollback
from aggregator.monitoring.tensorboard import EventLog
from covey.data.store import Payload
from covey.datasets import open_dataset
from covey.events import Tick
from covey.job_file import load_job
from covey.state.folder import FORMAT_VERSION, Database, load_secret
from covey.wire.instructions import Train
from covey.wire.messages import Order, Report
from edge_agent.jobs.runtime import Runtime
from edge_agent.model_files import ModelFiles
from edge_agent.serving.recording import Recording
from edge_agent.settings import load_identity
from simulations.virtual import AggregatorHost, DeviceHost

LONG_AGO = 1_750_000_000
BROKER = BrokerLocation("mqtt://127.0.0.1:20001", port=20001)
SMALL = "steps = 3\n[model.options]\nwidth = 8\ndepth = 1\n"


class Server:
    """What the shell does for an aggregator or a gateway, before its core starts and after."""

    def boot(self, name):
        self.folder = Path(name)
        self.folder.mkdir(exist_ok=True)
        self.secret = load_secret(self.folder / "aggregator.key")
        self.store = Database(self.folder, "aggregator", create=True)
        super().start()
        self.core.records.put("broker", BROKER)
        self.core.records.put("console", "")
        self.feed(Tick())

    def token(self, gateway=False):
        """It expired long ago, so it can't bring back a device that an upgrade forgot."""
        token = super().token(os.urandom(8), LONG_AGO + 86400, gateway=gateway)
        return replace(token, broker=BROKER.url)


class Aggregator(Server, AggregatorHost):
    def start(self):
        self._chance = SimpleNamespace(randbytes=os.urandom)  # Seeded noise marks a rehearsal.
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
            recording = Recording(None, folder / "logs", lambda data, windows: None)
            recording.inbox.put([Payload("plant/pump", row, self.world.now) for row in rows])
            open_data = recording.open
        else:
            log = write_log(Path("logs", folder, "log.csv"), number, rows=64)
            open_data = partial(open_dataset, log.parent, cache=folder / "logs" if cache else None)
        identity = load_identity(folder, (server or self.aggregator).token(), folder.name, tags)

        class Device(DeviceHost):
            def swap(self, job, model):
                super().swap(job, model)
                ModelFiles(folder).swap(job, self.core.jobs.runs[job].models.job.name, model)

        host = Device(self.world, identity, open_data, Runtime())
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
        addresses = {host.core.session.address for host in unheard}
        self.world.lose = lambda address, message: (
            (isinstance(message, Report) and message.answer and address in addresses)
            or (isinstance(message, Order) and deaf(address))
        )
        self.world.run(lambda: False, 3)
        assert all(
            host.core.run.outbox.answer and host.core.run.outbox.residual().any()
            for host in unheard
        )


def mid_round():
    compressed = "[compression]\nupdate_bytes = 60\nstep_bytes = 100\n"
    fleet = Fleet(5, 9, compressed + "[release]\nevery = 2\nstages = []\n")
    site = Gateway(fleet.aggregator, "depot")
    fleet.hosts.append(site)
    fleet.add(0, cache=True)
    sensors, corrupted = fleet.add(1, sensors=True, source="topic"), fleet.add(2)
    fleet.add(3, site)
    behind = fleet.add(4, site)
    rounds = fleet.core.run.rounds
    fleet.until(lambda: (live := fleet.core.run.releases.live) and live.number == 2)
    fleet.until(lambda: not rounds.open[-1].answered)  # So that the reset discards no update.
    fleet.aggregator.feed(Request("1", Rollback(1, True), "operator, on the command line"))
    fleet.core.records.delete("reply/1")
    fleet.until(lambda: rounds.progress.round == 7)
    fleet.settle()
    # A fault in its memory makes the next weights fail their hash.
    identity, weights = corrupted.core.run.models._newest
    corrupted.core.run.models._newest = identity, bytes(len(weights))
    known = fleet.core.run.participants[corrupted.core.session.address]
    fleet.run_on(
        [sensors, behind],
        lambda address: address == known.address and known.reported.wants_snapshot,
    )
    assert (
        known.reported.wants_snapshot
        and rounds.progress.restart
        and len(rounds.open[-1].answered) == 1
    )
    return fleet


def masked_sum():
    privacy = (
        '[privacy]\nsecure_aggregation = true\nepsilon = 8\nclasses = ["idle", "run", "stall"]\n'
    )
    privacy += "normalisation = { flow = [12, 2], heat = [307, 14] }\n"
    fleet = Fleet(3, 4, privacy + '[release]\nevery = 2\nstages = []\nrule = "always"\n')
    _, unheard, deaf = map(fleet.add, range(3))
    rounds = fleet.core.run.rounds
    fleet.world.lose = lambda address, message: (
        address == deaf.core.session.address
        and isinstance(getattr(message, "instruction", None), Train)
        and message.instruction.round == 3
    )
    fleet.until(lambda: rounds.progress.round == 2 and rounds.open)
    fleet.until(lambda: isinstance(rounds.open[-1].exchange.instruction, Train))
    fleet.settle()
    fleet.run_on([unheard], lambda address: address == deaf.core.session.address)
    assert fleet.core.run.releases.live and len(rounds.open[-1].answered) == 1
    return fleet


def canaries():
    release = '[release]\nstages = [0.5]\nsoak = 2\nrule = "always"\n'
    fleet = Fleet(4, 4, release + '[cohorts]\ntag = "city"\nrounds = 2\n')
    for number, city in enumerate(["lima", "lima", "oslo", "oslo"]):
        fleet.add(number, city=city)
    catalogue, rollout = fleet.core.run.releases.catalogue, fleet.core.run.rollout.state
    fleet.until(lambda: catalogue.cohorts)
    fleet.settle()
    fleet.until(lambda: rollout.canaries and rollout.phase == "soak")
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
    for path in folder.glob("*/logs/**/*.db"):  # A store and its views name the folder of the logs.
        with closing(sqlite3.connect(path, isolation_level=None)) as rows:
            rows.execute("UPDATE sources SET record = replace(record, ?, '/FLEET')", [str(folder)])
            rows.execute("VACUUM")
    for path in folder.rglob("*-shm"):  # SQLite rebuilds it from the log.
        path.unlink()
    with tempfile.TemporaryDirectory() as scratch:  # Reading a database would fold its log in.
        copy = shutil.copytree(folder, Path(scratch, "fleet"))
        shown = {key.parent.name: shown_by(key.parent) for key in copy.glob("*/aggregator.key")}
    (folder / "shown.json").write_text(json.dumps(shown, indent=1, sort_keys=True) + "\n")
