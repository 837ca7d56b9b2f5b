"""What `covey serve` and `covey gateway` share: their flags, and a greeting."""

import os
import stat
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from aggregator.commands.token import DEFAULT_LIFETIME, parse_lifetime
from covey.commands.options import broker_options, together

if TYPE_CHECKING:
    from aggregator.console.process import ConsoleProcess
    from aggregator.hosting import FleetCore

_INITS = "docker-init", "podman-init", "catatonit", "tini", "dumb-init"

hosting_options = together(
    click.option(
        "--broker",
        envvar="COVEY_BROKER",
        show_envvar=True,
        metavar="embedded|mosquitto|URL",
        help="The built-in one (loopback only), a Mosquitto that Covey runs with TLS, or your own: "
        "mqtt, mqtts, ws or wss://[USER:PASSWORD@]HOST:PORT.  [default: by --listen]",
    ),
    click.option(
        "--listen",
        metavar="HOST:PORT",
        help="Where Covey's broker listens.  [default: a free port on loopback]",
    ),
    click.option(
        "--advertise", metavar="HOST:PORT", help="The address for devices, if it differs."
    ),
    broker_options,
    click.option(
        "--console",
        "console_address",
        envvar="COVEY_CONSOLE",
        show_envvar=True,
        metavar="HOST:PORT|off",
        help="Where the web console, its API and /metrics listen.  "
        "[default: 127.0.0.1:8420, or a free port if that is taken]",
    ),
)
"""All but `console_address` are the fields of `BrokerFlags`."""


def greet(state: Path, core: "FleetCore", console: "ConsoleProcess | None") -> None:
    """Say where the console is, and how devices join."""
    from aggregator.console.process import TOKEN_FILE
    from aggregator.tokens import mint
    from covey.commands.log import log
    from covey.commands.text import printable

    # All that a container's own command prints is kept as its log, even on a terminal.
    terminal = sys.stdout.isatty() and not _runs_a_container()
    if console and terminal:
        click.echo(f"Open the console:\n\n  {console.link}\n")
    elif console:
        place = printable(str(state / TOKEN_FILE))
        log.info("the console is at %s and its token is in %s", console.url, place)
    if terminal or (_is_pipe() and not core.fleet.roster.devices and not _runs_a_container()):
        token = mint(state, core.records, parse_lifetime(DEFAULT_LIFETIME)).encode()
        click.echo(f"On each device, run:\n\n  covey agent --data LOGS --join {token}\n")
    else:  # The output is a log, and a token is a secret.
        log.info("for a join token, run: covey token --state %s", state)


def _is_pipe() -> bool:
    return stat.S_ISFIFO(os.fstat(1).st_mode)


def _runs_a_container() -> bool:
    """As its first process, or as the child of the init that `docker run --init` adds."""
    first = Path("/proc/1/comm")
    under_init = os.getppid() == 1 and first.exists() and first.read_text().strip() in _INITS
    return os.getpid() == 1 or under_init
