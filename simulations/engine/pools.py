"""Pools of workers that run tasks, and the one on this machine. `cluster` has the other.

A task is a pure function of something large that is shared, and of its own arguments. So it gives
the same result anywhere, and one that a dying worker loses is simply run again.
"""

import functools
import os
import pickle
import queue
import shutil
import signal
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import loky

from covey.errors import CoveyError, InputError

MAX_PROCESSES = 1024
_WORKER_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"}


class Pool:
    """Workers that run functions of a shared value."""

    workers: int
    costly_start = False
    """Whether a little work is quicker done without it."""

    def share(self, value: object) -> object:
        """A handle that `submit` turns back into the value. Each worker is sent it once."""
        raise NotImplementedError

    def submit(self, function: Callable[..., Any], shared: object, *arguments: object) -> Any:
        """A future, for `result`."""
        raise NotImplementedError

    def result(self, future: Any) -> Any:
        raise NotImplementedError

    def next_of(self, finished: "queue.SimpleQueue[tuple[int, Any]]") -> tuple[int, Any]:
        return finished.get()

    def each(
        self, function: Callable[..., Any], tasks: Sequence[tuple[Any, ...]]
    ) -> Iterator[tuple[int, Any]]:
        """Each task's index and result, as they finish."""
        finished: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        for index, task in enumerate(tasks):
            future = self.submit(function, *task)
            future.add_done_callback(lambda done, index=index: finished.put((index, done)))
        for _ in tasks:
            index, future = self.next_of(finished)
            yield index, self.result(future)


class LocalPool(Pool):
    """A pool of processes on this machine. They start with the first task."""

    costly_start = True

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._folder = tempfile.TemporaryDirectory(prefix="covey-")
        self._executor: Any = None

    def share(self, value: object) -> Path:
        path = Path(self._folder.name, uuid.uuid4().hex)
        with path.open("wb") as file:
            pickle.dump(value, file, 5)
        return path

    def submit(self, function: Callable[..., Any], shared: object, *arguments: object) -> Any:
        # Unlike the standard library's, loky's workers don't import the user's script again.
        self._executor = self._executor or loky.ProcessPoolExecutor(
            self.workers,
            initializer=_exit_with_parent,
            initargs=(os.getpid(), self._folder.name),
            env=_WORKER_ENVIRONMENT,
        )
        with _explaining_death():
            return self._executor.submit(_call, function, shared, *arguments)

    def result(self, future: Any) -> Any:
        with _explaining_death():
            return future.result()

    def close(self, *, at_once: bool) -> None:
        if self._executor:
            self._executor.shutdown(kill_workers=at_once)
        self._folder.cleanup()


@contextmanager
def _explaining_death() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor:
        raise CoveyError(
            "a worker process died, most likely for lack of memory", "Lower --processes."
        ) from None


def _exit_with_parent(parent: int, folder: str) -> None:
    """Ctrl-C is the parent's to handle. Nothing outlives it, even after `kill -9`."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


@functools.lru_cache(1)
def _load(path: Path) -> object:
    with path.open("rb") as file:
        return pickle.load(file)


def _call(function: Callable[..., Any], shared: Path, *arguments: object) -> Any:
    return function(_load(shared), *arguments)


@contextmanager
def local_pool(processes: int | None = None) -> Iterator[Pool]:
    """By default, with a process for each core."""
    if processes is not None and not 1 <= processes <= MAX_PROCESSES:
        raise InputError(f"processes is {processes}", f"Give a number from 1 to {MAX_PROCESSES}.")
    local, failed = LocalPool(processes or loky.cpu_count()), True
    try:
        yield local
        failed = False
    finally:
        local.close(at_once=failed)
