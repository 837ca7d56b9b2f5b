"""Writes a supervised Mosquitto's files: TLS, a login for each device, and its own topics only."""

import os
import pwd
import re
import shutil
from pathlib import Path

from aggregator.brokers.logins import ACL_FILE, PASSWORDS_FILE, write_acl
from covey.errors import CoveyError
from covey.state.files import write_atomically
from covey.wire.envelope import MAX_MESSAGE_BYTES

KEY_FILE, CERTIFICATE_FILE, CONFIG_FILE = "tls.key", "tls.crt", "mosquitto.conf"
APPARMOR_PROFILE = Path("/etc/apparmor.d/mosquitto")
"""Ubuntu has it from 25.04. It lets Mosquitto read only its own folders."""


def find_program() -> str:
    search = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/usr/local/sbin"])
    program = shutil.which("mosquitto", path=search)
    if program is None:
        raise CoveyError(
            "a broker that faces a network needs Mosquitto 2, which is not installed",
            "Install it (apt install mosquitto), or name your own broker with --broker URL.",
        )
    return program


def confinement_advice(folder: Path) -> str:
    """What to do if AppArmor is why it did not start; nothing if it can't be."""
    if not APPARMOR_PROFILE.exists():
        return ""
    literal = re.sub(r'([\\"*?\[\]{}^@])', r"\\\1", str(folder.resolve()))
    return (
        f'AppArmor may keep it from its files. Add the line `"{literal}/**" r,` to '
        f"{APPARMOR_PROFILE.parent}/local/mosquitto, and as root, run "
        f"`apparmor_parser -r {APPARMOR_PROFILE}`."
    )


def write_config(folder: Path, fleet: str, host: str, port: int) -> None:
    """Paths are relative to `folder`, so that no folder's name has to be quoted."""
    config = f"""\
# Written by `covey serve` at each start.
user {pwd.getpwuid(os.geteuid()).pw_name}
allow_anonymous false
password_file {PASSWORDS_FILE}
acl_file {ACL_FILE}
persistence false
retain_available false
set_tcp_nodelay true
max_packet_size {MAX_MESSAGE_BYTES + 1024}
max_inflight_messages 500
max_queued_messages 50000
max_queued_bytes 100000000
sys_interval 0
log_type error
log_type warning
listener {port} {host}
certfile {CERTIFICATE_FILE}
keyfile {KEY_FILE}
"""
    write_atomically(folder / CONFIG_FILE, config.encode())
    write_acl(folder, fleet, ())
