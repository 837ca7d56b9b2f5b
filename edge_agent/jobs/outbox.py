"""The device's one unacknowledged answer, and the residual that goes with its updates."""

import msgspec
import numpy as np

from covey.algorithms.algorithm import Change
from covey.codec import Codec, Vector, from_bytes, to_bytes
from covey.data.changes import has_changed
from covey.faults import Code, Fault, FaultError
from covey.job import Job
from covey.least_counts import LEAST_WINDOWS
from covey.stages import DeviceStages
from covey.state.records import Records
from covey.wire.answers import Answer, Findings, PayloadAnswer, Shares, SiteUpdate, Update
from covey.wire.chunks import as_blob, handle_of
from covey.wire.fields import Ref
from covey.wire.instructions import Train
from covey.wire.messages import Receipt, Verdict
from covey.wire.peers import SiteState

_MEANS = "class means"


class _Held(msgspec.Struct):
    answer: Answer | None = None
    restart: int = 0
    was_late: bool = False


class Outbox:
    """An answer stays here, across restarts, until its receipt comes."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._held = records.get("outbox", _Held) or _Held()

    @property
    def answer(self) -> Answer | None:
        return self._held.answer

    @property
    def kind(self) -> str:
        """Of the findings that it holds."""
        unsettled = self._records.get("unsettled", tuple[str, bytes])
        return unsettled[0] if unsettled and isinstance(self.answer, Findings) else ""

    def put(self, answer: Answer | None) -> None:
        if isinstance(self._held.answer, Shares):  # They are pieces of masks' secrets.
            self._records.make_final()
        self._held.answer = answer
        self._records.put("outbox", self._held)

    def forget_training(self) -> None:
        """For another graph, to whose weights none of it applies."""
        for key in ("residual", "payload", "unmasked", "unsettled"):
            self._records.delete(key)
        self._records.delete_all("memory/")
        self.put(None)

    def residual(self) -> Vector | None:
        content = self._records.get_bytes("residual")
        return None if content is None else from_bytes(content)

    def put_update(self, round: Train, change: Change, stages: DeviceStages, job: Job) -> None:
        """Raises `CoveyError` if there is no update to send."""
        carried = job.compression.error_feedback and round.restart == self._held.restart
        residual = self.residual() if carried else None
        with np.errstate(over="ignore"):
            total = change.delta if residual is None else change.delta + residual
        if not np.isfinite(total).all():
            self._records.delete("residual")
            raise FaultError(Fault(Code.DIVERGED))
        update = stages.encode(round, Change(total, change.examples, change.loss), job)
        # The residual and the outbox commit together: after a power cut, what was
        # subtracted from the residual is exactly what will be sent.
        self._records.put_bytes("residual", to_bytes(update.residual))
        self._records.put_bytes("payload", update.payload)
        if update.sent is not None:
            self._records.put_bytes("unmasked", to_bytes(update.sent))
        self._held.restart = round.restart
        if change.memory:
            self._records.put_bytes("memory/train", change.memory)
        means, payload = b"", as_blob(update.payload)
        sketch = change.class_means.sketch
        if sketch and has_changed(self.memory(_MEANS), sketch, LEAST_WINDOWS):
            means = change.class_means.content
            self._records.put("unsettled", (_MEANS, sketch))
        self.put(Update(round.id, update.examples, update.loss, payload, update.clipped, means))

    def put_site_update(
        self, round: Train, payload: bytes, examples: int, loss: float, state: SiteState
    ) -> None:
        """If it is late, it is sent again as it then stands, and never joins the residual."""
        self._records.put_bytes("payload", payload)
        self.put(
            SiteUpdate(
                round.id, examples, loss, as_blob(payload), outage=state.outage, rounds=state.rounds
            )
        )

    def put_findings(self, id: int, payload: bytes, kind: str = "", memory: bytes = b"") -> None:
        """The query's kind gets its `memory` only once the answer is accepted."""
        self._records.put_bytes("payload", payload)
        self._records.put("unsettled", (kind, memory))
        self.put(Findings(id, as_blob(payload)))

    def _sent(self, codec: Codec) -> Vector:
        if (unmasked := self._records.get_bytes("unmasked")) is not None:
            return from_bytes(unmasked)
        return codec.decode(self._records.need_bytes("payload"))

    def memory(self, kind: str = "train") -> bytes:
        return self._records.get_bytes(f"memory/{kind}") or b""

    def payload(self, handle: bytes) -> bytes | None:
        """A large answer, for the aggregator to fetch in chunks."""
        answer = self.answer
        ref = answer.payload if isinstance(answer, PayloadAnswer) else None
        offered = isinstance(ref, Ref) and handle_of(ref) == handle
        return self._records.get_bytes("payload") if offered else None

    def settle(self, receipt: Receipt, codec: Codec) -> None:
        answer = self.answer
        if answer is None or answer.id != receipt.id:
            return
        if isinstance(answer, Update) and not isinstance(answer, SiteUpdate):
            late = receipt.verdict is Verdict.RETURNED
            if late and (residual := self.residual()) is not None:
                residual = codec.owed(residual + self._sent(codec))
                # A device that is late in every round must not pile them all up.
                residual *= 0.5 if self._held.was_late else 1.0
                self._records.put_bytes("residual", to_bytes(residual))
            elif receipt.verdict is Verdict.REJECTED:
                self._records.delete("residual")  # Whatever spoiled the update is in there too.
            self._held.was_late = late
            self._records.delete("unmasked")
        if unsettled := self._records.get("unsettled", tuple[str, bytes]):
            kind, memory = unsettled
            if memory and receipt.verdict is Verdict.ACCEPTED:
                self._records.put_bytes(f"memory/{kind}", memory)
            self._records.delete("unsettled")
        if isinstance(answer, PayloadAnswer):
            self._records.delete("payload")
        self.put(None)
