"""A pool on a Dask cluster. Its workers need Covey installed, and no folder in common."""

import logging
import pickle
import queue
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import Any, TypeVar

import dask.config
import distributed

from covey.errors import CoveyError, InputError
from simulations.engine.pools import Pool

CONNECT_SECONDS = 10
_WORKERS_SECONDS = 60
_LOOK_SECONDS = 10

T = TypeVar("T")


class ClusterPool(Pool):
    """The workers of a connected Dask client."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self.workers = max(1, sum(client.nthreads().values()))

    def share(self, value: object) -> object:
        # As a task, it can be made again if every worker that held it dies; scattered data can't.
        return self.submit(pickle.loads, pickle.dumps(value, 5))

    def submit(self, function: Callable[..., Any], shared: object, *arguments: object) -> Any:
        key = f"covey-{uuid.uuid4().hex}"
        with _explaining_loss():
            return self._client.submit(function, shared, *arguments, key=key)

    def result(self, future: Any) -> Any:
        return self._wait(future.result, TimeoutError)

    def next_of(self, finished: "queue.SimpleQueue[tuple[int, Any]]") -> tuple[int, Any]:
        return self._wait(finished.get, queue.Empty)

    def _wait(self, wait: Callable[..., T], too_soon: type[Exception]) -> T:
        """Wait for as long as the cluster has a worker, or gets one back within a while."""
        with _explaining_loss():
            while True:
                with suppress(too_soon):
                    return wait(timeout=_LOOK_SECONDS)
                try:
                    self._client.wait_for_workers(1, _WORKERS_SECONDS)
                except TimeoutError:
                    raise CoveyError(
                        "the cluster has lost all its workers",
                        "Start one, and run again: a sweep resumes where it was.",
                    ) from None


@contextmanager
def _explaining_loss() -> Iterator[None]:
    try:
        yield
    except distributed.KilledWorker:
        raise CoveyError(
            "one task killed several of the cluster's workers", "Give each more memory."
        ) from None
    except (CancelledError, distributed.client.ClosedClientError, ConnectionError):
        raise CoveyError("the cluster's scheduler went away", "Start it, and run again.") from None


@contextmanager
def connect(address: str) -> Iterator[Pool]:
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # Failures are raised as well.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
        try:
            if not address.strip():
                raise ValueError("the address is empty")
            client = distributed.Client(
                address.strip(), timeout=CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError, OverflowError) as error:
            raise InputError(
                f'can\'t reach a Dask scheduler at "{address}": {error}',
                "Start one with `dask scheduler`, and give the address that it prints.",
            ) from None
        with client:
            _check_workers(client, address)
            yield ClusterPool(client)


def _check_workers(client: Any, address: str) -> None:
    try:
        client.wait_for_workers(1, _WORKERS_SECONDS)
    except TimeoutError:
        raise InputError(
            f"the cluster at {address} has no workers", f"Start one: dask worker {address}"
        ) from None
    ours = metadata.version("covey")
    for worker, theirs in client.run(metadata.version, "covey", on_error="return").items():
        if theirs != ours and not isinstance(theirs, OSError):
            found = f"Covey {theirs}" if isinstance(theirs, str) else "no Covey"
            raise InputError(
                f"the worker {worker} has {found}, and this is {ours}",
                "Install this version, with its cluster extra, on the scheduler and each worker.",
            )
