"""The flags that name the aggregator's state folder, and one of its jobs."""

import click

from covey.commands import options

state_option = options.state_option("covey-state", "The aggregator's state folder.")
job_option = click.option(
    "--job",
    metavar="NAME",
    callback=lambda _, __, name: name and name.encode(errors="replace").decode(),
    help="Which job.  [default: the first]",
)
