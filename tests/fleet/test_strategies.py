"""Several strategies at once, with real processes on a real broker."""

import pandas as pd
import pytest
from support.logs import job_text, write_log
from support.processes import covey, covey_json

STRATEGIES = """
interval = 0.2
[aggregate]
mode = "async"
rule = "rules/middle.py"
[optimiser]
proximal = 0.1
[cohorts]
tag = "city"
rounds = 2
[upload]
bytes = 10000
selection = "random"
[release]
every = 4
"""


def test_async_cohorts_stats_and_labelled_uploads_outlive_a_kill(processes, tmp_path):
    job = tmp_path / "job.toml"
    job.write_text(job_text(rounds=0, devices=2) + STRATEGIES)
    (tmp_path / "rules").mkdir()
    (tmp_path / "rules" / "middle.py").write_text("def merge(rows, _): return rows.mean(0)")
    token = processes.serve(job, "--console", "off")
    logs = {
        "oslo": write_log(tmp_path / "oslo.csv", 0),
        "lima": write_log(tmp_path / "lima.csv", 1, labels=("run", "idle", "stall")),
        "bare": write_log(tmp_path / "bare.csv", 2, labels=("", "", "")),
    }
    for name, log in logs.items():
        processes.agent(name, log, token, "--tag", f"city={name}", "--allow-upload")
    processes.says("aggregator", "for city=lima is live")
    processes.kill("aggregator")
    processes.serve(job, "--console", "off")

    uploads = processes.state / "uploads"
    processes.until(lambda: len(list(uploads.glob("bare/*.csv"))) == 75)
    for file in uploads.glob("bare/*.csv"):
        table = pd.read_csv(file)
        state = ("idle", "run", "stall")[int((table["time"][0] - 0.05) // 20)]
        table.assign(state=state).to_csv(file, index=False)
    processes.agent("labelled", uploads, token)
    processes.until(
        lambda: any(d.id == "labelled" and d.updates["merged"] for d in processes.status.devices)
    )

    heat = pd.read_csv(logs["bare"])["heat"]
    asked = "stats", "heat", "--state", processes.state, "--tag", "city=bare"
    stats = covey_json(*asked, "--quantile", 0.5, "--range", 0, 1000, "--bins", 2)
    assert (stats["devices"], stats["rows"], stats["counts"]) == (1, 600, [600, 0])
    assert stats["quantiles"]["0.5"] == pytest.approx(heat.median(), abs=0.2)
    assert "600 on 1 of 1 devices" in covey(*asked).stdout
    assert '"heat"' in covey("stats", "Heat", "--state", processes.state, expect=2).stderr
