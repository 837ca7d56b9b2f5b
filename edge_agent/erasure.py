"""What a device does once it has been forgotten: it erases all that it holds, and says so."""

import random
import shutil
from pathlib import Path

from covey.backoff import backoff
from covey.commands.log import log
from covey.errors import InputError
from covey.job.traffic import LinkSettings
from covey.reactor import Reactor
from covey.state.files import DATABASE, DEVICE_KEY, write_atomically
from edge_agent.doctor.call import call_fleet
from edge_agent.session.identity import Identity
from edge_agent.settings import BrokerRoute
from edge_agent.spares import SPARES

_MARK = "forgotten"
_DATA = "logs", "jobs", "model.onnx", f"{DATABASE}*", ".usual", ".events", ".followed*", ".*.part"
_IDENTITY = SPARES, "keys", "token", "id", "tags", DEVICE_KEY
_LONGEST_WAIT = 6 * 3600.0


def is_forgotten(folder: Path) -> bool:
    """Raises `InputError` if nothing is left to do."""
    if (folder / _MARK).exists() and not (folder / "token").exists():
        raise InputError(
            "this device was forgotten by its fleet, and has erased its readings and models",
            f"To enrol it anew, delete {folder} and give it a new token.",
        )
    return (folder / _MARK).exists()


def mark_forgotten(folder: Path) -> None:
    """From then on, each start goes on with the erasure."""
    write_atomically(folder / _MARK, b"")


def _remove(folder: Path, patterns: tuple[str, ...]) -> None:
    for path in [each for pattern in patterns for each in folder.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def erase(folder: Path, identity: Identity, route: BrokerRoute, reactor: Reactor) -> None:
    """Its key goes last, once the aggregator has heard. The owner's own logs are left alone."""
    _remove(folder, _DATA)
    log.warning("the fleet has forgotten this device: its readings and models are erased")
    chance, tries = random.Random(), 0
    while not reactor.stopping:
        if call_fleet(route, identity, LinkSettings(), erased=True).welcome:
            _remove(folder, _IDENTITY)
            return
        reactor.sleep(backoff(tries := tries + 1, 2.0, _LONGEST_WAIT, chance))
