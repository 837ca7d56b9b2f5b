"""Does the devices' slow work: here if it is quick, and in a pool if it is not.

Work is handed out when a core asks for it, and collected at its virtual finish. Each device's work
runs in the order that it was asked for, so where it ran never shows in the result.
"""

import threading
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from covey.job import Job
from edge_agent.jobs.work import Outcome, Work
from simulations.engine.pools import Pool
from simulations.engine.shortcuts import SharedRuntime
from simulations.engine.worker import NeedsDiskError, SimulatedWorker, WorkerResources
from simulations.fleet.splits import FleetData

WARM_UP_SECONDS = 1.5
"""Processes are started only once the work has cost about what starting them does."""
_QUICK_SECONDS = 0.001
_BATCH_SECONDS = 0.1
_BATCH_MOST = 64

_thread = threading.local()


class WorkOwner(Protocol):
    """A device, as the scheduler sees it."""

    worker: SimulatedWorker
    pending: "WorkItem | None"
    """Its work that is not yet done. In the pool, that has the newest copy of its worker."""


@dataclass(eq=False, slots=True)
class WorkItem:
    """Work that has been submitted. `WorkScheduler.collect` gives its outcome."""

    owner: WorkOwner
    work: Work | None
    """None once it is done, so that it holds no weights."""
    days: float
    outcome: Outcome | None = None
    batch: "_Batch | None" = None


class _Request(NamedTuple):
    worker: SimulatedWorker
    work: Work
    days: float


class _Reply(NamedTuple):
    worker: SimulatedWorker
    outcome: Outcome
    seconds: float


class _Shared(NamedTuple):
    fleet: FleetData
    job: Job


@dataclass(eq=False, slots=True)
class _Batch:
    items: list[WorkItem] = field(default_factory=list)
    requests: list[_Request] = field(default_factory=list)
    seconds: float = 0.0
    future: Any = None


class WorkScheduler:
    """Runs each piece of work in this process, or in a batch in the pool, by its usual cost."""

    def __init__(self, resources: WorkerResources, fleet: FleetData, pool: Pool | None) -> None:
        self._resources, self._fleet = resources, fleet
        useful = pool is not None and (pool.workers > 1 or not pool.costly_start)
        self._pool = pool if useful else None
        self._shared: object = None
        self._costs: dict[type, float] = {}
        self._needs_disk: set[type] = set()
        """Kinds of work that need the device's disk."""
        self._filling = _Batch()
        self._here: list[WorkItem] = []
        """It waits until one is due: the same code run many times in a row runs faster."""
        self._sent: dict[_Batch, None] = {}
        self.seconds = 0.0
        """CPU time of all the work so far."""
        self.pooled = 0
        """How much of the work came back from the pool."""

    def submit(self, owner: WorkOwner, work: Work, days: float) -> WorkItem:
        if owner.pending:
            self.collect(owner.pending)
        item = owner.pending = WorkItem(owner, work, days)
        if self._pool is None or not self._worth_sending(self._pool, type(work)):
            self._here.append(item)
            if self._pool:  # Each piece tells it more of what is worth sending.
                self._work_here()
            return item
        item.batch = batch = self._filling
        batch.items.append(item)
        batch.requests.append(_Request(owner.worker, work, days))
        batch.seconds += self._costs.get(type(work), _BATCH_SECONDS)
        full = batch.seconds >= _BATCH_SECONDS or len(batch.items) >= _BATCH_MOST
        if full or len(self._sent) < self._pool.workers:
            self._send(self._pool)
        return item

    def collect(self, item: WorkItem) -> Outcome:
        if item.work is not None and not item.batch:
            self._work_here()
        if item.batch and self._pool:
            if item.batch is self._filling or not item.batch.future.done():
                self._send(self._pool)
            self._take_back(self._pool, item.batch)
        assert item.outcome is not None
        return item.outcome

    def _worth_sending(self, pool: Pool, kind: type) -> bool:
        if kind in self._needs_disk or not pool.costly_start:
            return kind not in self._needs_disk
        return self.seconds >= WARM_UP_SECONDS and self._costs.get(kind, 0) >= _QUICK_SECONDS

    def _work_here(self) -> None:
        here, self._here = self._here, []
        for each in here:
            self._do_here(each)

    def _do_here(self, item: WorkItem) -> None:
        assert item.work is not None
        began = time.thread_time()
        outcome = item.owner.worker.run(item.work, item.days)
        self._finish(item, outcome, time.thread_time() - began)

    def _finish(self, item: WorkItem, outcome: Outcome, seconds: float) -> None:
        kind = type(item.work)
        # One slow piece, such as the first to load a model, must not pass for the usual cost.
        usual = self._costs.get(kind, min(seconds, _QUICK_SECONDS))
        self._costs[kind] = usual + 0.2 * (min(seconds, 5 * usual + 1e-4) - usual)
        self.seconds += seconds
        item.outcome, item.work, item.owner.pending = outcome, None, None

    def _send(self, pool: Pool) -> None:
        batch = self._filling
        if batch.items:
            if self._shared is None:
                self._shared = pool.share(_Shared(self._fleet, self._resources.job))
            packed = self._resources.pickler.pack(batch.requests)
            batch.future = pool.submit(do_batch, self._shared, packed)
            self._sent[batch], self._filling = None, _Batch()

    def _take_back(self, pool: Pool, batch: _Batch) -> None:
        replies = self._resources.pickler.unpack(pool.result(batch.future))
        del self._sent[batch]
        for item, reply in zip(batch.items, replies, strict=True):
            item.batch = None
            if reply is None:
                self._needs_disk.add(type(item.work))
                self._do_here(item)
            else:
                item.owner.worker = reply.worker
                self._finish(item, reply.outcome, reply.seconds)
                self.pooled += 1


def do_batch(shared: _Shared, packed: bytes) -> bytes:
    """Runs in a pool's process, whose resources last from one batch to the next."""
    if getattr(_thread, "shared", None) is not shared:
        _thread.shared, runtime = shared, SharedRuntime()
        _thread.resources = WorkerResources(shared.fleet, shared.job, None, runtime)
    pickler = _thread.resources.pickler
    return pickler.pack([_answer(each) for each in pickler.unpack(packed)])


def _answer(request: _Request) -> _Reply | None:
    """None if the work must run where the device's disk is."""
    began = time.thread_time()
    try:
        outcome = request.worker.run(request.work, request.days)
    except NeedsDiskError:
        return None
    return _Reply(request.worker, outcome, time.thread_time() - began)
