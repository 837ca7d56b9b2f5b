"""`covey gateway`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from aggregator.commands.hosting import greet, hosted, hosting_options, unset_option
from covey.commands.options import access_options, join_option, log_option, state_option
from edge_agent.options import tag_option

if TYPE_CHECKING:
    from covey.wire.endpoint import Access


@click.command()
@join_option("A token from `covey token --gateway`, or a file that holds one. Needed only once.")
@state_option("covey-state", "The gateway's state folder.")
@click.option("--id", "name", metavar="NAME", help="The site's name.  [default: the host name]")
@tag_option
@click.option(
    "--uplink",
    envvar="COVEY_UPLINK",
    show_envvar=True,
    metavar="URL",
    help="Reach the aggregator by this broker, not the token's.",
)
@access_options("uplink", "the uplink")
@hosting_options
@unset_option("`tag` or `console`: drop what an earlier start gave that flag.")
@log_option
def gateway(
    join: str | None,
    state: Path,
    name: str | None,
    tags: tuple[str, ...],
    uplink: str | None,
    uplink_access: "Access",
    console_address: str | None,
    take_over: bool,
    unset: tuple[str, ...],
    **broker: Any,
) -> None:
    """Merge a site's updates, and send one to the aggregator.

    The site's agents join the gateway as they would an aggregator, and `covey token`, `status` and
    `revoke` work on its state folder. It goes on serving its site while the uplink is down.

    \b
    Example:
      covey gateway --join TOKEN --listen 0.0.0.0:8883 --advertise depot.example.com:8883
    """
    from covey.reactor import Reactor

    reactor = Reactor()
    reactor.stop_on_signals()

    from functools import partial

    import amqtt  # noqa: F401 - so that a missing extra is reported here, not by the child.

    from aggregator.brokers.choice import BrokerFlags
    from aggregator.key_file import KEY_FILE
    from covey.commands.log import log, start_logging
    from covey.commands.text import printable
    from covey.errors import InputError
    from covey.state.files import make_folder
    from covey.wire.endpoint import parse_url
    from edge_agent import settings, spares
    from edge_gateway.server import GatewayServer

    start_logging()
    token, own = settings.read_token(join) if join else None, state / "uplink"
    if token and not token.ticket.gateway:
        raise InputError("that token is for a device", "Get one with `covey token --gateway`.")
    if not own.exists() and (token is None or (state / KEY_FILE).exists()):
        raise InputError(
            f"{state} is not a gateway's state folder",
            "Give --state a new folder, and --join a token from `covey token --gateway`.",
        )
    if unknown := set(unset) - {"tag", "console"}:
        raise InputError(f"--unset {min(unknown)} names no flag", "It takes tag or console.")
    settings.parse_tags(tags)
    elsewhere = parse_url(uplink) if uplink else None
    with hosted(state, reactor, console_address, unset, tags, take_over) as host:
        make_folder(own)
        for news in spares.mend(own):
            log.warning("%s", printable(news))
        upstream = settings.BrokerRoute(elsewhere, uplink_access)
        above = upstream.to(settings.load_identity(own, token, name, {}).trusted).url

        def announce(server: GatewayServer) -> None:
            site, where = printable(name or ""), server.broker.location.url
            log.info("serving %s at %s, for the aggregator at %s", site, where, above)
            greet(server, host.console)

        while not reactor.stopping:  # It starts again after a rotation, or when the clock is set.
            identity = settings.load_identity(own, token, name, settings.parse_tags(host.tags))
            name, flags = identity.name, BrokerFlags(**broker)
            server = GatewayServer(identity, upstream, flags, host.database, reactor, host.console)
            server.run(partial(announce, server))
            server.leave()
    log.info("stopped")
