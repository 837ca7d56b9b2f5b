"""The flag that names the aggregator's state folder."""

from covey.commands import options

state_option = options.state_option("covey-state", "The aggregator's state folder.")
