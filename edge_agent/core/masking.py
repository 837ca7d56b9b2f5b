"""The device's part in masked sums. Its secrets change in the same commit as its answer."""

import numpy as np

from covey.errors import CoveyError
from covey.privacy import ballots, protocol, surveys
from covey.privacy.masks import Tallies
from covey.privacy.protocol import Party
from covey.privacy.shapes import shape_of
from covey.profile import Summary
from covey.queries import KINDS
from covey.state.records import Records
from covey.wire.answers import Keys, Scores, Shares
from covey.wire.envelope import GarbageError, Signer
from covey.wire.tasks import Advertise, DataTask, MaskingStep, Query, Score, Share
from edge_agent.core.holdings import Holdings

_MOST_OPEN = 8  # A round, a gate and a few questions. Older ones were abandoned.


class Masking:
    def __init__(self, records: Records, holdings: Holdings, signer: Signer, fleet: str) -> None:
        self._records, self._holdings = records, holdings
        self._signer, self._fleet = signer, fleet

    def _take(self, number: int) -> tuple[Party | None, list[tuple[int, Party]]]:
        parties = self._records.get("masking", list[tuple[int, Party]]) or []
        others = [each for each in parties if each[0] != number]
        return dict(parties).get(number), others[1 - _MOST_OPEN :]

    def _party(self, number: int) -> Party:
        party = self._take(number)[0]
        if party is None:
            raise CoveyError("it left a masked sum: it has no secrets for it")
        return party

    def _keep(self, number: int, party: Party | None) -> None:
        self._records.put("masking", self._take(number)[1] + ([(number, party)] if party else []))

    def _check_group(self, size: int) -> None:
        assert self._holdings.job is not None
        if size < (least := self._holdings.job.privacy.min_group):
            raise CoveyError(f"it left a masked sum: {size} devices are fewer than {least}")

    def step(self, task: MaskingStep) -> Keys | Shares:
        if isinstance(task, Advertise):
            party, keys = protocol.advertise(self._signer, self._fleet, task.task)
            self._keep(task.task, party)
            return keys
        party = self._party(task.sum)
        if isinstance(task, Share):
            pieces = protocol.share(party, task, self._signer.public, self._fleet)
            self._keep(task.sum, party)
        else:
            self._check_group(task.group)
            pieces = protocol.reveal(party, task.arrived)
            self._keep(task.sum, None)
        return Shares(task.task, pieces)

    def seal(self, task: DataTask, tallies: Tallies) -> bytes:
        assert task.mask is not None
        self._check_group(task.mask.group)
        party = self._party(task.mask.sum)
        payload = protocol.mask(party, tallies, task.mask.boxes)
        self._keep(task.mask.sum, party)
        return payload

    def seal_answer(self, task: Score | Query, answer: Scores | Summary | bytes) -> bytes:
        """Scores, the summary for a survey, or a query's plain payload."""
        job, kit = self._holdings.job, self._holdings.kit
        assert job is not None and task.mask is not None
        shape = shape_of(task, task.mask.group, job, kit)
        if isinstance(task, Query) and isinstance(answer, Summary):
            numbers = surveys.answer(task, answer, job)
        elif kit and isinstance(answer, Scores):
            numbers = ballots.to_numbers(answer, job, kit.profile)
        else:
            assert kit and isinstance(task, Query) and isinstance(answer, bytes)
            try:
                numbers = KINDS[task.kind].read(answer, task, job, kit)
            except GarbageError as error:
                raise CoveyError(str(error), "Check its logs.") from None
        return self.seal(task, Tallies.of(shape, task.mask.group, numbers, np.zeros(0)))
