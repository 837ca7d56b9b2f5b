"""What damage or a flood has cost a device, for as long as its status should say so."""

import threading
import time

from covey.faults import Code, Fault

SHOWN_SECONDS = 86_400.0


class Losses:
    """One fault for each subject, until a day after it was last added. Any thread may use it."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[Fault, float]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy for another process, as a rehearsal makes, starts with none."""
        return Losses, ()

    def add(self, subject: str, code: Code, detail: str = "", count: int = 0) -> None:
        """The count adds to the subject's last."""
        with self._lock:
            count += last.count if (last := self._shown().get(subject)) else 0
            self._found[subject] = Fault(code, count=count, detail=detail), time.monotonic()

    def end(self, subject: str) -> None:
        with self._lock:
            self._found.pop(subject, None)

    @property
    def by_subject(self) -> dict[str, Fault]:
        with self._lock:
            return self._shown()

    @property
    def faults(self) -> tuple[Fault, ...]:
        return tuple(self.by_subject.values())

    def _shown(self) -> dict[str, Fault]:
        since = time.monotonic() - SHOWN_SECONDS
        return {subject: fault for subject, (fault, at) in self._found.items() if at > since}
