"""`covey doctor`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from covey.commands.options import (
    join_option,
    json_option,
    print_json,
    state_option,
)
from edge_agent.options import link_options, policy_options, source_options

if TYPE_CHECKING:
    from covey.wire.endpoint import Access

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}


@click.command()
@source_options
@join_option("A token, or a file that holds one.  [default: the one in the state folder]")
@state_option("covey-agent", "The agent's state folder.")
@click.option("--id", "name", metavar="NAME", help="The device's name.  [default: the agent's]")
@link_options
@click.option("--provider", metavar="NAME", help="Check this execution provider, such as cuda.")
@policy_options
@json_option
def doctor(
    data: Path | None,
    sensors: str | None,
    join: str | None,
    state: Path,
    name: str | None,
    broker: str | None,
    broker_access: "Access",
    sensors_access: "Access",
    provider: str | None,
    as_json: bool,
    **owner: Any,
) -> None:
    """Check that this device can take part, and say what to fix.

    Its flags are also `covey agent`'s. It enrols nothing and changes nothing, so it is safe before
    the first start and beside a running agent. It exits with 1 if a check fails. --json gives
    healthy and checks, each with check, result (ok, warning, failed or skipped), detail and fix.

    \b
    Example:
      covey doctor --join TOKEN --data /var/log/sensors
    """
    from covey.commands.text import printable
    from edge_agent import policy
    from edge_agent.doctor.checks import DoctorFlags, examine

    flags = DoctorFlags(
        state, data, sensors, join, name, broker, broker_access, sensors_access, provider
    )
    findings = []
    for finding in examine(flags, policy.from_flags(**owner)):
        findings.append(finding)
        result = click.style(f"{finding.result:8}", fg=_COLOURS[finding.result])
        lines = printable(f"{finding.detail}\n{finding.fix or ''}".strip())
        click.echo(
            f"{result} {finding.check:12} " + lines.replace("\n", "\n" + " " * 22), err=as_json
        )
    healthy = all(each.result != "failed" for each in findings)
    if as_json:
        print_json({"healthy": healthy, "checks": findings})
    raise SystemExit(0 if healthy else 1)
