"""One task put to some devices, with a deadline: a round, a gate, a canary check or a query."""

import math
from collections.abc import Iterable, Iterator

import msgspec

from aggregator.context import Context
from aggregator.devices.roster import Device
from aggregator.stored import Question
from covey.wire.answers import Answer, Decline
from covey.wire.tasks import Task


class _Stored(msgspec.Struct, array_like=True):
    answer: Answer


class Poll:
    """After a restart it goes on with the answers that it has, and a fresh deadline.

    While it is open, `context.polls` lists it, and `context.polls_of` does for each of its devices.
    """

    failure = ""
    """Why its answers can't be used, once it is over."""

    def __init__(self, context: Context, name: str, question: Question) -> None:
        self._context, self._name, self._prefix = context, name, f"answer/{name}/"
        self.task, self.chosen, self._seconds = question.task, question.chosen, question.seconds
        self.asked = len(self.chosen)
        self.answered = {
            key.removeprefix(self._prefix) for key in context.records.names(self._prefix)
        }
        self.useful = sum(1 for _ in self.answers())
        self.unanswered = set(self.chosen) - self.answered
        self.waiting: set[str] = set()
        """Those that have not answered, and still might."""
        self.restart_clock()
        context.polls[self.task.task] = self
        for address in self.chosen:
            context.polls_of.setdefault(address, []).append(self)
            self.reconsider(context.roster.devices[address])

    @classmethod
    def open(
        cls,
        context: Context,
        name: str,
        task: Task,
        chosen: list[str],
        seconds: float | None = None,
    ) -> "Poll":
        context.records.put(f"poll/{name}", Question(task, chosen, seconds))
        context.review(chosen)
        return cls(context, name, Question(task, chosen, seconds))

    @classmethod
    def resume(cls, context: Context, name: str) -> "Poll | None":
        question = context.records.get(f"poll/{name}", Question)
        return cls(context, name, question) if question else None

    @classmethod
    def resume_all(cls, context: Context, family: str) -> "list[Poll]":
        """Those named `family/…`."""
        names = (key.removeprefix("poll/") for key in context.records.names(f"poll/{family}/"))
        return [poll for name in names if (poll := cls.resume(context, name))]

    def restart_clock(self) -> None:
        self.deadline = self._context.now + (self._seconds or self._context.job.train.deadline)

    @property
    def subject(self) -> Task:
        """What it is there to ask. A masked poll has other tasks before and after that."""
        return self.task

    @property
    def goes_on(self) -> bool:
        """Whether a device that has answered will be asked more."""
        return False

    def task_for(self, device: Device) -> Task:
        return self.task

    def can_do(self, device: Device) -> bool:
        return device.can_do(self.subject, self.deadline)

    def asks(self, device: Device) -> bool:
        return device.address in self.waiting

    def expects(self, device: Device, task: int) -> bool:
        return task == self.task.task and device.address in self.unanswered

    def reconsider(self, device: Device) -> None:
        if device.address in self.unanswered:
            if self.can_do(device):
                self.waiting.add(device.address)
            else:
                self.waiting.discard(device.address)

    def record(self, device: Device, answer: Answer) -> None:
        self._context.records.put(self._prefix + device.address, _Stored(answer))
        self.answered.add(device.address)
        self.unanswered.discard(device.address)
        self.waiting.discard(device.address)
        self.useful += not isinstance(answer, Decline)

    def _useful(self, address: str) -> Answer | None:
        if address not in self.answered:
            return None
        answer = self._context.records.need(self._prefix + address, _Stored).answer
        return None if isinstance(answer, Decline) else answer

    def strike(self, device: Device) -> bool:
        """Void a device's answer; true if it had given a useful one."""
        if self._useful(device.address) is None:
            return False
        self.useful -= 1
        self.record(device, Decline(self.task.task, "struck"))
        return True

    def over(self, quorum: float = 1.0) -> bool:
        enough = self.useful >= math.ceil(quorum * len(self.chosen) - 1e-9)
        return enough or not self.waiting or self._context.now >= self.deadline

    def answers(self) -> Iterator[tuple[Device, Answer]]:
        """The useful answers, read one at a time, in an order that arrival does not change."""
        for address in self.chosen:
            if answer := self._useful(address):
                yield self._context.roster.devices[address], answer

    def contributors(self) -> list[Device]:
        return [device for device, _ in self.answers()]

    def dismiss(self, addresses: Iterable[str]) -> None:
        """Be done with some devices, and forget their answers. With none left, it is closed."""
        context, gone = self._context, set(addresses)
        leaving = [address for address in self.chosen if address in gone]
        self.chosen = [address for address in self.chosen if address not in gone]
        for address in leaving:
            if address in self.answered:
                context.records.delete(self._prefix + address)
            context.polls_of[address].remove(self)
            if not context.polls_of[address]:
                del context.polls_of[address]
        context.dismissed += [address for address in leaving if address in self.unanswered]
        self.answered -= gone
        self.unanswered -= gone
        self.waiting -= gone
        self.useful = sum(1 for _ in self.answers())
        context.review(leaving)
        if self.chosen:
            question = Question(self.task, self.chosen, self._seconds)
            context.records.put(f"poll/{self._name}", question)
        else:
            context.records.delete(f"poll/{self._name}")
            context.polls.pop(self.task.task, None)

    def close(self) -> None:
        self.dismiss(self.chosen)
