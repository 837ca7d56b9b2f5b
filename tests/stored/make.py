"""Writes a small state folder of each kind, in today's format: `python tests/stored/make.py`.

Run it once for each new format version, and keep the earlier versions' folders as they are. The
keys in them are made up for the purpose, and protect nothing.
"""

import json
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE.parents[1]), str(HERE.parent)]

from support.logs import job_text, write_log  # noqa: E402
from support.processes import Processes  # noqa: E402

from covey.data import Payload, open_store  # noqa: E402
from covey.state.folder import FORMAT_VERSION  # noqa: E402

with tempfile.TemporaryDirectory() as scratch:
    folder, target = Path(scratch), HERE / f"format-{FORMAT_VERSION}"
    (folder / "job.toml").write_text(job_text(devices=1) + "steps = 3\n[release]\nevery = 2\n")
    fleet = Processes(folder)
    fleet.agent("agent", write_log(folder / "logs" / "log.csv"), fleet.serve(folder / "job.toml"))
    fleet.until(lambda: fleet.status.done)
    fleet.stop()
    shutil.rmtree(target, ignore_errors=True)
    for name in ("aggregator", "agent"):
        shutil.copytree(
            folder / name, target / name, ignore=shutil.ignore_patterns("lock", "broker", "logs")
        )
    shutil.copy(folder / "job.toml", target)
    # Rows from a sensor topic are in no log, so the store is their only copy.
    readings = ({"time": n, "flow": n, "heat": -n, "state": "idle"} for n in range(40))
    payloads = [Payload("pump", json.dumps(r).encode(), 0) for r in readings]
    open_store(target / "recorded").add_payloads(payloads)
    for path in target.rglob("*.db"):
        connection = sqlite3.connect(path)
        connection.execute("VACUUM")
        connection.close()
