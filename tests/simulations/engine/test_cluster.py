"""A real Dask scheduler and workers, which can't read the folders of the test."""

import json
import os
import socket
import sys
import time
from pathlib import Path

import pytest
from support.logs import job_text, make_job

import covey
from covey import children
from simulations import rehearsal
from simulations.api import open_pool
from simulations.engine import cluster as dask_pool
from simulations.fleet.splits import Split

HIDE_FOLDERS = """
import sys

def refuse(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith({hidden!r}):
        raise FileNotFoundError(arguments[0])

sys.addaudithook(refuse)
"""
OWN_MODEL = """
from covey import layers

def build(x, outputs):
    return layers.dense(layers.flatten(x), outputs)
"""


@pytest.fixture
def cluster(tmp_path_factory, pump_logs):
    own, hidden = tmp_path_factory.mktemp("dask"), tmp_path_factory.mktemp("client")
    started = []

    def start(name, *arguments):
        (own / name).mkdir()
        (own / name / "hide_folders.py").write_text(
            HIDE_FOLDERS.format(hidden=(str(hidden), str(pump_logs)))
        )
        flags = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        command = [sys.executable, "-m", "dask", *arguments, *flags, "--preload", "hide_folders.py"]
        environment = {"TMPDIR": str(own / name)}
        started.append(children.spawn(command, own / f"{name}.log", environment, own / name))

    try:
        start("scheduler", "scheduler", "--port", "0", "--scheduler-file", own / "address.json")
        address = wait_for(lambda: json.loads((own / "address.json").read_text())["address"])
        for name in "ab":
            start(name, "worker", address, "--nthreads", "1", "--no-nanny")
        wait_for(lambda: (own / "scheduler.log").read_text().split("Starting worker compute")[2])
        yield address, started[1:], hidden
    finally:
        children.stop(reversed(started))


def wait_for(read):
    give_up = time.monotonic() + 90
    while True:
        try:
            return read()
        except (OSError, ValueError, LookupError):
            assert time.monotonic() < give_up
            time.sleep(0.05)


def test_a_sweep_with_a_model_file_ranks_as_it_does_here(cluster, pump_logs):
    address, _, folder = cluster
    (folder / "own.py").write_text(OWN_MODEL)
    (folder / "job.toml").write_text(job_text(architecture="own.py"))
    task = folder / "job.toml", pump_logs, {"optimiser.rate": [0.0001, 0.05]}

    there = covey.sweep(*task, out=folder / "there", cluster=address)

    assert there.candidates == covey.sweep(*task, out=folder / "here", processes=1).candidates
    assert there.best == {"optimiser.rate": 0.05}


def test_a_worker_killed_in_mid_run_changes_nothing(cluster, pump_logs):
    address, workers, folder = cluster
    job, split = make_job("model.architecture=cnn", "train.steps=2", rounds=5), Split(12)
    here = rehearsal.simulate(job, pump_logs, folder / "here", split=split)

    with open_pool(None, address) as pool:
        with pytest.raises(FileNotFoundError):
            pool.result(pool.submit(Path.read_bytes, pump_logs / "pump-0" / "log.csv"))
        submit, futures = pool.submit, []

        def kill_with_work_in_hand(*task):
            futures.append(submit(*task))
            if len(futures) == 12:
                os.kill(workers[0].pid, 9)
            return futures[-1]

        pool.submit = kill_with_work_in_hand
        there = rehearsal.simulate(job, pump_logs, folder / "there", split=split, pool=pool)

    assert workers[0].wait(10) == -9 and len(futures) > 14
    assert Path(there.model).read_bytes() == Path(here.model).read_bytes()
    assert (there.traffic, there.curve) == (here.traffic, here.curve)


def test_a_cluster_that_loses_every_worker_or_its_scheduler_says_so(cluster, monkeypatch):
    address, workers, _ = cluster
    monkeypatch.setattr(dask_pool, "_LOOK_SECONDS", 0.1)
    with open_pool(None, address) as pool:
        monkeypatch.setattr(dask_pool, "_WORKERS_SECONDS", 0.5)
        waiting = pool.submit(time.sleep, 600)
        for worker in workers:
            worker.kill()
        with pytest.raises(covey.CoveyError, match="lost all its workers"):
            pool.result(waiting)
        os.kill(pool._client.run_on_scheduler(os.getpid), 9)
        with pytest.raises(covey.CoveyError, match="scheduler went away"):
            pool.result(waiting)


@pytest.mark.parametrize("address", ["", "carrier-pigeon://127.0.0.1", "tcp://127.0.0.1:{port}"])
def test_an_address_with_no_scheduler_is_explained(address, monkeypatch):
    monkeypatch.setattr(dask_pool, "CONNECT_SECONDS", 0.2)
    with socket.socket() as ours, pytest.raises(covey.InputError, match="dask scheduler"):
        ours.bind(("127.0.0.1", 0))
        with open_pool(None, address.format(port=ours.getsockname()[1])):
            pass
