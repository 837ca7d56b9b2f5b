"""Turns what a device has worked out into the answer in its outbox, masked if the job says so."""

from msgspec.structs import replace

from covey.errors import CoveyError
from covey.events import Notice
from covey.privacy.surveys import SURVEYS
from covey.profile import Summary
from covey.wire.answers import Decline, Scores
from covey.wire.tasks import MaskingStep, Query, Score, Task
from edge_agent.core.discretion import WITHHELD, Discretion
from edge_agent.core.holdings import Holdings
from edge_agent.core.masking import Masking
from edge_agent.core.outbox import Outbox
from edge_agent.core.work import Fitted, Measured


def is_quick(task: Task) -> bool:
    """Whether the core answers it at once, with no worker and no plan."""
    return isinstance(task, MaskingStep) or (isinstance(task, Query) and task.kind in SURVEYS)


class Answering:
    def __init__(
        self, outbox: Outbox, holdings: Holdings, masking: Masking, discretion: Discretion
    ) -> None:
        self._outbox, self._holdings = outbox, holdings
        self._masking, self._discretion = masking, discretion

    def refuse(self, task: Task, reason: str) -> list[Notice]:
        """For a reason that says nothing of the device's data."""
        self._outbox.put(Decline(task.task, reason))
        return [Notice(f"declined: {reason}", True)]

    def at_once(self, task: Task, summary: Summary | None) -> list[Notice]:
        try:
            if isinstance(task, MaskingStep):
                self._outbox.put(self._masking.step(task))
            elif isinstance(task, Query) and task.mask and summary:
                payload = self._masking.seal_answer(task, summary)
                self._outbox.put_findings(task.task, payload)
            else:
                raise CoveyError("it has no summary to give")
        except CoveyError as error:
            return self.refuse(task, error.one_line)
        return []

    def after_work(self, task: Task, outcome: Fitted | Measured | Scores | Decline) -> list[Notice]:
        outbox, masking, job = self._outbox, self._masking, self._holdings.job
        assert job is not None
        try:
            match outcome:
                case Fitted():
                    outbox.put_update(outcome, self._holdings.codec, job.compression, masking.seal)
                    text = f"round {outcome.task.round}: trained on {outcome.examples} windows"
                    return [Notice(text)]
                case Measured(query, payload, memory):
                    sent = masking.seal_answer(query, payload) if query.mask else payload
                    outbox.put_findings(query.task, sent, query.kind, memory)
                case Scores() if isinstance(task, Score) and task.mask:
                    outbox.put_findings(task.task, masking.seal_answer(task, outcome))
                case Scores():
                    outbox.put(outcome)
                case Decline():
                    outbox.put(
                        replace(outcome, reason=WITHHELD) if self._discretion.on else outcome
                    )
                    return [Notice(f"declined: {outcome.reason}", True)]
        except CoveyError as error:
            return self.refuse(task, error.one_line)
        return []
