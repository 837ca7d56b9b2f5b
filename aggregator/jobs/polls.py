"""One question put to some devices, with a deadline: a round, a gate, a canary check or a query."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec

from aggregator.fleet.hosted import Reviews
from aggregator.jobs.participants import Participant, Participants
from aggregator.jobs.records import Question
from aggregator.jobs.settings import JobSettings
from aggregator.jobs.splitting import SplitModels
from covey.errors import CoveyError
from covey.events import Clock
from covey.operator_log import OperatorLog
from covey.privacy.budget import Entropy
from covey.revision import RevisionStore
from covey.stages import server_stages
from covey.stages.stage import Exchange, ServerHalf, StageSetup
from covey.state.records import Records
from covey.wire.answers import Answer, Decline
from covey.wire.envelope import Ed25519
from covey.wire.instructions import DataInstruction, Instruction


class _Stored(msgspec.Struct, array_like=True):
    answer: Answer


class Poll:
    """An open question. After a restart it goes on with its answers, and a fresh deadline.

    Its `exchange` comes from the job's stages, and may take several steps.
    """

    def __init__(self, polls: "Polls", name: str, question: Question, exchange: Exchange) -> None:
        self._polls, self._name, self._prefix = polls, name, f"answer/{name}/"
        self._records, self._participants = polls.records, polls.participants
        self.exchange, self.asked, self._seconds = exchange, question.asked, question.seconds
        self.failure = ""
        """Why its answers can't be used, once it is over."""
        self._ended = False
        self._ask(question.chosen)

    def _ask(self, chosen: list[str]) -> None:
        self.id, self.chosen = self.exchange.instruction.id, chosen
        self.answered = {
            key.removeprefix(self._prefix) for key in self._records.names(self._prefix)
        }
        self._declined = {x for x in self.answered if isinstance(self._read(x), Decline)}
        self.useful = len(self.answered) - len(self._declined)
        self.unanswered = set(chosen) - self.answered
        self.waiting: set[str] = set()
        """Those that have not answered, and still might."""
        self.restart_clock()
        self._polls.register(self)
        for address in chosen:
            self.reconsider(self._participants[address])

    @property
    def subject(self) -> DataInstruction:
        return self.exchange.subject

    def save(self) -> None:
        question = Question(
            self.subject, self.exchange.instruction, self.chosen, self.asked, self._seconds
        )
        self._records.put(f"poll/{self._name}", question)

    def restart_clock(self) -> None:
        self.deadline = self._polls.deadline_in(self._seconds)

    def reconsider(self, participant: Participant) -> None:
        if participant.address in self.unanswered:
            if self.exchange.needs_data:
                able = participant.can_do(self.subject, self.deadline)
            else:
                able = participant.present(self.deadline)
            (self.waiting.add if able else self.waiting.discard)(participant.address)

    def record(self, address: str, answer: Answer) -> None:
        self._records.put(self._prefix + address, _Stored(answer))
        self.answered.add(address)
        self.unanswered.discard(address)
        self.waiting.discard(address)
        if isinstance(answer, Decline):
            self._declined.add(address)
        else:
            self.useful += 1

    def strike(self, address: str) -> bool:
        """Void a device's answer; true if it had given a useful one."""
        if not self._is_useful(address):
            return False
        self.useful -= 1
        self.record(address, Decline(self.id))
        return True

    def over(self, quorum: float = 1.0, vet: Callable[["Poll"], None] | None = None) -> bool:
        """Asking takes any step that is due. `vet` may first fail it, with a `CoveyError`."""
        while not self._ended:
            share = self.exchange.quorum(quorum, len(self.chosen))
            enough = self.useful >= math.ceil(share * len(self.chosen) - 1e-9)
            if not enough and self.waiting and not self._polls.is_past(self.deadline):
                return False
            if not self.exchange.has_steps:
                break
            self._step(vet)
        return True

    def _step(self, vet: Callable[["Poll"], None] | None) -> None:
        try:
            if vet:
                vet(self)
            goes_on = self.exchange.step(self.answers(), self.useful)
        except CoveyError as error:
            self.failure, self.useful, self._ended = error.cause, 0, True
            return
        if not goes_on:
            self.useful, self._ended = len(self.contributors()), True
            return
        remaining = [participant.address for participant, _ in self.answers()]
        self._release(set(self.chosen))
        self._ask(remaining)
        self.save()

    def _is_useful(self, address: str) -> bool:
        return address in self.answered and address not in self._declined

    def _read(self, address: str) -> Answer:
        return self._records.need(self._prefix + address, _Stored).answer

    def answers(self) -> Iterator[tuple[Participant, Answer]]:
        """The useful answers, read one at a time, in an order that arrival does not change."""
        for address in filter(self._is_useful, self.chosen):
            yield self._participants[address], self._read(address)

    def contributors(self) -> list[Participant]:
        """Those whose data is in the result."""
        if (addresses := self.exchange.contributors()) is None:
            addresses = [*filter(self._is_useful, self.chosen)]
        return [self._participants[address] for address in addresses]

    def dismiss(self, addresses: Iterable[str]) -> None:
        """Be done with some devices, and forget their answers. With none left, it is closed."""
        self._release(set(addresses))
        if self.chosen:
            self.save()
        else:
            self._records.delete(f"poll/{self._name}")
            self.exchange.close()

    def close(self) -> None:
        self.dismiss(self.chosen)

    def _release(self, gone: set[str]) -> None:
        leaving = [address for address in self.chosen if address in gone]
        self.chosen = [address for address in self.chosen if address not in gone]
        for address in self.answered & gone:
            self._records.delete(self._prefix + address)
        self._polls.unregister(self, leaving)
        self.answered -= gone
        self.unanswered -= gone
        self.waiting -= gone
        self.useful = len(self.answered - self._declined)


def skip_ids(records: Records) -> None:
    """After a loss of records, so that no device's old answer is taken for a new question's."""
    records.put("instructions", (records.get("instructions", int) or 0) + 100_000)


class Polls:
    """A job's open polls, and the stages through which they are asked and read."""

    def __init__(
        self,
        settings: JobSettings,
        participants: Participants,
        revisions: RevisionStore,
        halves: SplitModels,
        reviews: Reviews,
        records: Records,
        clock: Clock,
        log: OperatorLog,
        entropy: Entropy,
        scheme: Ed25519,
    ) -> None:
        self._settings, self._reviews, self._clock = settings, reviews, clock
        self.participants, self.halves, self.records = participants, halves, records
        self.last_id = records.get("instructions", int) or 0
        self.by_id: dict[int, Poll] = {}
        self.by_address: dict[str, list[Poll]] = {}
        self._dismissed: list[str] = []
        self._setup = StageSetup(
            records,
            log,
            revisions,
            participants.by_address,
            participants,
            participants.fleet.id,
            self.new_id,
            entropy,
            scheme,
        )
        self._stages = settings.job, server_stages(settings.job, self._setup)

    @property
    def stages(self) -> ServerHalf:
        if self._stages[0] is not (job := self._settings.job):
            self._stages = job, server_stages(job, self._setup)
        return self._stages[1]

    def new_id(self, at_least: int = 0) -> int:
        self.last_id = max(self.last_id + 1, at_least)
        self.records.put("instructions", self.last_id)
        return self.last_id

    def open(
        self, name: str, subject: DataInstruction, chosen: list[str], seconds: float | None = None
    ) -> Poll:
        turns = self.halves.exchange(name, subject, None, self.new_id)
        exchange = turns or self.stages.open(name, subject)
        if not self.stages.can_ask(len(chosen)):
            among = [self.participants[each] for each in chosen]
            most = self._settings.job.train.devices_per_round
            chosen = self.participants.sample(among, most, f"sum {subject.id}")
        poll = Poll(
            self,
            name,
            Question(subject, exchange.instruction, chosen, len(chosen), seconds),
            exchange,
        )
        poll.save()
        return poll

    def resume(self, name: str) -> Poll | None:
        if (question := self.records.get(f"poll/{name}", Question)) is None:
            return None
        turns = self.halves.exchange(name, question.subject, question.instruction, self.new_id)
        return Poll(self, name, question, turns or self.stages.resume(name, question.instruction))

    def resume_all(self, family: str) -> list[Poll]:
        """Those named `family/…`."""
        names = (key.removeprefix("poll/") for key in self.records.names(f"poll/{family}/"))
        return [poll for name in names if (poll := self.resume(name))]

    def of(self, address: str) -> Sequence[Poll]:
        return self.by_address.get(address, ())

    def awaiting(self, address: str, id: int) -> Poll | None:
        poll = self.by_id.get(id)
        return poll if poll and address in poll.unanswered else None

    def instructions(self) -> Iterator[Instruction]:
        """Each open poll's subject, and its current step."""
        return (
            x for poll in self.by_id.values() for x in (poll.subject, poll.exchange.instruction)
        )

    def take_dismissed(self) -> list[str]:
        dismissed, self._dismissed = self._dismissed, []
        return dismissed

    # For a `Poll`.

    def deadline_in(self, seconds: float | None) -> float:
        return self._clock.now + (seconds or self._settings.job.train.deadline)

    def is_past(self, deadline: float) -> bool:
        return self._clock.now >= deadline

    def register(self, poll: Poll) -> None:
        self.by_id[poll.id] = poll
        for address in poll.chosen:
            self.by_address.setdefault(address, []).append(poll)
        self._reviews.add(poll.chosen)

    def unregister(self, poll: Poll, leaving: list[str]) -> None:
        for address in leaving:
            self.by_address[address].remove(poll)
            if not self.by_address[address]:
                del self.by_address[address]
        self._dismissed += [address for address in leaving if address in poll.unanswered]
        self._reviews.add(leaving)
        if not poll.chosen:
            self.by_id.pop(poll.id, None)
