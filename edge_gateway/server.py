"""The gateway's shell: the aggregator's, with a second link, to the aggregator."""

import random
from pathlib import Path

from aggregator.brokers.choice import Flags
from aggregator.console.keeper import Keeper
from aggregator.coordinator import Effect, Event
from aggregator.server import Server
from covey.commands.log import log_notice
from covey.events import Notice
from covey.job import Job
from covey.reactor import Reactor
from covey.state.folder import Database
from covey.wire.endpoint import Endpoint
from covey.wire.link import Link
from covey.wire.link_log import LinkLog
from edge_agent.core.voice import Identity
from edge_agent.core.work import Leave
from edge_agent.daemon import steer_link
from edge_gateway.site import NO_JOB, FromUplink, Site, ToUplink


class GatewayServer(Server):
    core: Site

    def __init__(
        self,
        identity: Identity,
        upstream: Endpoint,
        folder: Path,
        flags: Flags,
        database: Database,
        reactor: Reactor,
        console: Keeper | None,
    ) -> None:
        self._identity, self._upstream = identity, upstream
        self._uplink = Link(reactor)
        self._uplink_log = LinkLog(self._uplink)
        super().__init__(None, NO_JOB, folder, flags, database, reactor, console)

    def _make_core(self, job: Job) -> Site:
        now = self._reactor.now()
        return Site(self._identity, self._secret, self._database, random.Random(), now)

    def _hear(self) -> list[Event]:
        steer_link(self._uplink, self.core.uplink, self._upstream, self._identity)
        events = [*super()._hear(), *map(FromUplink, self._uplink.poll())]
        for notice in self._uplink_log.news():
            log_notice(Notice(f"uplink: {notice.text}", notice.warning))
        return events

    @property
    def _wake_at(self) -> float:
        return min(super()._wake_at, self._uplink.wake_at)

    def _carry_out(self, effect: Effect) -> None:
        if isinstance(effect, ToUplink):
            self._uplink.publish(effect)
        else:
            super()._carry_out(effect)

    def leave(self) -> None:
        """Tell the aggregator, so that no round waits for this site."""
        self._feed([FromUplink(Leave())])
        self._uplink.close()
