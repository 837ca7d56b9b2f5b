"""What a fleet asks of each job that it hosts. The fleet knows no more of any job than this."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from aggregator.controls import JobControl, Reply
from aggregator.fleet.roster import DeviceView
from covey.errors import InputError
from covey.job.traffic import LinkSettings
from covey.job.train import TrainSettings
from covey.wire.answers import Answer
from covey.wire.fields import Blob
from covey.wire.instructions import Instruction
from covey.wire.messages import Order, Release, Report, Verdict

Offer = Callable[[Hashable, Callable[[], bytes], str], Blob]
"""Makes an object available to devices, from its key, a way to make it, and its kind of traffic."""


@dataclass(frozen=True, slots=True)
class Timing:
    """The job's settings that bear on the link."""

    deadline: float = TrainSettings().deadline
    link: LinkSettings = field(default_factory=LinkSettings)

    @property
    def patience(self) -> float:
        """How long a device may leave pings unanswered before nothing waits for it."""
        return min(max(self.deadline / 5, 3.0), 600.0)


@dataclass(frozen=True, slots=True)
class Pending:
    """How a device differs from what it should be."""

    settings: bytes | None = None
    """The id of those that it lacks."""
    instruction: Instruction | None = None
    release: Release | None = None
    labels: bytes | None = None
    contacts: bytes | None = None
    """The ids of those that it lacks."""

    def __bool__(self) -> bool:
        return bool(
            self.settings or self.instruction or self.release or self.labels or self.contacts
        )

    def beyond(self, told: "Pending") -> "Pending":
        """What is new. A device that has done a part of its order is not told the rest again."""
        return Pending(
            None if self.settings == told.settings else self.settings,
            None if self.instruction == told.instruction else self.instruction,
            None if self.release == told.release else self.release,
            None if self.labels == told.labels else self.labels,
            None if self.contacts == told.contacts else self.contacts,
        )


class Reviews:
    """The devices whose orders may have changed. A job adds to it, and the fleet takes from it."""

    def __init__(self) -> None:
        self._addresses: dict[str, None] = {}
        self._everyone = False

    def __bool__(self) -> bool:
        return bool(self._addresses)

    def add(self, addresses: Iterable[str]) -> None:
        self._addresses.update(dict.fromkeys(addresses))

    def add_everyone(self) -> None:
        self._everyone = True

    def take(self) -> Iterable[str]:
        addresses, self._addresses = self._addresses, {}
        return addresses

    def take_everyone(self) -> bool:
        everyone, self._everyone = self._everyone, False
        return everyone


def at_a_gateway() -> InputError:
    return InputError("this is a gateway, which follows its aggregator", "Run that command there.")


class HostedJob:
    """A job, as its fleet sees it."""

    def __init__(self, number: int, name: str) -> None:
        self.number, self.name = number, name
        self.reviews = Reviews()

    @property
    def timing(self) -> Timing:
        return Timing()

    @property
    def wake_at(self) -> float:
        return math.inf

    @property
    def device_settings(self) -> bytes:
        return b""

    @property
    def gateway_objection(self) -> str:
        """Why no gateway can serve it."""
        return ""

    @property
    def asked_count(self) -> int:
        """How many devices are in an open poll."""
        return 0

    # What the fleet tells it.

    def on_connected(self) -> None:
        """The aggregator's own link is back."""

    def on_joined(self, device: DeviceView) -> None: ...

    def on_changed(self, address: str) -> None:
        """Whether the device can be counted on may have changed."""

    def on_revoked(self, address: str) -> None: ...

    def on_forgotten(self, address: str) -> str:
        """After `on_revoked`: erase all that is kept of the device. Says what must remain."""
        return ""

    def on_report(self, address: str, report: Report) -> None: ...

    def on_absent(self, address: str) -> None:
        """The device has reported, and holds nothing of this job."""

    def on_answer(self, address: str, answer: Answer) -> Verdict:
        return Verdict.RETURNED

    def blame(self, address: str, fault: str) -> None: ...

    def on_ordered(self, address: str, pending: Pending) -> None: ...

    def on_delayed(self, address: str, pending: Pending) -> None:
        """The device is only now told of this, as its order had to wait for its turn."""

    def steer(self, control: JobControl) -> Reply:
        """Carry out an operator's request, and say what was done. Raises `InputError`."""
        raise at_a_gateway()

    def advance(self) -> bool:
        """Do whatever is due. True if more may be due at once."""
        return False

    def conclude(self, delivered: bool) -> None:
        """Nothing more is due. `delivered` is whether devices in reach have done as told."""

    def save(self) -> None: ...

    # What the fleet asks it.

    def forget_labels(self, name: str) -> bool:
        """True if it had any for that name."""
        return False

    def links(self) -> Iterable[tuple[str, str]]:
        """The addresses of each device that sends to another, and of that other."""
        return ()

    def take_links_changed(self) -> bool:
        return False

    def is_for(self, address: str) -> bool:
        """Whether the device should hold the job."""
        return True

    def pending(self, address: str, begun: Instruction | None) -> Pending:
        """`begun` is what the device was last told to do."""
        return Pending()

    def supply(self, address: str, pending: Pending, offer: Offer) -> Order:
        """The job's part of an order."""
        return Order(0, b"", 0)

    def rest(self, address: str) -> int:
        """Seconds for which a device with nothing pending may hang up."""
        return 0

    def awaited(self, address: str, id: int) -> Instruction | None:
        """The instruction of that id, if the device's answer to it is still wanted."""
        return None

    def room(self, address: str, instruction: Instruction) -> int:
        """The most bytes that the payload of the device's answer may have."""
        return 0

    def is_open(self, address: str, id: int) -> bool:
        """Whether the device is in an open poll with that id, answered or not."""
        return False

    def serving(self, address: str) -> int:
        """The number of the device's release."""
        return 0

    def refuses(self, address: str, release: int) -> bool:
        return False

    def take_dismissed(self) -> list[str]:
        """Devices that a poll has stopped waiting for, so that a transfer may be abandoned."""
        return []
