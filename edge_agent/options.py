"""The flags that `covey agent` and `covey doctor` share."""

from pathlib import Path

import click

from covey.commands.options import together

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
        metavar="URL",
        help="A topic of live JSON readings, such as mqtt://localhost:1883/sensors/#.",
    ),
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
