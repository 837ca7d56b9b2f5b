"""Thousands of devices in one process, for the benchmarks of a large fleet.

Each is the agent's real core, with its own key and its own TLS connection. Only its logs and its
training are left out: it answers a round with a random change, coded by the real codec. Or given
some logs, it answers as one of their devices does, whose work is then done once for all its copies.
"""

import collections
import contextlib
import functools
import multiprocessing
import os
import random
import resource
import time
import zlib
from unittest import mock

import numpy as np
from msgspec.structs import replace

from covey.algorithms.algorithm import Change
from covey.codec import Codec
from covey.datasets import open_dataset
from covey.events import Connected, Publish, Save, Tick
from covey.profile import Summary
from covey.reactor import Reactor
from covey.revision import RevisionStore
from covey.state.records import MemoryStore
from covey.wire.answers import Scores, Tally, Update
from covey.wire.chunks import as_blob
from covey.wire.link import Link
from covey.wire.messages import Verdict
from covey.wire.token import decode_token
from edge_agent.core import Agent
from edge_agent.daemon import steer_link
from edge_agent.jobs.outbox import Outbox
from edge_agent.jobs.runtime import Runtime
from edge_agent.jobs.work import Assess, Fit, Install, Installed, Measure, Survey, Surveyed, Work
from edge_agent.jobs.worker import Worker
from edge_agent.session.identity import Identity
from edge_agent.settings import BrokerRoute
from simulations.engine.shortcuts import SharedMemo

CLASSES = 18
"""With these, the default `cnn` has 32,000 weights."""
_SUMMARY = Summary(180, 36, (0.0,) * 6, (1.0,) * 6, {f"c{each}": 10 for each in range(CLASSES)})
_EACH = (2,) * CLASSES
_VARIANTS = 16
_IDLE_SECONDS = 20.0
_DIALS_AT_ONCE = 60


@functools.lru_cache(4 * _VARIANTS)
def _payload(codec: Codec, size: int, variant: int) -> bytes:
    change = np.random.default_rng(variant).laplace(0, 1e-3, codec.size).astype(np.float32)
    return codec.encode(change, size)


class _ReadyMade(Outbox):
    """Sends one of a few updates that are already coded, and counts the accepted ones."""

    accepted = 0
    revisions: RevisionStore
    name: str

    def put_update(self, round, change, *_):
        chance = random.Random(f"{self.name} {round.round}")
        payload = _payload(self.revisions.codec, round.update_bytes, chance.randrange(_VARIANTS))
        # A scale of its own makes each update differ, so that no cache can spare its decoding.
        scale = np.frombuffer(payload, "<f4", 1) * np.float32(chance.uniform(0.5, 2))
        payload = scale.tobytes() + payload[4:]
        self._records.put_bytes("payload", payload)
        self.put(Update(round.id, change.examples, change.loss, as_blob(payload)))

    def settle(self, receipt, codec):
        if isinstance(self.answer, Update) and self.answer.id == receipt.id:
            self.accepted += receipt.verdict is Verdict.ACCEPTED
        super().settle(receipt, codec)


class StandIn:
    """One device: the agent's core on a real connection, with made-up results for its work."""

    def __init__(self, name, token, process):
        self.identity, self.store = Identity(name, os.urandom(32), token), MemoryStore()
        now = process.reactor.now()
        self.core = Agent(self.identity, self.store, random.Random(), now, memo=process.memo)
        outbox = self.core.run.outbox
        outbox.revisions, outbox.name = self.core.run.models.revisions, name
        self.link, self.process, self.due = Link(process.reactor), process, 0.0
        self._steered = None
        self.in_training = self.unsent = None
        self.connections = 0

    def step(self, *events):
        core, link, now = self.core, self.link, self.process.reactor.now()
        events = [*events, *link.poll(), *[Tick()] * (now >= core.wake_at)]
        for event in events:
            self.connections += isinstance(event, Connected)
            for effect in core.handle(event, now):
                if isinstance(effect, Save):
                    self.store.apply(effect)
                elif isinstance(effect, Publish):
                    (link.publish if self.unsent is None else self.unsent.append)(effect)
                elif isinstance(effect, Work) and (outcome := self._work(effect)):
                    events.append(outcome)
        if self._steered != (wanted := (core.session.inbox, core.session.schedule.awake)):
            self._steered = wanted
            steer_link(link, core, BrokerRoute(), self.identity)
        if link.wake_at <= now:
            return self.step()
        idle = link.connected and not link.queued
        self.due = min(core.wake_at, now + _IDLE_SECONDS if idle else link.wake_at)

    def _work(self, work):
        match work:
            case Survey() | Measure() | Assess() if self.process.sources:
                return self.process.real_work(self.identity.name, work)
            case Survey():
                return Surveyed(work.job, _SUMMARY)
            case Fit() if work.instruction.round == self.process.held_round:
                self.in_training = Change(work.model.weights, _SUMMARY.train, 1.0)
            case Fit():
                return Change(work.model.weights, _SUMMARY.train, 1.0)
            case Assess():
                rival = Tally(2.0, _EACH, _EACH) if work.rival else None
                return Scores(work.instruction.id, _EACH, 30.0, Tally(1.0, _EACH, _EACH), rival)
            case Install():
                return Installed(work.release)


class LoadProcess:
    """The devices of one process. Its public methods can be called through `LoadProcesses`."""

    def __init__(self, names, token, held_round, logs):
        self.sources, self._runtime = sorted(logs.iterdir()) if logs else [], Runtime()
        self._workers, self._outcomes = {}, {}
        self.reactor, self.memo, self.held_round = Reactor(), SharedMemo(), held_round
        self._devices = [StandIn(name, token, self) for name in names]
        self._by_link = {device.link: device for device in self._devices}
        self._due, self._sweep_at = collections.deque(), 0.0
        self._started = 0

    def real_work(self, name, work):
        source = self.sources[zlib.crc32(name.encode()) % len(self.sources)]
        if source not in self._workers:
            logs = functools.partial(open_dataset, source)
            self._workers[source] = Worker(source.name, logs, self._runtime, lambda model: None)
        if isinstance(work, Survey):
            key = source, work.profiling, bool(work.revision), bool(work.served)
        else:
            key = source, work.instruction
        if key not in self._outcomes:
            self._outcomes[key] = self._workers[source].run(work)
        outcome = self._outcomes[key]
        return replace(outcome, job=work.job) if isinstance(outcome, Surveyed) else outcome

    def turn(self):
        now = self.reactor.now()
        if not self._due and now >= self._sweep_at:
            started = self._devices[: self._started]
            self._started += max(0, _DIALS_AT_ONCE - sum(not x.link.connected for x in started))
            self._due += (x for x in self._devices[: self._started] if x.due <= now)
            self._sweep_at = now + 0.2
        for _ in range(min(len(self._due), 20)):
            self._due.popleft().step()
        for key, _ in self.reactor.selector.select(0 if self._due else 0.02):
            key.data()
            if link := getattr(key.data, "__self__", None):  # Or else a dial has woken the reactor.
                self._by_link[link].step()

    def count(self):
        devices = self._devices
        return collections.Counter(
            online=sum(
                d.core.session.schedule.acknowledged and d.core.session.enrolled for d in devices
            ),
            connections=sum(d.connections for d in devices),
            in_training=sum(d.in_training is not None for d in devices),
            accepted=sum(d.core.run.outbox.accepted for d in devices),
            serving=sum(d.core.run.release.live.number > 0 for d in devices),
        )

    def sign(self):
        """End the held round's training, but send nothing yet. Returns an update's size."""
        for device in self._devices:
            device.unsent, change, device.in_training = [], device.in_training, None
            device.step(change)
        return len(self._devices[0].unsent[0].payload)

    def send(self, keep_back):
        for device in self._devices[keep_back:]:
            if device.unsent is not None:
                unsent, device.unsent = device.unsent, None
                for message in unsent:
                    device.link.publish(message)
                device.link.poll()


def _serve(pipe, names, token, held_round, logs):
    with mock.patch("edge_agent.jobs.run.Outbox", _ReadyMade):
        process = LoadProcess(names, decode_token(token), held_round, logs)
        while True:
            process.turn()
            if pipe.poll():
                method, arguments = pipe.recv()
                pipe.send(getattr(process, method)(*arguments))


class LoadProcesses:
    """The parent's handle on every `LoadProcess`."""

    def __init__(self, pipes, pids):
        self._pipes, self.pids = pipes, pids

    def call(self, method, *arguments):
        for pipe in self._pipes:
            pipe.send((method, arguments))
        return [pipe.recv() for pipe in self._pipes]

    def count(self):
        return sum(self.call("count"), collections.Counter())

    def until(self, condition, seconds=900):
        """How long the condition took to hold of their counts."""
        start = time.monotonic()
        while not condition(counts := self.count()):
            assert time.monotonic() < start + seconds, f"timed out: {counts}"
            time.sleep(0.5 if seconds <= 900 else 3)
        return time.monotonic() - start


@contextlib.contextmanager
def stand_ins(token, devices, processes, held_round=0, logs=None):
    """In `held_round`, devices train until they are told to `sign`, and then to `send`."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
    names, pipes, children = [f"device-{each:06}" for each in range(devices)], [], []
    try:
        for index in range(processes):
            ours, theirs = multiprocessing.Pipe()
            arguments = theirs, names[index::processes], token, held_round, logs
            children.append(multiprocessing.Process(target=_serve, args=arguments, daemon=True))
            children[-1].start()
            theirs.close()
            pipes.append(ours)
        yield LoadProcesses(pipes, [child.pid for child in children])
    finally:
        for child in children:
            child.kill()
            child.join()
