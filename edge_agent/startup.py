"""Checks what an owner asks for, takes the state folder, and runs the agent until it is stopped."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from covey.commands.log import log
from covey.commands.text import printable
from covey.errors import CoveyError, InputError
from covey.outputs import AGENT_STATE, check_state_folder
from covey.plan.trainer import find_provider
from covey.reactor import Reactor
from covey.state.lock import FolderLock
from covey.wire.endpoint import Access, Endpoint, parse_url
from covey.wire.token import Token
from edge_agent import erasure, settings, spares
from edge_agent.daemon import Setup, run_agent
from edge_agent.jobs.runtime import Runtime
from edge_agent.model_files import ModelFiles
from edge_agent.policy import Policy
from edge_agent.settings import parse_requirement, standing, standing_requirement

if TYPE_CHECKING:
    from edge_agent.serving.places import Places
    from edge_agent.serving.program import Program


@dataclass(frozen=True)
class AgentOptions:
    """Each is the flag of `covey agent` that has much the same name."""

    state: Path
    join: str | None = None
    data: Path | None = None
    name: str | None = None
    tags: tuple[str, ...] = ()
    broker: str | None = None
    broker_access: Access = field(default_factory=Access)
    provider: str | None = None
    threads: int = 1
    policy: Policy = field(default_factory=Policy)
    allow_upload: bool = False
    share_readings: bool = False
    site: Endpoint | None = None
    require: str | None = None
    refused: tuple[str, ...] = ()
    places: "Places | None" = None
    program: "Program | None" = None


class OpenAgent:
    """An agent that holds its state folder. Raises `InputError` for a bad option."""

    def __init__(self, asked: AgentOptions, reactor: Reactor) -> None:
        token = settings.read_token(asked.join) if asked.join else None
        if token and token.ticket.gateway:
            raise InputError("that token is for a gateway", "Get a device's with `covey token`.")
        if asked.data is not None:
            settings.check_data(asked.data, asked.state)
        try:
            find_provider(asked.provider)
        except CoveyError as error:
            raise InputError(error.cause, error.fix) from None
        parse_requirement(asked.require)
        settings.parse_tags(() if asked.tags == ("none",) else asked.tags)
        route = settings.BrokerRoute(
            parse_url(asked.broker) if asked.broker else None, asked.broker_access
        )
        check_state_folder(asked.state, AGENT_STATE)
        self._reactor, self._lock = reactor, FolderLock(asked.state)
        try:
            self.setup = self._set_up(asked, token, route)
        except BaseException:
            self._lock.close()
            raise

    def _set_up(
        self, asked: AgentOptions, token: Token | None, route: settings.BrokerRoute
    ) -> Setup:
        state = asked.state
        forgotten = erasure.is_forgotten(state)
        for news in spares.mend(state):
            log.warning("%s", printable(news))
        identity = settings.load_identity(state, token, asked.name, {})
        endpoint = route.to(identity.trusted)
        identity = replace(
            identity,
            least_group=standing_requirement(state, asked.require),
            tags=settings.parse_tags(standing(state / "tags", asked.tags)),
            may_upload=asked.allow_upload,
            shares_readings=asked.share_readings,
            refused_jobs=frozenset(standing(state / "refuse-job", asked.refused)),
            route=endpoint.digest,
        )
        log.info("%s starts, with the broker at %s", printable(identity.name), endpoint.url)
        models, runtime = ModelFiles(state), partial(Runtime, asked.provider, asked.threads)
        serving = None
        if asked.places and not forgotten:
            from edge_agent.serving.service import Service  # An agent that only trains needs none.

            places = asked.places.beside(endpoint)
            serving = Service(places, state, models, self._reactor, identity.name, asked.program)
        return Setup(
            state, asked.data, identity, route, asked.policy, runtime, models, serving, asked.site
        )

    def run(self, beat: Callable[[], object] = bool) -> None:
        """`beat` is called as often as its loop turns."""
        setup, state = self.setup, self.setup.folder
        try:
            if not erasure.is_forgotten(state):
                with setup.serving or nullcontext():
                    run_agent(setup, self._reactor, beat)
            if erasure.is_forgotten(state):
                identity = replace(setup.identity, trust=settings.load_trust(state))
                erasure.erase(state, identity, setup.route, self._reactor)
        finally:
            self._lock.close()
