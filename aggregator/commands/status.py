"""`covey status`."""

import contextlib
import gc
import shutil
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from aggregator.commands.one_device import score_line, show_device, traffic_line
from aggregator.commands.state import job_option, state_option
from covey.commands.options import json_option, print_json
from covey.errors import InputError

if TYPE_CHECKING:
    from aggregator.monitoring.live import EventStatus, LiveStatus
    from aggregator.monitoring.status import Status

_MOST_ROWS = 50
_MOST_COHORTS, _MOST_EVENTS = 10, 5
_SIGN_IN = "to sign in: `covey token --console`"
_WATCH_SECONDS = 1.0
_HOME, _END_LINE, _CLEAR_REST = "\x1b[H", "\x1b[K\n", "\x1b[J"


def _open_rounds(status: "Status") -> str:
    if not (rounds := status.open_rounds):
        return ""
    which = f"{len(rounds)} rounds" if len(rounds) > 1 else f"round {rounds[0].round}"
    whose = f" for {rounds[0].cohort}" if rounds[0].cohort else ""
    answered, chosen = sum(each.answered for each in rounds), sum(each.chosen for each in rounds)
    return f"{which}{whose}: {answered:,} of {chosen:,} devices have answered"


def _soak(status: "Status") -> str:
    if not (status.rollout and status.rollout.soak_ends):
        return ""
    return f"its canaries serve it until {status.rollout.soak_ends} (release.soak)"


def _privacy(status: "Status") -> str:
    if status.privacy is None:
        return ""
    from aggregator.monitoring.privacy import privacy_line

    return privacy_line(status.privacy)


def _event(event: "EventStatus") -> str:
    from aggregator.moments import age

    what = event.kind + f" in {event.channel}" * bool(event.channel)
    return f"{event.device}: {what}, {age(event.raised)}" + ", still open" * (event.seconds is None)


def _live(live: "LiveStatus") -> list[tuple[str, str]]:
    from aggregator.moments import age

    gate = ", ".join(
        f"{k} {live.gate[k]:.3g}" for k in ("accuracy", "rmse", "loss") if k in live.gate
    )
    score = "no new labels yet" if live.gate.keys() & {"accuracy", "rmse"} else ""
    if live.withheld and live.gate:
        score = "under secure aggregation, devices say only if it falls"
    elif live.labelled_at:
        figure = score_line(live)
        score = f"{figure} on {live.windows:,} windows labelled since, {age(live.labelled_at)}"
    flow = live.predicted_at and f"{live.predicting:,} device(s), last {age(live.predicted_at)}"
    mix = [f"{name} {share:.0%}" for name, share in live.mix.items()]
    mix += [] if live.unfamiliar is None else [f"{live.unfamiliar:.0%} unfamiliar"]
    return [
        ("at the gate", f"{gate}, {age(live.gate_at)}" if live.gate_at else ""),
        ("live", score),
        ("predicting", "; ".join(filter(None, [flow, f"lately {', '.join(mix)}" if mix else ""]))),
        *(("event", _event(each)) for each in live.events[:_MOST_EVENTS]),
    ]


def _overview(status: "Status") -> list[tuple[str, str]]:
    from covey.commands.text import size

    rounds = f"{status.round} of {status.rounds}" if status.rounds else str(status.round)
    loss = "" if status.train_loss is None else f", loss {status.train_loss:.4g}"
    kinds = sorted(status.traffic.by_kind.items(), key=lambda kind: -sum(kind[1].values()))
    drifting, states = status.drifting, [f"{n:,} {name}" for name, n in status.states.items() if n]
    cohorts = [f"{name} has {release}" for name, release in status.cohorts.items()]
    job, alerted = (
        status.name + f", revision {status.revision}" * (status.revision > 1),
        [x.text for x in status.alerts],
    )
    rows = [
        ("health", status.health),
        *(("alert", each.text) for each in status.alerts),
        ("job", job + ("" if status.running else " (the aggregator is not running)")),
        ("other jobs", ", ".join(name for name in status.jobs if name != status.name)),
        ("round", rounds + loss + (", done" if status.done else "")),
        ("open", _open_rounds(status)),
        ("paused", "no new round opens until `covey resume`" * status.paused),
        ("waiting", status.waiting or ""),
        ("devices", ", ".join(states)),
        ("release", f"{status.release or 'none yet'}{' (pinned)' * status.pinned}"),
        *_live(status.live),
        ("cohorts", ", ".join(cohorts[:_MOST_COHORTS]) + ", …" * (len(cohorts) > _MOST_COHORTS)),
        ("newest", status.candidate or ""),
        ("soak", _soak(status)),
        ("traffic", traffic_line(status.traffic)),
        ("by kind", ", ".join(f"{name} {size(sum(ways.values()))}" for name, ways in kinds)),
        ("idle link", f"{status.idle_mb_per_month:.2g} MB a month for each device"),
        ("privacy", _privacy(status)),
        ("dropped", ", ".join(f"{count} {why}" for why, count in status.dropped.items() if count)),
        ("drift", f"on {drifting} of {len(status.devices)} devices" if drifting else ""),
        ("--set", ", ".join(f"{key}={value}" for key, value in status.overrides.items())),
        (
            "console",
            f"{status.console} ({_SIGN_IN})" if status.console else "",
        ),
        *(("note", note) for note in status.notes if not any(note in x for x in alerted)),
        *(("refused", f"{each['id']}: {each['reason']}") for each in status.refused),
    ]
    return [row for row in rows if row[1]]


def _text(fleet: "Status", most_rows: int) -> str:
    from covey.commands.text import size, table

    lines = [table(_overview(fleet)), ""]
    rows = [
        (
            each.id,
            each.state,
            each.release or "-",
            each.updates["merged"],
            size(each.traffic.up),
            size(each.traffic.down),
            " ".join(filter(None, [each.reason, each.drift and f"drift: {each.drift}"])),
        )
        for each in sorted(fleet.devices, key=lambda each: each.attention)[:most_rows]
    ]
    if rows:
        header = "DEVICE", "STATE", "RELEASE", "UPDATES", "UP", "DOWN", "REASON"
        lines.append(table([header, *rows]))
    else:
        lines.append("No device has joined. `covey token` prints a token for `covey agent --join`.")
    if len(fleet.devices) > most_rows:
        lines.append(f"and {len(fleet.devices) - most_rows:,} more; --json lists them all")
    return "\n".join(lines)


def _read(state: Path, job: str | None) -> "Status":
    from aggregator.monitoring.status import read_status
    from aggregator.remote import snapshot
    from covey.state.lock import in_use

    with snapshot(state) as records:
        return read_status(records, running=in_use(state), job=job)


def _watch(state: Path, job: str | None) -> None:
    """A terminal is drawn over. A pipe gets the text again whenever it has changed."""
    last = ""
    click.clear()
    while True:
        fleet = _read(state, job)
        if sys.stdout.isatty():
            width, height = shutil.get_terminal_size()
            room = max(1, height - len(_overview(fleet)) - 4)
            lines = [line[: width - 1] for line in _text(fleet, room).splitlines()]
            click.echo(_HOME + "".join(line + _END_LINE for line in lines) + _CLEAR_REST, nl=False)
        elif (text := _text(fleet, _MOST_ROWS)) != last:
            click.echo(f"{text}\n")
            last = text
        time.sleep(_WATCH_SECONDS)


@click.command()
@click.argument("device", required=False)
@state_option
@job_option
@click.option("--watch", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@json_option
def status(device: str | None, state: Path, job: str | None, watch: bool, as_json: bool) -> None:
    """Show health, rounds, releases and traffic, and why any device is not contributing.

    With a DEVICE, show that one, with its last prediction's time and its recent faults.
    """
    if device is not None:
        if watch:
            raise InputError("--watch is for the whole fleet", "Leave it or the device out.")
        show_device(state, job, device, as_json)
        return
    if watch and as_json:
        raise InputError(
            "--json prints one document, so it can't --watch", "Leave one of them out."
        )
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(state, job)
        return
    gc.disable()  # It would sweep a large fleet's records again and again, and find nothing.
    fleet = _read(state, job)
    gc.freeze()  # Or it would still do so once, at the exit.
    if as_json:
        print_json(fleet)
    else:
        click.echo(_text(fleet, _MOST_ROWS))
