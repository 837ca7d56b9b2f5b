"""The gateway's shell: a fleet's, with a second link, to the aggregator."""

import random
from dataclasses import replace

from aggregator.brokers.choice import BrokerFlags
from aggregator.console.process import ConsoleProcess
from aggregator.hosting import FleetShell
from aggregator.key_file import load_key
from covey.commands.log import follow_clock, log_notice
from covey.events import Notice
from covey.reactor import Reactor
from covey.state.folder import Database
from covey.state.records import Records
from covey.wire.link import Link
from covey.wire.link_log import LinkLog
from edge_agent.core import Leave
from edge_agent.daemon import steer_link
from edge_agent.session.identity import Identity
from edge_agent.session.trust import Trusted
from edge_agent.settings import BrokerRoute, save_trust
from edge_gateway.core import FromUplink, Gateway, ToUplink


class GatewayServer(FleetShell):
    """What `covey gateway` runs."""

    def __init__(
        self,
        identity: Identity,
        upstream: BrokerRoute,
        flags: BrokerFlags,
        database: Database,
        reactor: Reactor,
        console: ConsoleProcess | None,
    ) -> None:
        follow_clock(reactor)
        identity = replace(identity, route=upstream.to(identity.trusted).digest)
        self._identity, self._upstream = identity, upstream
        self._uplink = Link(reactor)
        self._uplink_log = LinkLog(self._uplink)
        secret = load_key(database.path.parent, Records(database))
        self.core = Gateway(identity, secret, database, random.Random(), reactor.now())
        super().__init__(self.core, secret, flags, database, reactor, console)
        self.core.offer(self.broker.location)

    def _hear(self) -> list[object]:
        steer_link(self._uplink, self.core.uplink, self._upstream, self._identity)
        events = [*super()._hear(), *map(FromUplink, self._uplink.poll())]
        for notice in self._uplink_log.news():
            log_notice(Notice(f"uplink: {notice.text}", notice.warning))
        return events

    @property
    def _wake_at(self) -> float:
        return min(super()._wake_at, self._uplink.wake_at)

    def _carry_out(self, effect: object) -> None:
        if isinstance(effect, ToUplink):
            self._uplink.publish(effect.message)
        elif isinstance(effect, Trusted):
            save_trust(self.folder / "uplink", effect.trust)
        else:
            super()._carry_out(effect)

    def leave(self) -> None:
        """Tell the aggregator, so that no round waits for this site."""
        self._feed([FromUplink(Leave())])
        self._uplink.close()
