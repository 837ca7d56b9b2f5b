"""Posts each message to an HTTP endpoint, in order, until that accepts it."""

import queue
import random
import threading
from collections.abc import Callable
from urllib.parse import SplitResult

from covey.backoff import backoff
from covey.webhook import post
from edge_agent.serving.sinks import Sink

_LONGEST_WAIT = 300.0


class WebhookSink(Sink):
    """A thread of its own waits for each answer."""

    def __init__(self, url: SplitResult, wake: Callable[[], None]) -> None:
        super().__init__()
        self._url, self._wake = url, wake
        self._faults: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._posting: bytes | None = None
        self._failures, self._retry_at, self._chance = 0, 0.0, random.Random()

    @property
    def delivered(self) -> bool:
        return not self.waiting and self._posting is None

    def _deliver(self, now: float) -> None:
        if self._posting is not None and not self._faults.empty():
            self.fault = self._faults.get()
            self._failures = self._failures + 1 if self.fault else 0
            if self.fault:
                self.waiting.appendleft(self._posting)
                self._retry_at = now + backoff(
                    self._failures // 2, 0.5, _LONGEST_WAIT, self._chance
                )
            self._posting = None
        if self._posting is None and self.waiting and now >= self._retry_at:
            self._posting = self.waiting.popleft()
            threading.Thread(target=self._post, args=[self._posting], daemon=True).start()

    def _post(self, message: bytes) -> None:
        self._faults.put(post(self._url, message))
        self._wake()
