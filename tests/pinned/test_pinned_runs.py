"""Seeded jobs end with the recorded weights, verdicts and byte counts.

After a change that is meant to alter them, run `PYTHONPATH=tests python -m pinned.test_pinned_runs`
and say in the commit why each changed.
"""

import hashlib
import json
import platform
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from numpy._core._multiarray_umath import __cpu_features__
from support.fleet import Fleet
from support.gateways import GatewayHost
from support.logs import make_job, write_log
from threadpoolctl import threadpool_info

from aggregator.monitoring.lineage import read_model

RECORDED = Path(__file__).with_name("runs.json")
FORECAST = "model.task=forecast", "data.target=flow"
ANOMALY = "model.task=anomaly", "model.architecture=pca"
UNLABELLED = ("data.target=''",)
MASKS = ("privacy.secure_aggregation=true",)
EPSILON = (
    "privacy.epsilon=50",
    'privacy.classes=["idle", "run", "stall"]',
    "privacy.normalisation={flow = [12, 2], heat = [307, 14]}",
)
JOBS = {
    "classify": ("model.architecture=cnn", "train.devices_per_round=4"),
    "ratio goal": ("model.architecture=mlp", "compression.ratio=5", "train.selection=fair"),
    "regress": ("model.task=regress", "data.target=heat", 'data.channels=["flow"]'),
    "forecast": (*FORECAST, "model.architecture=autoregressive", "aggregate.optimiser=adam"),
    "anomaly": (*ANOMALY, "anomaly.scope=fleet", *UNLABELLED),
    "own normal": ANOMALY,
    "cluster": ("model.task=cluster", "cluster.k=3"),
    "pretrain": ("model.task=pretrain", "model.architecture=cnn"),
    "scaffold": ("train.method=scaffold", "optimiser.proximal=0.1"),
    "gradient": ("train.method=gradient",),
    "ridge": (*FORECAST, "train.method=ridge", "model.architecture=linear", "train.rounds=1"),
    "solved": ("model.architecture=features", "train.rounds=1", "release.every=1"),
    "solved, then trained": ("model.architecture=features", "train.method=local"),
    "async": ("aggregate.mode=async", "train.rounds=12"),
    "consensus": ("aggregate.rule=consensus", "link.disconnect=true", "train.interval=60"),
    "cohorts": ("cohorts.tag=city", "cohorts.rounds=2", 'personal.layers=["*"]'),
    "masks": MASKS,
    "masked cluster": ("model.task=cluster", "cluster.k=3", *MASKS),
    "epsilon": EPSILON,
    "masks and epsilon": (*MASKS, *EPSILON),
    "gateway": ("model.architecture=mlp",),
}


def arithmetic():
    """What decides the last bit of a float. Hashes compare only where it is the same."""
    vectors = " ".join(name for name, present in __cpu_features__.items() if present)
    kernels = {each["architecture"] for each in threadpool_info() if "architecture" in each}
    return [platform.machine(), vectors, *sorted(kernels), np.__version__, onnxruntime.__version__]


def outcome(name, folder):
    settings = "train.rounds=6", "release.every=2", *JOBS[name]
    architecture = None if "model.task=cluster" in settings else "logistic"
    fleet = Fleet(make_job(*settings, devices=6, architecture=architecture))
    depot = GatewayHost(fleet.aggregator, "depot") if name == "gateway" else None
    for index in range(6):
        log = write_log(folder / f"pump-{index}" / "log.csv", index, rows=100 + 20 * index)
        token = depot.token() if depot and index < 4 else None
        host = fleet.add(f"pump-{index}", log.parent, token, tags={"city": "ab"[index % 2]})
        host.work_seconds = 0.5 + index
    status = fleet.finish(10_000).status
    served = read_model(fleet.aggregator.records) if status.release else b""
    return {
        "weights": hashlib.sha256(fleet.weights.tobytes()).hexdigest()[:16],
        "release": hashlib.sha256(served).hexdigest()[:16],
        "verdicts": [f"{each.round} {each.state}: {each.reason}" for each in fleet.lineage],
        "bytes": sum(len(each.payload) for each in fleet.world.wire),
        "messages": len(fleet.world.wire),
        "counted": [status.traffic.up, status.traffic.down, status.traffic.dense],
    }


@pytest.mark.parametrize("name", JOBS)
def test_a_seeded_job_ends_as_recorded(name, tmp_path):
    recorded, now = json.loads(RECORDED.read_text()), outcome(name, tmp_path)

    if recorded["arithmetic"] == arithmetic():
        assert now == recorded[name]
    else:
        assert now["bytes"] == pytest.approx(recorded[name]["bytes"], rel=0.15)
        assert len(now["verdicts"]) == len(recorded[name]["verdicts"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        runs = {name: outcome(name, Path(scratch)) for name in JOBS}
    RECORDED.write_text(json.dumps({"arithmetic": arithmetic(), **runs}, indent=1) + "\n")
