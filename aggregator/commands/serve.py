"""`covey serve`."""

from pathlib import Path
from typing import Any

import click

from aggregator.commands.hosting import greet, hosting_options
from aggregator.commands.state import state_option
from covey.commands.options import log_option, set_option


@click.command()
@click.argument("job_file", metavar="JOB", type=click.Path(path_type=Path))
@state_option
@hosting_options
@click.option("--exit-when-done", is_flag=True, help="Stop once the last release has gone out.")
@set_option
@log_option
def serve(
    job_file: Path,
    state: Path,
    console_address: str | None,
    exit_when_done: bool,
    settings: tuple[str, ...],
    **broker: Any,
) -> None:
    """Run the aggregator, its broker and its console.

    It prints a join token and the console's address. Started again with the same state folder, it
    goes on where it stopped. Edits to JOB apply while it runs.

    \b
    Examples:
      covey serve job.toml
      covey serve job.toml --listen 0.0.0.0:8883 --advertise fleet.example.com:8883
    """
    from covey.reactor import Reactor

    reactor = Reactor()
    reactor.stop_on_signals()

    import amqtt  # noqa: F401 - so that a missing extra is reported here, not by the child.

    from aggregator.brokers.choice import BrokerFlags
    from aggregator.console.process import run_console
    from aggregator.server import JobFile, Server
    from covey.commands.log import log, start_logging
    from covey.commands.text import printable
    from covey.errors import CoveyError
    from covey.state.folder import Database, FolderLock

    start_logging()
    source = JobFile(job_file, settings)
    job = source.load()
    FolderLock(state)
    with (
        Database(state, "aggregator", create=True) as database,
        run_console(state, console_address, reactor) as console,
    ):
        server = Server(source, job, BrokerFlags(**broker), database, reactor, console)

        def announce() -> None:
            where, round = server.broker.location.url, server.core.run.rounds.progress.round
            log.info("serving %s at %s, from round %d", printable(job.name), where, round + 1)
            greet(state, server.core, console)

        server.run(announce, lambda: exit_when_done and server.core.done)
        if exit_when_done and server.core.done and server.core.run.releases.live is None:
            raise CoveyError("the job ended with no release", "`covey releases` says why.")
    log.info("stopped")
