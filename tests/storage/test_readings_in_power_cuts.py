"""Payloads that the store has taken outlast a power cut, which it does not take for damage."""

import random
import shutil
import subprocess
import sys

from support.power_cuts import Disk, read_calls, traced
from support.processes import need

from covey.data import ReadingStore

# It sends one byte for each payload that is stored. Enough come to fill and reuse the journal.
RECORD = """
import pathlib, random, socket, sys
from covey.data import Payload, ReadingStore
store, (said, _) = ReadingStore(pathlib.Path(sys.argv[1], "logs")), socket.socketpair()
store._db.execute("PRAGMA wal_autocheckpoint = 40")
for number in range(40):
    store.add_payloads([Payload("pump", random.randbytes(1000), number)])
    said.send(b".")
"""


def test_no_stored_payload_is_lost(tmp_path):
    need("strace")
    command = *traced(tmp_path / "trace"), sys.executable, "-c", RECORD, tmp_path / "state"
    subprocess.run([*map(str, command)], check=True, timeout=120)
    calls = [*read_calls(tmp_path / "trace")]
    tense = [at for at, call in enumerate(calls) if call[0].endswith(("sync", "sendto"))]
    disk, chance, out, done = Disk(tmp_path / "state"), random.Random(0), tmp_path / "remains", 0

    for place in [*tense, len(calls)]:
        for call in calls[done:place]:
            disk.take(call)
        done = place
        shutil.rmtree(out, ignore_errors=True)
        disk.write_remains(out, chance)
        store = ReadingStore(out / "logs")
        store.verify()
        kept, said = store.newest_payloads(1 << 20), sum(map(len, disk.sent.values()))
        assert [each.arrived for each in kept[:said]] == list(range(said))
        assert not (said and store.losses.faults)
    assert said == 40
