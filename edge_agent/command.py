"""`covey agent`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from covey.commands.options import access_options, join_option, log_option, state_option
from edge_agent.options import link_options, policy_options, source_options, tag_option

if TYPE_CHECKING:
    from covey.wire.endpoint import Access


@click.command()
@source_options
@click.option(
    "--predictions",
    envvar="COVEY_PREDICTIONS",
    show_envvar=True,
    metavar="FILE|URL",
    help="Score live windows, from --sensors or else the growing logs, into this file or topic.",
)
@click.option(
    "--events",
    envvar="COVEY_EVENTS",
    show_envvar=True,
    metavar="FILE|URL",
    help="Send alarms, and the classes of events.classes, to this file, topic or HTTP webhook.",
)
@click.option("--share-events", is_flag=True, help="Let the fleet's console show when events come.")
@click.option(
    "--pcm",
    default="16000:1",
    show_default=True,
    metavar="RATE[:CHANNELS]",
    help="Those of a pipe of 16-bit samples that has no WAV header.",
)
@join_option("A token from `covey token`, or a file that holds one. Needed only the first time.")
@state_option("covey-agent", "Where the agent keeps its key, its work and model.onnx.")
@click.option("--id", "name", metavar="NAME", help="The device's name.  [default: the host name]")
@tag_option
@link_options
@click.option("--provider", metavar="NAME", help="Train on this execution provider, such as cuda.")
@click.option(
    "--threads",
    type=click.IntRange(1, 1024),
    default=1,
    show_default=True,
    metavar="N",
    help="CPU threads for training.",
)
@policy_options
@click.option(
    "--allow-upload",
    is_flag=True,
    help="Let a job take raw windows for labelling, or activations and labels for split learning.",
)
@click.option(
    "--share-readings",
    is_flag=True,
    help="Let its neighbours in a job's [graph] have its readings of the target, past and live.",
)
@click.option(
    "--site-broker",
    envvar="COVEY_SITE_BROKER",
    show_envvar=True,
    metavar="URL",
    help="The local broker on which it trains with its peers, while its uplink is down.",
)
@access_options("site", "the site's broker", ("client-id", "header"))
@click.option(
    "--require",
    metavar="secure-aggregation[=N]",
    help="Take part only in masked sums, of at least N devices (3 if omitted). "
    "It stays in force until --require none.",
)
@click.option(
    "--refuse-job",
    "refused",
    multiple=True,
    metavar="NAME",
    help="Neither train nor serve this job. May be repeated. It stays in force until it is given "
    "again, or as --refuse-job none.",
)
@log_option
def agent(
    data: Path | None,
    sensors: str | None,
    predictions: str | None,
    events: str | None,
    share_events: bool,
    pcm: str,
    join: str | None,
    state: Path,
    name: str | None,
    tags: tuple[str, ...],
    broker: str | None,
    broker_access: "Access",
    sensors_access: "Access",
    provider: str | None,
    threads: int,
    allow_upload: bool,
    share_readings: bool,
    site_broker: str | None,
    site_access: "Access",
    require: str | None,
    refused: tuple[str, ...],
    **owner: Any,
) -> None:
    """Run on a device: train on its logs and keep its model current.

    Each job's live release is at STATE/jobs/NAME/model.onnx, and the first job's also at
    STATE/model.onnx. The agent waits for a broker or an aggregator that is not there, and stops
    cleanly on SIGTERM. It remembers its tags until it is given others, or --tag none.

    \b
    Examples:
      covey agent --join TOKEN --data /var/log/sensors
      covey agent --join TOKEN --sensors mqtt://localhost/sensors --predictions out.jsonl
    """
    from contextlib import nullcontext
    from dataclasses import replace
    from functools import partial

    from covey.commands.log import log, start_logging
    from covey.commands.text import printable
    from covey.errors import CoveyError, InputError
    from covey.reactor import Reactor
    from edge_agent.memory import share_one_heap

    start_logging()
    share_one_heap()
    reactor = Reactor()
    reactor.stop_on_signals()  # Before the slow imports, so that an early SIGTERM is clean too.

    from covey.outputs import AGENT_STATE, check_state_folder
    from covey.plan.trainer import find_provider
    from covey.state.lock import FolderLock
    from covey.wire.endpoint import parse_url
    from edge_agent import erasure, policy, settings, spares
    from edge_agent.daemon import Setup, run_agent
    from edge_agent.jobs.runtime import Runtime
    from edge_agent.model_files import ModelFiles
    from edge_agent.settings import parse_requirement, standing, standing_requirement

    token = settings.read_token(join) if join else None
    if token and token.ticket.gateway:
        raise InputError("that token is for a gateway", "Get a device's with `covey token`.")
    if data is None and not sensors:
        raise InputError("the agent has no data", "Give it --data PATH, --sensors URL, or both.")
    if data is not None:
        settings.check_data(data, state)
    places = None
    if sensors or predictions or events or share_events or share_readings:
        from edge_agent.serving.places import parse_places
        from edge_agent.serving.service import Service

        places = parse_places(data, sensors, predictions, events, pcm, share_events, sensors_access)
    try:
        find_provider(provider)
    except CoveyError as error:
        raise InputError(error.cause, error.fix) from None
    rules = policy.from_flags(**owner)
    parse_requirement(require)
    settings.parse_tags(() if tags == ("none",) else tags)
    elsewhere = parse_url(broker) if broker else None
    if site_access and not site_broker:
        raise InputError("--site-ca and the flags like it are for --site-broker", "Give that too.")
    site = replace(parse_url(site_broker), access=site_access) if site_broker else None
    check_state_folder(state, AGENT_STATE)
    FolderLock(state)
    forgotten = erasure.is_forgotten(state)
    for news in spares.mend(state):
        log.warning("%s", printable(news))
    identity = settings.load_identity(state, token, name, {})
    route = settings.BrokerRoute(elsewhere, broker_access)
    endpoint = route.to(identity.trusted)
    least_group = standing_requirement(state, require)
    identity = replace(
        identity,
        tags=settings.parse_tags(standing(state / "tags", tags)),
        may_upload=allow_upload,
        shares_readings=share_readings,
        least_group=least_group,
        refused_jobs=frozenset(standing(state / "refuse-job", refused)),
        route=endpoint.digest,
    )
    log.info("%s starts, with the broker at %s", printable(identity.name), endpoint.url)
    if not forgotten:
        models, runtime = ModelFiles(state), partial(Runtime, provider, threads)
        places = places and places.beside(endpoint)
        serving = Service(places, state, models, reactor, identity.name) if places else None
        with serving or nullcontext():
            setup = Setup(state, data, identity, route, rules, runtime, models, serving, site)
            run_agent(setup, reactor)
    if erasure.is_forgotten(state):
        erasure.erase(state, replace(identity, trust=settings.load_trust(state)), route, reactor)
    log.info("stopped")
