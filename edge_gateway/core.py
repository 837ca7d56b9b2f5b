"""The gateway's core: an agent towards its aggregator, and a fleet towards its site.

The work that an agent would give to its worker goes to the site's copy of that job. Both keep their
records in one store, so what leaves the site's poll enters the agent's outbox in the same commit.
"""

import random
from dataclasses import dataclass

from aggregator.brokers.choice import BrokerLocation
from aggregator.fleet.fleet import Fleet, FleetEffect, FleetEvent
from aggregator.fleet.job_list import job_records
from aggregator.tokens import token_for, with_broker
from covey.events import Clock, Connected, Disconnected, LinkEvent, Notice, Publish, Save, Tick
from covey.job import Job
from covey.operator_log import OperatorLog
from covey.state.records import Records, Store
from covey.wire.token import REFERRED
from edge_agent import core as agent
from edge_agent.core import Leave
from edge_agent.jobs.models import FollowedPath
from edge_agent.jobs.work import Dropped, ForJob, Outcome, Work
from edge_agent.session.identity import Identity
from edge_agent.session.trust import Trusted
from edge_gateway.site import SiteJob, for_site

_SURVEY_SECONDS = 2.0
_PREFIX = "uplink/"


@dataclass(frozen=True, slots=True)
class FromUplink:
    """An event of the link to the aggregator."""

    event: LinkEvent | Leave


@dataclass(frozen=True, slots=True)
class ToUplink:
    """An effect: a message for the aggregator."""

    message: Publish


class _UplinkStore:
    """The agent's part of the site's records."""

    def __init__(self, records: Records) -> None:
        self._records = records

    def get(self, key: str) -> bytes | None:
        return self._records.get_bytes(_PREFIX + key)

    def names(self, prefix: str) -> list[str]:
        return [key.removeprefix(_PREFIX) for key in self._records.names(_PREFIX + prefix)]

    def apply(self, save: Save) -> None:
        for key, value in save.writes.items():
            if value is None:
                self._records.delete(_PREFIX + key)
            else:
                self._records.put_bytes(_PREFIX + key, value)


class Gateway:
    """Until its aggregator has named the jobs, devices may enrol, but are told nothing."""

    def __init__(
        self, identity: Identity, secret: bytes, store: Store, chance: random.Random, now: float
    ) -> None:
        self.records, self._clock = Records(store), Clock(now)
        self.log = OperatorLog(self.records)
        self.fleet = Fleet(secret, self.records, self._clock, self.log)
        self._uplink_store = _UplinkStore(self.records)
        self.uplink = agent.Agent(identity, self._uplink_store, chance, now, _SURVEY_SECONDS)
        self.sites: dict[int, SiteJob] = {}
        self._following: dict[int, Job] = {}
        self._tags, self._secret = identity.tags, secret
        self._broker_up = self._was_told = False
        self._to_uplink: list[ToUplink | Trusted] = []
        self._follow_uplink()

    def offer(self, location: BrokerLocation) -> None:
        """An intake worker tells its aggregator how devices can join it."""
        fleet, secret = self.fleet, self._secret
        if self.uplink.trust.token.ticket.worker:
            token = token_for(fleet.state, fleet.keys, fleet.signer, secret, REFERRED)
            self.uplink.session.own_token = with_broker(
                token, location, fleet.keys, secret
            ).encode()

    @property
    def wake_at(self) -> float:
        return min(self.fleet.wake_at, self.uplink.wake_at)

    def handle(
        self, event: FleetEvent | FromUplink, now: float
    ) -> list[FleetEffect | ToUplink | Trusted]:
        self._clock.now = now
        if isinstance(event, FromUplink):
            self._tell_uplink(event.event)
        elif now >= self.uplink.wake_at:
            self._tell_uplink(Tick())
        if isinstance(event, Connected | Disconnected):
            self._broker_up = isinstance(event, Connected)
        knows_jobs = self.sites or self._was_told
        if knows_jobs and self._broker_up and not self.fleet.connected:
            self.fleet.take(Connected())
        if not isinstance(event, FromUplink | Connected):
            self.fleet.take(event)
        effects: list[FleetEffect | ToUplink | Trusted] = [*self.fleet.settle(), *self._to_uplink]
        self._to_uplink = []
        return effects

    def _tell_uplink(self, event: agent.Event) -> None:
        events = [event]
        while events:
            effects = self.uplink.handle(events.pop(0), self._clock.now)
            for effect in effects:
                if isinstance(effect, Save):
                    self._uplink_store.apply(effect)
            self._follow_uplink()
            events += filter(None, map(self._carry_out, effects))
        schedule = self.uplink.session.schedule
        lost = "the aggregator is out of reach; the site goes on with the release that it has"
        for site in self.sites.values():
            site.wait_for("" if schedule.acknowledged or schedule.napping else lost)

    def _carry_out(self, effect: agent.Effect) -> ForJob | None:
        if isinstance(effect, Publish):
            self._to_uplink.append(ToUplink(effect))
        elif isinstance(effect, Trusted):
            self._to_uplink.append(effect)
        elif isinstance(effect, Notice):
            self.log.notice(f"uplink: {effect.text}", warning=effect.warning)
        elif isinstance(effect, Dropped):
            self._drop(effect.owner)
        elif isinstance(effect, FollowedPath) and (site := self.sites.get(effect.owner)):
            site.copy_path(effect, self.uplink.jobs.runs[effect.owner].models.ids)
        elif isinstance(effect, Work) and (outcome := self.sites[effect.owner].take(effect)):
            return ForJob(effect.owner, outcome)
        return None

    def _drop(self, number: int) -> None:
        self._was_told = True
        if site := self.sites.pop(number, None):
            del self._following[number]
            site.retire()
            self.fleet.drop(site)

    def _follow_uplink(self) -> None:
        trust, state = self.uplink.trust.trust, self.fleet.state
        state.authority, state.authority_root, state.authority_version = (
            trust.token.signer_of_releases
        )
        for number, run in self.uplink.jobs.runs.items():
            if (job := run.models.job) is None:
                continue
            site = self.sites.get(number) or self._host(number, for_site(job))
            if job is not self._following.get(number) and for_site(job) != site.settings.job:
                site.apply_settings(for_site(job))
                self.fleet.on_edited()
            self._following[number] = job
            site.copy_revisions(run.models.revisions)
            site.keep = run.keep
            site.copy_labels(run.models)
            site.pass_on_keys(trust.chain)

    def _host(self, number: int, job: Job) -> SiteJob:
        def answer(outcome: Outcome) -> None:
            self._tell_uplink(ForJob(number, outcome))

        records = job_records(self.records, number)
        log = self.log.of_job(records, job.name * bool(number))
        site = SiteJob(number, job, self.fleet.roster, records, self._clock, log, answer)
        site.participants.select(self._tags)
        self.sites[number] = site
        self.fleet.host(site)
        return site
