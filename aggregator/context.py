"""What the coordinator's parts share, and how they speak to devices."""

import os
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from aggregator.devices.census import Census, Group
from aggregator.devices.roster import Device, Roster
from aggregator.rounds.history import History
from aggregator.stored import Facts
from covey.codec import Codec
from covey.events import Notice, Publish
from covey.job import Job
from covey.profile import Profile
from covey.state.records import Records
from covey.wire import cost
from covey.wire.envelope import Signer
from covey.wire.messages import Message, Welcome
from covey.wire.setup import Kit, unpack_kit
from covey.wire.tasks import weights_of
from covey.wire.topics import Lane, fleet_of, topic

if TYPE_CHECKING:
    from aggregator.devices.poll import Poll


@dataclass(frozen=True, slots=True)
class Compile:
    """An effect: build the plan, which may read the user's files, and send back `Compiled`."""

    job: Job
    profile: Profile


@dataclass(frozen=True, slots=True)
class LoginsChanged:
    """An effect: a supervised broker must learn who may connect."""


@dataclass(frozen=True, slots=True)
class Landed:
    """An effect: uploaded windows are in the records, and wait to be written out as logs."""


class Context:
    def __init__(self, job: Job, secret: bytes, records: Records, now: float) -> None:
        self.job, self.records, self.now = job, records, now
        self.signer = Signer(secret)
        self.entropy: Callable[[int], bytes] = os.urandom
        """For privacy's noise and choices. Only the simulator replaces it."""
        self.facts = records.get("facts", Facts) or Facts(fleet_of(self.signer.public))
        self.roster = Roster(records)
        self.census = Census(self.roster, lambda: self.now + self.patience, self.cohort_of)
        self.history = History(records)
        self.kit: Kit | None = None
        self.packed_kit = b""
        self.codec = Codec(0)
        if packed := records.get_bytes("kit"):
            self.load_kit(packed)
        self.effects: list[Publish | Notice | Compile | LoginsChanged | Landed] = []
        self.to_review: dict[str, None] = {}
        """Devices whose orders may have changed."""
        self.review_all = False
        self.polls: dict[int, Poll] = {}
        """Every open poll, by its task's number."""
        self.polls_of: dict[str, list[Poll]] = {}
        self.dismissed: list[str] = []
        """Devices that a poll has stopped waiting for, so that an upload may be abandoned."""
        self._saved: dict[str, bytes] = {}

    def load_kit(self, packed: bytes) -> None:
        self.packed_kit, self.kit = packed, unpack_kit(packed)
        self.codec = Codec.for_plan(self.kit.plan)

    @property
    def patience(self) -> float:
        """How long a device may leave pings unanswered before nothing waits for it."""
        return min(max(self.job.train.deadline / 5, 3.0), 600.0)

    def pause_after(self, failures: int) -> float:
        return min(2.0 ** min(failures, 20), self.job.train.deadline)

    def keep_weights(self, wanted: Iterable[bytes]) -> None:
        """Forget all others, but for those that an open poll asks about."""
        asked = (each for poll in self.polls.values() for each in weights_of(poll.task))
        self.history.keep_only({*wanted, *asked})

    def new_task(self) -> int:
        self.facts.tasks += 1
        return self.facts.tasks

    def cohort_of(self, device: Device) -> str:
        """Such as "city=oslo"; empty if the job keeps no model for it."""
        tag = self.job.cohorts.tag
        return f"{tag}={device.tags[tag]}" if tag and tag in device.tags else ""

    def members(self, cohort: str = "") -> list[Device]:
        """The devices with a tag such as "city=oslo", or with none given, all."""
        (key, _, value), devices = cohort.partition("="), self.roster.devices.values()
        return [each for each in devices if each.tags.get(key) == value] if cohort else [*devices]

    def workers(self, *, scoring: bool = False, cohort: str = "") -> Group:
        """Under fair selection, those that have waited longest to train come first."""
        if scoring:
            return self.census.group(_can_score, cohort)
        fair = self.job.train.selection == "fair"
        return self.census.group(Device.can_work, cohort, _last_chance if fair else None)

    def heads(self, workers: Group) -> int:
        """How many devices these are, counting all that are behind a gateway."""
        return len(workers) + sum(d.heads - 1 for d in self.roster.gateways if d in workers)

    def draw(self, among: range, count: int, purpose: str) -> list[int]:
        chance = random.Random(f"{self.job.train.seed} {purpose}")
        return chance.sample(among, min(count, len(among)))

    def sample(self, devices: Sequence[Device], count: int, purpose: str) -> list[str]:
        """By name, so that the choice depends on neither keys nor the order of arrival."""
        if not isinstance(devices, Group):
            devices = sorted(devices, key=_name)
        chosen = (devices[at] for at in self.draw(range(len(devices)), count, purpose))
        return [device.address for device in sorted(chosen, key=_name)]

    def review(self, addresses: Iterable[str] | None = None) -> None:
        if addresses is None:
            self.review_all = True
        else:
            self.to_review.update(dict.fromkeys(addresses))

    def send(self, address: str, message: Message, kind: str) -> None:
        lane = Lane.WELCOME if isinstance(message, Welcome) else Lane.DOWN
        name = topic(self.facts.fleet, address, lane)
        payload = self.signer.seal(name, message)
        if device := self.roster.devices.get(address):
            self.roster.count(
                device, kind, cost.PUBACK_BYTES, cost.publish_bytes(name, len(payload))
            )
        self.effects.append(Publish(name, payload))

    def notice(self, text: str, *, warning: bool = False) -> None:
        self.effects.append(Notice(text, warning))

    def note(self, subject: str, text: str) -> None:
        """Set a standing warning, or with no text, clear it."""
        if not text:
            self.facts.notes.pop(subject, None)
        elif self.facts.notes.get(subject) != text:
            self.facts.notes[subject] = text
            self.notice(text, warning=True)

    def save_if_changed(self, key: str, record: object) -> None:
        encoded = msgspec.msgpack.encode(record)
        if self._saved.get(key) != encoded:
            self._saved[key] = encoded
            self.records.put_bytes(key, encoded)


def _can_score(device: Device, by: float) -> bool:
    return device.can_work(by, scoring=True)


def _last_chance(device: Device) -> int:
    return device.last_chance


def _name(device: Device) -> str:
    return device.name
