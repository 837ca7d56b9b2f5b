"""`covey agent`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from covey.commands.options import access_options, join_option, log_option, state_option
from edge_agent.options import link_options, policy_options, source_options, tag_option

if TYPE_CHECKING:
    from covey.wire.endpoint import Access

_SWITCH_SECONDS = 0.0005  # How long another thread may keep Python's lock from the one that serves.
_POLICY = "hours", "max_load", "max_temperature", "min_battery", "only_if"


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
@click.option(
    "--home-assistant",
    envvar="COVEY_HOME_ASSISTANT",
    show_envvar=True,
    metavar="URL",
    help="Show predictions and events in Home Assistant, by discovery on its broker: "
    "mqtt://[USER:PASSWORD@]HOST[/PREFIX].",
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
    home_assistant: str | None,
    sensors_access: "Access",
    site_broker: str | None,
    site_access: "Access",
    **flags: Any,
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
    import sys
    from dataclasses import replace

    from covey.commands.log import log, start_logging
    from covey.errors import InputError
    from covey.reactor import Reactor
    from edge_agent.memory import share_one_heap

    start_logging()
    share_one_heap()
    reactor = Reactor()
    reactor.stop_on_signals()  # Before the slow imports, so that an early SIGTERM is clean too.

    from covey.systemd import Watchdog
    from covey.wire.endpoint import parse_url
    from edge_agent.policy import from_flags
    from edge_agent.startup import AgentOptions, OpenAgent

    if data is None and not sensors:
        raise InputError("the agent has no data", "Give it --data PATH, --sensors URL, or both.")
    places = None
    if (
        sensors
        or predictions
        or events
        or share_events
        or home_assistant
        or flags["share_readings"]
    ):
        from edge_agent.serving.places import parse_places

        places = parse_places(
            data, sensors, predictions, events, pcm, share_events, sensors_access, home_assistant
        )
        sys.setswitchinterval(_SWITCH_SECONDS)
    if site_access and not site_broker:
        raise InputError("--site-ca and the flags like it are for --site-broker", "Give that too.")
    site = replace(parse_url(site_broker), access=site_access) if site_broker else None
    rules = from_flags(**{name: flags.pop(name) for name in _POLICY})
    options = AgentOptions(data=data, policy=rules, site=site, places=places, **flags)
    OpenAgent(options, reactor).run(Watchdog().beat)
    log.info("stopped")
