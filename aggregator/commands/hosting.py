"""What `covey serve` and `covey gateway` share: their flags, their folder, and a greeting."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from aggregator.token_terms import DEFAULT_LIFETIME, DEFAULT_USES, parse_lifetime
from covey.commands.options import Decorator, access_options, together

if TYPE_CHECKING:
    from aggregator.console.process import ConsoleProcess
    from aggregator.hosting import FleetShell
    from covey.reactor import Reactor
    from covey.state.folder import Database

_INITS = "docker-init", "podman-init", "catatonit", "tini", "dumb-init"
_PRIVATE = "broker", "tensorboard", "uploads*", "uplink", "console.log"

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
    access_options("broker"),
    click.option(
        "--console",
        "console_address",
        envvar="COVEY_CONSOLE",
        show_envvar=True,
        metavar="HOST:PORT|off",
        help="Where the web console, its API and /metrics listen.  "
        "[default: as at the last start; at first 127.0.0.1:8420, or a free port]",
    ),
    click.option(
        "--take-over",
        is_flag=True,
        help="Run the fleet from this folder, though it once gave way to a copy. Stop that first.",
    ),
)
"""All but the last two are the fields of `BrokerFlags`."""


def unset_option(about: str) -> Decorator:
    return click.option("--unset", multiple=True, metavar="KEY", help=f"{about} May be repeated.")


@dataclass(frozen=True)
class HostedFolder:
    """An open state folder, with its console, and a gateway's tags."""

    database: "Database"
    console: "ConsoleProcess | None"
    tags: tuple[str, ...]


@contextmanager
def hosted(
    state: Path,
    reactor: "Reactor",
    console_address: str | None,
    unset: tuple[str, ...],
    tags: tuple[str, ...],
    take_over: bool,
) -> Iterator[HostedFolder]:
    """Takes the folder. A flag that is left out is as at the last start."""
    from aggregator.console.process import run_console
    from aggregator.hosting import GAVE_WAY, second_copy
    from aggregator.overrides import standing_flags
    from aggregator.recovery import recover
    from covey.commands.log import log_notice
    from covey.operator_log import OperatorLog
    from covey.outputs import AGGREGATOR_STATE, check_state_folder
    from covey.state.folder import Database
    from covey.state.lock import FolderLock
    from covey.state.records import Records

    # All that this process and its children write is for its own user: uploads are raw readings.
    os.umask(0o077)
    check_state_folder(state, AGGREGATOR_STATE)
    FolderLock(state)
    recovered = recover(state, reactor.now())
    with Database(state, "aggregator", create=True) as database:
        for path in (found for name in _PRIVATE for found in state.glob(name)):
            with suppress(FileNotFoundError, PermissionError):
                path.chmod(path.stat().st_mode & 0o700)
        records = Records(database)
        if records.get(GAVE_WAY, bool) and not take_over:
            raise second_copy(state)
        records.delete(GAVE_WAY)
        (log := OperatorLog(records)).note("recovery", recovered)
        for notice in log.drain():
            log_notice(notice)
        given = {"console": (console_address,) if console_address else (), "tag": tags}
        flags = standing_flags(records, given, unset, reactor.now())
        with run_console(state, "".join(flags["console"]), reactor) as console:
            for save in records.drain():  # They commit with the core's first, so only if it starts.
                database.apply(save)
            yield HostedFolder(database, console, flags["tag"])


def greet(shell: "FleetShell", console: "ConsoleProcess | None") -> None:
    """Say where the console is, and how devices join. A secret goes only to a terminal."""
    from aggregator.tickets import limits_of
    from aggregator.tokens import mint, new_issue
    from covey.commands.log import log
    from covey.commands.text import printable

    if shell.has_moved:
        return
    # All that a container's own command prints is kept as its log, even on a terminal.
    if not sys.stdout.isatty() or _runs_a_container():
        command = f"covey token --state {printable(str(shell.folder))}"
        if console:
            log.info("the console is at %s; to sign in, run: %s --console", console.url, command)
        log.info("for a join token, run: %s", command)
        return
    if console:
        click.echo(f"Open the console:\n\n  {console.link}\n")
    issue = new_issue(parse_lifetime(DEFAULT_LIFETIME), DEFAULT_USES)
    shell.ask(issue, "a start, on a terminal")
    token = mint(shell.folder, shell.records, issue).encode()
    click.echo(f"On each device, run:\n\n  covey agent --data LOGS --join {token}\n")
    click.echo(f"That token lets in {limits_of(issue.ticket)}. `covey token` makes others.\n")


def _runs_a_container() -> bool:
    """As its first process, or as the child of the init that `docker run --init` adds."""
    first = Path("/proc/1/comm")
    under_init = os.getppid() == 1 and first.exists() and first.read_text().strip() in _INITS
    return os.getpid() == 1 or under_init
