"""`covey notify`."""

import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import click

from aggregator.commands.state import state_option
from covey.commands.options import Decorator, log_option
from covey.errors import CoveyError, InputError

_LOOK_SECONDS = 5.0
_REST = 10
"""On a large fleet, it rests so many times as long as a look took."""


def mlflow_option(about: str) -> Decorator:
    return click.option("--mlflow", metavar="URI", help=f"{about} to this MLflow tracking server.")


@click.command()
@state_option
@click.option(
    "--webhook",
    envvar="COVEY_WEBHOOK",
    show_envvar=True,
    metavar="URL",
    help="POST a JSON message for each change in releases and alerts.",
)
@mlflow_option("Log each job's rounds, and register its releases,")
@click.option("--once", is_flag=True, help="Catch up, and stop.")
@log_option
def notify(state: Path, webhook: str | None, mlflow: str | None, once: bool) -> None:
    """Follow a fleet, and tell a webhook or MLflow what happens.

    Run it beside `covey serve`. As a process of its own, it never holds up a round, and can say
    that the aggregator has stopped. What is not accepted is tried again.
    """
    from covey.reactor import Reactor

    reactor = Reactor()
    reactor.stop_on_signals()

    from aggregator.notifying.tracking import Tracker
    from aggregator.notifying.webhook import FleetWebhook
    from aggregator.remote import snapshot
    from covey.commands.log import log_notice, start_logging
    from covey.events import Notice

    if not (webhook or mlflow):
        raise InputError("there is nobody to notify", "Give --webhook URL, --mlflow URI, or both.")
    start_logging()
    with snapshot(state):
        pass  # It must be a fleet's folder.
    tracker = cache(Tracker)
    chores: dict[str, Callable[[], None]] = {}
    if webhook:
        chores["the webhook"] = FleetWebhook(webhook, state).catch_up
    if mlflow:
        chores["MLflow"] = lambda: tracker(mlflow).catch_up(state)
    working: dict[str, bool] = {}
    while not reactor.stopping:
        began, faults = time.thread_time(), {name: _fault_of(x) for name, x in chores.items()}
        if once and (fault := next(filter(None, faults.values()), None)):
            raise fault
        for name, fault in faults.items():
            if working.get(name) is not (fault is None):
                working[name] = fault is None
                text = f"{fault.one_line} It is tried again." if fault else f"{name} is up to date"
                log_notice(Notice(text, bool(fault)))
        if once:
            return
        reactor.sleep(max(_LOOK_SECONDS, _REST * (time.thread_time() - began)))


def _fault_of(chore: Callable[[], None]) -> CoveyError | None:
    try:
        chore()
    except CoveyError as error:
        return error
    return None
