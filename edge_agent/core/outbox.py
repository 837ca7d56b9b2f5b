"""The device's one unacknowledged answer, and the residual that goes with its updates."""

from collections.abc import Callable

import msgspec
import numpy as np

from covey.codec import Codec, Vector, from_bytes, to_bytes
from covey.errors import CoveyError
from covey.job.traffic import Compression
from covey.privacy.clipping import encode_within
from covey.privacy.masks import Tallies
from covey.privacy.projection import Projection
from covey.state.records import Records
from covey.wire.answers import Answer, Cargo, Findings, Update
from covey.wire.chunks import as_blob, handle_of
from covey.wire.fields import Ref
from covey.wire.messages import Receipt, Verdict
from covey.wire.tasks import Train
from edge_agent.core.work import Fitted


class _Held(msgspec.Struct):
    answer: Answer | None = None
    era: int = 0
    was_late: bool = False


class Outbox:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._held = records.get("outbox", _Held) or _Held()

    @property
    def answer(self) -> Answer | None:
        return self._held.answer

    def put(self, answer: Answer | None) -> None:
        self._held.answer = answer
        self._records.put("outbox", self._held)

    def residual(self) -> Vector | None:
        content = self._records.get_bytes("residual")
        return None if content is None else from_bytes(content)

    def put_update(
        self,
        fitted: Fitted,
        codec: Codec,
        compression: Compression,
        seal: Callable[[Train, Tallies], bytes],
    ) -> None:
        """Raises `CoveyError` if there is no update to send."""
        task, examples, loss, clipped = fitted.task, fitted.examples, fitted.loss, False
        carried = compression.error_feedback and task.era == self._held.era
        residual = self.residual() if carried else None
        with np.errstate(over="ignore"):
            total = fitted.change if residual is None else fitted.change + residual
        if not np.isfinite(total).all():
            self._records.delete("residual")
            raise CoveyError("its update overflowed", "Lower optimiser.rate.")
        size, values = task.update_bytes, compression.values
        if task.mask:
            tallies, sent, residual = Projection(task, codec).encode(total, examples, loss)
            payload, examples, loss = seal(task, tallies), 0, 0.0
            self._records.put_bytes("unmasked", to_bytes(sent))
        elif task.bound:
            payload, residual, clipped = encode_within(codec, total, task.bound, size, values)
        else:
            payload, residual = codec.encode_with_feedback(total, None, size, values)
        # The residual and the outbox commit together: after a power cut, what was
        # subtracted from the residual is exactly what will be sent.
        self._records.put_bytes("residual", to_bytes(residual))
        self._records.put_bytes("payload", payload)
        self._held.era = task.era
        if fitted.memory:
            self._records.put_bytes("memory/train", fitted.memory)
        self.put(Update(task.task, examples, loss, as_blob(payload), clipped))

    def put_findings(self, task: int, payload: bytes, kind: str = "", memory: bytes = b"") -> None:
        self._records.put_bytes("payload", payload)
        self._records.put("unsettled", (kind, memory))
        self.put(Findings(task, as_blob(payload)))

    def _sent(self, codec: Codec) -> Vector:
        if (unmasked := self._records.get_bytes("unmasked")) is not None:
            return from_bytes(unmasked)
        return codec.decode(self._records.need_bytes("payload"))

    def memory(self, kind: str = "train") -> bytes:
        return self._records.get_bytes(f"memory/{kind}") or b""

    def payload(self, handle: bytes) -> bytes | None:
        """A large answer, for the aggregator to fetch in chunks."""
        answer = self.answer
        ref = answer.payload if isinstance(answer, Cargo) else None
        offered = isinstance(ref, Ref) and handle_of(ref) == handle
        return self._records.get_bytes("payload") if offered else None

    def settle(self, receipt: Receipt, codec: Codec) -> None:
        answer = self.answer
        if answer is None or answer.task != receipt.task:
            return
        if isinstance(answer, Update):
            late, residual = receipt.verdict is Verdict.RETURNED, self.residual()
            if late and residual is not None:
                residual = codec.owed(residual + self._sent(codec))
                # A device that is late in every round must not pile them all up.
                residual *= 0.5 if self._held.was_late else 1.0
                self._records.put_bytes("residual", to_bytes(residual))
            elif receipt.verdict is Verdict.REJECTED:
                self._records.delete("residual")  # Whatever spoiled the update is in there too.
            self._held.was_late = late
            self._records.delete("unmasked")
        elif isinstance(answer, Findings):
            kind, memory = self._records.need("unsettled", tuple[str, bytes])
            if memory and receipt.verdict is Verdict.ACCEPTED:
                self._records.put_bytes(f"memory/{kind}", memory)
            self._records.delete("unsettled")
        if isinstance(answer, Cargo):
            self._records.delete("payload")
        self.put(None)
