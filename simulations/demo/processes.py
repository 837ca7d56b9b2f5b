"""Runs the demo's fleet as a user would: `covey serve`, `covey token` and a `covey agent` each."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from aggregator.console.process import signed_in
from aggregator.monitoring.status import Status, read_status
from aggregator.remote import snapshot
from covey import children
from covey.errors import CoveyError, InputError

_COVEY = sys.executable, "-P", "-m", "covey"
_STUCK_SECONDS = 600.0


def run_fleet(
    out: Path,
    broker: str | None,
    settings: tuple[str, ...],
    on_status: Callable[[Status], None],
    on_console: Callable[[str], None],
) -> None:
    state, output = out / "state", out / "output"
    output.mkdir(exist_ok=True)
    running: dict[Path, subprocess.Popen[bytes]] = {}

    def start(name: str, *arguments: str | Path, **environment: str) -> None:
        log = output / f"{name}.log"
        running[log] = children.spawn([*_COVEY, *arguments], log, environment)

    # Secrets go in the environment, where other users can't read them.
    overrides = [word for setting in settings for word in ("--set", setting)]
    own_broker = broker if broker and "://" in broker else ""
    try:
        serve = "serve", out / "job.toml", "--state", state / "aggregator", "--exit-when-done"
        start("aggregator", *serve, *overrides, COVEY_BROKER=broker or "")
        give_up = time.monotonic() + _STUCK_SECONDS
        while "serving " not in (output / "aggregator.log").read_text(errors="replace"):
            _check(running)
            if time.monotonic() > give_up:
                raise CoveyError(f"the aggregator has not started; its log is in {output}")
            time.sleep(0.05)
        with snapshot(state / "aggregator") as records:
            if url := read_status(records, running=True).console:
                on_console(signed_in(url, state / "aggregator") if sys.stderr.isatty() else url)
        minted = [*_COVEY, "token", "--state", str(state / "aggregator")]
        token = subprocess.run(minted, capture_output=True, text=True, check=True).stdout.strip()
        for wearer in sorted((out / "fleet").iterdir()):
            agent = "agent", "--data", wearer, "--id", wearer.name, "--state", state / wearer.name
            start(wearer.name, *agent, COVEY_TOKEN=token, COVEY_BROKER=own_broker)
        _follow(state / "aggregator", running, on_status)
    finally:
        children.stop(reversed(running.values()))


def _check(running: dict[Path, subprocess.Popen[bytes]]) -> None:
    for log, process in running.items():
        if process.poll() is not None:
            kind = InputError if process.returncode == InputError.exit_status else CoveyError
            raise kind(f"{log.stem} stopped early; its log is {log}", children.last_words(log))


def _follow(
    state: Path, running: dict[Path, subprocess.Popen[bytes]], on_status: Callable[[Status], None]
) -> None:
    round, moved_at = 0, time.monotonic()
    while True:
        ended = any(process.poll() is not None for process in running.values())
        with snapshot(state) as records:
            status = read_status(records, running=True)
        on_status(status)
        if status.done:
            return
        if ended:
            _check(running)
        if status.round > round or status.paused:
            round, moved_at = status.round, time.monotonic()
        unable = [each for each in status.devices if each.state in ("declined", "failing")]
        if unable or time.monotonic() - moved_at > _STUCK_SECONDS:
            why = f"{unable[0].id}: {unable[0].reason}" if unable else status.waiting
            raise InputError(f"the fleet can't run round {round + 1}", why or "")
        time.sleep(0.25)
