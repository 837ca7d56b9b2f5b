"""The flags that `covey agent` shares with `covey doctor` and `covey gateway`."""

from pathlib import Path

import click

from covey.commands.options import access_options, together

source_options = together(
    click.option(
        "--data",
        type=click.Path(path_type=Path),
        help="The device's log file, or a folder of them.",
    ),
    click.option(
        "--sensors",
        envvar="COVEY_SENSORS",
        show_envvar=True,
        metavar="URL|PIPE",
        help="A topic of live JSON readings, such as mqtt://localhost:1883/sensors/#. Or for "
        "sound, a named pipe, or - for the standard input.",
    ),
    access_options(
        "sensors",
        "the topics of --sensors, --predictions, --events and --home-assistant",
        ("client-id", "header"),
    ),
)

tag_option = click.option(
    "--tag", "tags", multiple=True, metavar="KEY=VALUE", help="A cohort that it is in."
)

link_options = together(
    click.option(
        "--broker",
        envvar="COVEY_BROKER",
        show_envvar=True,
        metavar="URL",
        help="Use this broker, not the token's: mqtt, mqtts, ws or wss://[USER:PASSWORD@]HOST:PORT.",
    ),
    access_options("broker"),
)

policy_options = together(
    click.option("--hours", metavar="HH:MM-HH:MM", help="Work only in these local hours."),
    click.option(
        "--max-load", type=float, metavar="N", help="Rest while the load average is higher."
    ),
    click.option("--max-temperature", type=float, metavar="°C", help="Rest while it is hotter."),
    click.option(
        "--min-battery", type=float, metavar="PERCENT", help="Rest while the battery is lower."
    ),
    click.option("--only-if", metavar="COMMAND", help="Rest while this command fails."),
)
"""They arrive as the arguments of `policy.from_flags`."""
