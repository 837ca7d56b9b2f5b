"""The devices as one job sees them: what each has reported, what it has done, and who can work."""

import bisect
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from aggregator.fleet.roster import DeviceView, FleetView
from aggregator.jobs.index import DeviceGroup, DeviceIndex
from aggregator.jobs.records import DISTRUSTED, LiveReport, Participation, Reported
from aggregator.jobs.settings import JobSettings
from covey.events import Clock
from covey.job.train import chooses
from covey.operator_log import OperatorLog
from covey.revision import Revision
from covey.sampling import by_name, draw, sample
from covey.stages.stage import Doubt
from covey.state.records import Records
from covey.wire.instructions import DataInstruction, Query, Score
from covey.wire.messages import Flag, Report, split_ids

_MOST_DECLINES = 3
_NEEDS_KEPT = 4
_FAULTS_KEPT = 5


class Participant:
    """A device in a job: the fleet's view of it, and the job's own record."""

    __slots__ = "_job", "address", "device", "name", "record"

    def __init__(self, job: int, device: DeviceView, record: Participation) -> None:
        self._job, self.device, self.record = job, device, record
        self.address, self.name = device.address, device.name

    @property
    def key(self) -> bytes:
        return self.device.key

    @property
    def tags(self) -> Mapping[str, str]:
        return self.device.tags

    @property
    def device_count(self) -> int:
        """How many devices it speaks for: more than one only if it is a gateway."""
        return self.record.reported.device_count

    @property
    def rounds_merged(self) -> int:
        return self.record.merged

    @property
    def agreement(self) -> tuple[float, float]:
        return self.record.agreement

    @property
    def back_at(self) -> float | None:
        return self.device.back_at

    @property
    def reported(self) -> Reported:
        return self.record.reported

    def refuses(self, release: int) -> bool:
        return self.reported.refused is not None and self.reported.refused[0] == release

    def can_run(self, revision: Revision) -> bool:
        return not any(name in revision.data.channels for name in self.reported.lacks)

    def present(self, by: float) -> bool:
        """Whether it can be expected to hear an order by that time, and to afford it."""
        return self.takes_part and not self.short_of_bytes and self.device.reachable(by)

    @property
    def short_of_bytes(self) -> bool:
        return self.device.short_of_bytes(self._job)

    @property
    def takes_part(self) -> bool:
        """The job is for it, and its owner does not refuse the job."""
        return not (self.record.outside or self.record.reported.refuses_job)

    def can_train(self, by: float) -> bool:
        said = self.record.reported
        able = said.windows and said.windows[0] and not said.reason
        return bool(able and not self.record.passed_over and self.present(by))

    @property
    def owes_sums(self) -> bool:
        """One that keeps declining is left alone until its windows change."""
        record, windows = self.record, (self.reported.windows or (0, 0))[0]
        same = abs(windows - record.declined_with) <= record.declined_with // 20
        if not windows or record.passed_over or (record.declines >= _MOST_DECLINES and same):
            return False
        return record.stale or not record.contributed

    def has_news(self, by: float) -> bool:
        """Whether it can give sums that the aggregator does not have."""
        return self.owes_sums and self.can_train(by)

    def can_score(self, by: float) -> bool:
        said = self.record.reported
        able = said.windows and said.windows[1] and not said.reason
        return bool(able and not self.record.left_out and self.present(by))

    def can_answer(self, by: float) -> bool:
        """A query needs no labels."""
        said = self.record.reported
        free = said.queries_only or (said.windows is not None and not said.reason)
        return free and self.present(by)

    def can_do(self, instruction: DataInstruction, by: float) -> bool:
        if isinstance(instruction, Query):
            return self.can_answer(by)
        return self.can_score(by) if isinstance(instruction, Score) else self.can_train(by)


def _last_chance(participant: Participant) -> int:
    return participant.record.last_chance


def _is_enrolled(participant: Participant, by: float) -> bool:
    return participant.takes_part and not participant.device.revoked


def _is_left_out(participant: Participant, by: float) -> bool:
    return bool(participant.record.left_out)


def _has_site_progress(participant: Participant, by: float) -> bool:
    return participant.reported.site_progress and participant.can_train(by)


def _lacks_a_sensor(participant: Participant, by: float) -> bool:
    return bool(participant.reported.lacks) and _is_enrolled(participant, by)


class Participants:
    """Every device's record in the job. Only its methods change one."""

    def __init__(
        self,
        fleet: FleetView,
        settings: JobSettings,
        records: Records,
        clock: Clock,
        log: OperatorLog,
    ) -> None:
        self.fleet, self._settings, self._records, self._log = fleet, settings, records, log
        self._clock = clock
        stored = {each.address: each for each in records.each("participant/", Participation)}
        self.by_address = {
            address: Participant(
                settings.number, device, stored.get(address) or Participation(address)
            )
            for address, device in fleet.devices.items()
        }
        self.gateways = [each for each in self.by_address.values() if each.device.gateway]
        self.dense = sum(each.dense for each in stored.values())
        self.index = DeviceIndex(
            self.by_address, lambda: clock.now + settings.timing.patience, self.cohort_of
        )
        self._unsaved: dict[str, Participation] = {}
        self.site_tags: Mapping[str, str] = {}
        """At a gateway, its own."""

    @property
    def spent(self) -> int:
        """The job's bytes so far, both ways."""
        return self.fleet.spent.get(self._settings.number, 0)

    def __len__(self) -> int:
        """How many take part and are not revoked."""
        return len(self.index.group(_is_enrolled))

    def __getitem__(self, address: str) -> Participant:
        return self.by_address[address]

    def save(self) -> None:
        for address, record in self._unsaved.items():
            self._records.put(f"participant/{address}", record)
        self._unsaved.clear()

    # Who is there.

    def cohort_of(self, participant: Participant) -> str:
        """Such as "city=oslo"; empty if the job keeps no model for it."""
        tag = self._settings.job.cohorts.tag
        return f"{tag}={participant.tags[tag]}" if tag and tag in participant.tags else ""

    def members(self, cohort: str = "") -> list[Participant]:
        """Those with a tag such as "city=oslo", or with none given, all."""
        key, _, value = cohort.partition("=")
        everyone = [each for each in self.by_address.values() if each.takes_part]
        return [each for each in everyone if each.tags.get(key) == value] if cohort else everyone

    def enrolled(self) -> list[Participant]:
        return [each for each in self.members() if not each.device.revoked]

    @property
    def enrolled_count(self) -> int:
        """Counting all that are behind a gateway."""
        return self.device_count(self.index.group(_is_enrolled))

    @property
    def least(self) -> int:
        """How many a round needs, once the job has begun. A new sensor may be on only a few."""
        wanted = self._settings.job.train.min_devices or 1
        if lacking := len(self.index.group(_lacks_a_sensor)):
            wanted = max(1, min(wanted, self.enrolled_count - lacking))
        return math.ceil(wanted / 2)

    def trainers(self, cohort: str = "", *, with_news: bool = False) -> DeviceGroup[Participant]:
        """Under fair selection, those that have waited longest to train come first."""
        fair = self._settings.job.train.selection == "fair"
        return self.index.group(
            Participant.has_news if with_news else Participant.can_train,
            cohort,
            _last_chance if fair else None,
        )

    def scorers(self, cohort: str = "") -> DeviceGroup[Participant]:
        return self.index.group(Participant.can_score, cohort)

    def back_from_outage(self) -> list[Participant]:
        """Those that have their site's progress to send."""
        return list(self.index.group(_has_site_progress))

    def workers(self) -> list[Participant]:
        """The intake workers that can train. Every round has them all."""
        by = self._clock.now + self._settings.timing.patience
        return [each for each in self.gateways if each.device.worker and each.can_train(by)]

    def share_of(self, worker: Participant) -> int:
        """Its part of `train.devices_per_round`."""
        behind = max(sum(each.device_count for each in self.workers()), worker.device_count)
        most = self._settings.job.train.devices_per_round
        return math.ceil(most * worker.device_count / behind)

    def left_out(self) -> list[Participant]:
        return list(self.index.group(_is_left_out))

    def device_count(self, group: DeviceGroup[Participant]) -> int:
        """How many devices these are, counting all that are behind a gateway."""
        return len(group) + sum(each.device_count - 1 for each in self.gateways if each in group)

    def sample(self, among: Sequence[Participant], count: int, purpose: str) -> list[str]:
        ordered = among if isinstance(among, DeviceGroup) else by_name(among)
        return sample(ordered, count, self._settings.job.train.seed, purpose)

    def choose(self, free: Sequence[Participant], count: int, purpose: str) -> list[str]:
        """By `train.selection`. `free` is in the order of `trainers`."""
        train = self._settings.job.train
        if train.selection == "random" or count >= len(free):
            return self.sample(free, count, purpose)
        cut = _last_chance(free[count - 1])
        first = bisect.bisect_left(free, cut, key=_last_chance)
        tied = range(first, bisect.bisect(free, cut, key=_last_chance))
        lucky = [free[at] for at in draw(tied, count - first, train.seed, purpose)]
        return self.sample([*free[:first], *lucky], count, purpose)

    # What they have said and done.

    def _changed(self, address: str) -> Participation:
        """The record, which the caller is about to change."""
        record = self._unsaved[address] = self.by_address[address].record
        self.index.touch(address)
        return record

    def add(self, device: DeviceView) -> None:
        joined = self.by_address[device.address] = Participant(
            self._settings.number, device, Participation(device.address)
        )
        self.gateways += [joined] * device.gateway
        self._changed(device.address)
        self.reselect(joined)

    def on_report(self, address: str, reported: Reported, model_bytes: int) -> None:
        """A float32 system would send each model that the device needed, and now holds, once."""
        record, held = self._changed(address), split_ids(reported.weights)
        if (troubles := reported.troubles) != record.reported.troubles:
            self._remember(record, {*troubles} - {*record.reported.troubles})
        record.reported, record.stale = reported, record.stale or reported.new_data
        record.counted = [each for each in record.counted if each in held]
        if arrived := [each for each in record.needed if each in held]:
            record.needed = [each for each in record.needed if each not in held]
            record.counted += arrived
            self.count_dense(address, len(arrived) * model_bytes)

    def _remember(self, record: Participation, faults: Iterable[str]) -> None:
        if new := [(self._clock.now, each) for each in sorted(faults) if each]:
            record.faults = [*record.faults, *new][-_FAULTS_KEPT:]

    def on_live(self, address: str, report: Report) -> None:
        """After `on_report`."""
        record = self.by_address[address].record
        if report.live is not None:
            record.live_report = LiveReport(report.release, self._clock.now, report.live)
        # A hello is to say it all again. One that comes before the logs are read says nothing.
        if report.unknown is not None or (report.flags & Flag.HELLO and report.windows):
            record.unknown = {k: n for k, n in (report.unknown or {}).items() if k.isprintable()}

    def erase(self, address: str) -> None:
        """All that is on record of it."""
        self.by_address[address].record = self._unsaved[address] = Participation(address)
        self.index.touch(address)

    def bar(self, address: str, reason: str) -> None:
        """Keep it from work until its next report."""
        record = self._changed(address)
        record.reported = replace(record.reported, reason=reason)

    def expect(self, address: str, weights: Iterable[bytes]) -> None:
        record = self.by_address[address].record
        if fresh := [each for each in weights if each not in record.counted + record.needed]:
            self._changed(address).needed = [*record.needed, *fresh][-_NEEDS_KEPT:]

    def count_dense(self, address: str, size: int) -> None:
        self._changed(address).dense += size
        self.dense += size

    def blame(self, address: str, fault: str) -> None:
        """An empty fault clears the last."""
        if fault != self.by_address[address].record.fault:
            record = self._changed(address)
            self._remember(record, [fault])
            record.fault = fault

    def count_returned(self, address: str) -> None:
        self._changed(address).returned += 1

    def count_rejected(self, address: str) -> None:
        self._changed(address).rejected += 1

    def count_discarded(self, participants: Iterable[Participant]) -> None:
        for each in participants:
            self._changed(each.address).discarded += 1
            self._log.notice(f"discarded an update from {each.name}", warning=True)

    def count_merged(self, participants: Iterable[Participant], round: int | None) -> None:
        """`round` is None for a cohort's."""
        for each in participants:
            record = self._changed(each.address)
            record.merged, record.last_merged = record.merged + 1, round or record.last_merged

    def count_contributed(self, participants: Iterable[Participant]) -> None:
        for each in participants:
            record = self._changed(each.address)
            record.contributed, record.stale = True, each.reported.new_data
            record.fault, record.declines = "", 0

    def count_declined(self, address: str) -> None:
        record = self._changed(address)
        record.declines += 1
        record.declined_with = (record.reported.windows or (0, 0))[0]

    def want_sums_again(self) -> None:
        for address in self.by_address:
            self._changed(address).stale = True

    def forget_contributions(self, addresses: Iterable[str]) -> None:
        for address in addresses:
            record = self._changed(address)
            record.contributed, record.left_out = False, ""

    def leave_out(self, reasons: Mapping[str, str]) -> None:
        """Why, by the address of each device whose sums or updates are not used."""
        for each in self.by_address.values():
            if (reason := reasons.get(each.address, "")) != each.record.left_out:
                self._changed(each.address).left_out = reason
                self._log.notice(
                    f"{each.name}: {reason or 'it is no longer left out'}", warning=bool(reason)
                )

    def is_outside(self, device: DeviceView) -> bool:
        """A gateway gets every job, and chooses among its own devices, which have its tags too."""
        patterns = self._settings.job.devices
        return bool(patterns) and not (
            device.gateway or chooses(patterns, device.name, {**self.site_tags, **device.tags})
        )

    def select(self, site_tags: Mapping[str, str]) -> None:
        """Work out whom the job is for, when it is first hosted."""
        self.site_tags = site_tags
        for participant in self.by_address.values():
            self.reselect(participant)

    def reselect(self, participant: Participant) -> bool:
        """True if the job has just come to leave it out of training."""
        record, outside = participant.record, self.is_outside(participant.device)
        trains = chooses(self._settings.job.train.devices, participant.name, participant.tags)
        passed_over = outside or record.reported.refuses_job or not trains
        was_passed_over = record.passed_over
        if (outside, passed_over) != (record.outside, was_passed_over):
            self._changed(participant.address)
            record.outside, record.passed_over = outside, passed_over
        return passed_over and not was_passed_over

    def count_doubts(self, doubts: Iterable[Doubt]) -> None:
        for doubt in doubts:
            record = self._changed(doubt.address)
            if doubt.agreement:
                record.agreement = doubt.agreement.own, doubt.agreement.usual
            if doubt.agreement and doubt.agreement.distrusted:
                record.rejected += 1
                record.fault = DISTRUSTED
            record.capped += doubt.capped
            if doubt.capped and doubt.outsized:
                record.fault = (
                    "its update was over ten times the usual, which its loss does not explain, and "
                    "was capped. Check its logs."
                )

    def had_turn(self, addresses: Iterable[str], turn: int) -> None:
        """`turn` is any count that rises with the rounds: fair selection goes by it."""
        for address in addresses:
            self._changed(address).last_chance = turn

    def missed_turn(self, addresses: Collection[str], turn: int) -> None:
        self.had_turn(addresses, turn)
        for address in addresses:
            self.blame(
                address, "it missed the round's deadline. Raise train.deadline, or train less."
            )
