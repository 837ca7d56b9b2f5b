"""`covey serve`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from aggregator.commands.hosting import greet, hosted, hosting_options, unset_option
from aggregator.commands.state import state_option
from covey.commands.options import log_option, set_option


@click.command()
@click.argument("job_file", metavar="[JOB]", type=click.Path(path_type=Path), required=False)
@state_option
@hosting_options
@click.option(
    "--exit-when-done", is_flag=True, help="Stop once every job's last release has gone out."
)
@set_option
@unset_option("Drop an earlier start's --set of this key, or with `console`, its --console.")
@log_option
def serve(
    job_file: Path | None,
    state: Path,
    console_address: str | None,
    take_over: bool,
    exit_when_done: bool,
    settings: tuple[str, ...],
    unset: tuple[str, ...],
    **broker: Any,
) -> None:
    """Run the aggregator, its broker and its console.

    On a terminal, it prints a join token and a link to the console. Started again with the same
    state folder, it goes on with all its jobs, and needs no JOB. Saving JOB applies it, as
    `covey apply` does. A --set stands across restarts, until --unset drops it or JOB's own value
    for that key changes.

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
    from aggregator.fleet.job_list import job_records
    from aggregator.job_file import JobFile
    from aggregator.overrides import read_overrides
    from aggregator.recovery import has_run
    from aggregator.server import Server, no_job
    from covey.commands.log import log, start_logging
    from covey.commands.text import printable
    from covey.errors import CoveyError, InputError
    from covey.state.files import DATABASE

    start_logging()
    keys = tuple(key for key in unset if key != "console")
    if job_file is None and (settings or keys):
        raise InputError("--set and --unset change a JOB, and none is given", "Name its file.")
    source = JobFile(job_file, settings, keys) if job_file else None
    # So that a mistake in the job leaves no folder behind.
    if not ((state / DATABASE).exists() or has_run(state)):
        if source is None:
            raise no_job(state)
        source.start({})
    with hosted(state, reactor, console_address, unset, (), take_over) as host:

        def announce() -> None:
            where, runs = server.broker.location.url, server.core.runs.values()
            if moved_to := server.core.fleet.keys.moved_to:
                log.info("serving no job at %s: devices are sent on to %s", where, moved_to)
                return
            for run in runs:
                name, round = printable(run.name), run.rounds.progress.round
                log.info("serving %s at %s, from round %d", name, where, round + 1)
                if overrides := read_overrides(job_records(server.records, run.number)):
                    words = ", ".join(f"{key}={each.value}" for key, each in overrides.items())
                    log.info("with %s, from --set, until --unset KEY", printable(words))
            if not runs:
                log.info("serving no job at %s: `covey apply` adds one", where)
            greet(server, host.console)

        def is_over() -> bool:
            return exit_when_done and server.core.done

        start = partial(Server, source, BrokerFlags(**broker), host.database, reactor, host.console)
        (server := start()).run(announce, is_over)
        # After a rotation of its keys, or when the clock is set.
        while server.starts_again and not reactor.stopping:
            (server := start(after=server)).run(announce, is_over)
        released = all(run.releases.live for run in server.core.runs.values())
        if exit_when_done and server.core.done and not released:
            raise CoveyError("the job ended with no release", "`covey releases` says why.")
    log.info("stopped")
