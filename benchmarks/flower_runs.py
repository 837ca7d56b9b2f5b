"""Sets Flower up for `against_flower.py`: the same windows, first weights and settings as Covey."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import torch
from pytorch_twins import Cnn, load
from support.processes import free_port, listening
from support.proxy import CountingProxy
from training_speed import STEPS, pytorch_run, race

from aggregator.build import build
from aggregator.jobs.profiling import checked_profile
from aggregator.jobs.revising import Compile
from covey.datasets import open_dataset
from covey.plan import learning_rate
from covey.predictor import Predictor
from covey.profile import pool
from covey.revision import unpack_revision
from covey.tasks.classify import fleet_labels

APP = Path(__file__).with_name("flower_app")
_PROJECT = """\
[project]
name = "activity"
version = "1.0.0"
description = "The benchmark's app."
license = "Apache-2.0"
dependencies = []
[tool.flwr.app]
publisher = "covey"
[tool.flwr.app.components]
serverapp = "server:app"
clientapp = "client:app"
[tool.flwr.app.config]
folder = "{folder}"
"""


class FlowerRun:
    """One run of Flower's server and clients, as processes."""

    def __init__(self, fleet, venv, job, logs):
        self._fleet, self._bin, self._job, self._logs = fleet, venv / "bin", job, logs
        self._app = shutil.copytree(APP, fleet.folder / "app")
        shutil.copy(APP.with_name("pytorch_twins.py"), self._app)
        (self._app / "pyproject.toml").write_text(_PROJECT.format(folder=fleet.folder))
        datasets = [open_dataset(each, job) for each in logs]
        self._profile = checked_profile(pool([each.summary() for each in datasets]), job)
        for folder, dataset in zip(logs, datasets, strict=True):
            x, y = self._arrays(dataset.train)
            np.savez(fleet.folder / f"{folder.name}.npz", x=x, y=y)

        self._model, compiled = Cnn(), build(Compile(0, job, self._profile))
        revision = unpack_revision(compiled.revision)
        load(self._model, revision.plan, compiled.weights)
        ours = Predictor(revision.render(compiled.weights, 0, {}))
        theirs = self._model(torch.from_numpy(x[:8])).softmax(1).detach()
        np.testing.assert_allclose(ours(dataset.train.take(np.arange(8))), theirs, atol=1e-5)
        np.savez(fleet.folder / "first.npz", *(p.detach() for p in self._model.parameters()))
        self._write_settings([(x[:32], y[:32])] * STEPS)

    def _arrays(self, windows):
        profile = self._profile
        x = (windows.take(np.arange(len(windows))) - profile.mean) / profile.scale
        y = fleet_labels(windows.targets, windows.classes, profile.classes)
        return x.astype(np.float32), y.astype(np.int64)

    def _write_settings(self, batches):
        """PyTorch gets whichever of its optimisers is fastest here, with oneDNN on or off."""
        job, optimiser = self._job, self._job.optimiser
        torch.set_num_threads(1)
        choices = itertools.product(["fused", "foreach"], [True, False])
        heats = race({each: pytorch_run(self._model, batches, *each) for each in choices}, 5, 1)
        client = dict(zip(("optimiser", "onednn"), min(heats, key=heats.get), strict=True))
        client |= {"steps": job.train.steps, "batch": optimiser.batch_size, "seed": job.train.seed}
        rounds = range(1, job.train.rounds + 1)
        settings = {
            "devices": len(self._logs),
            "rates": [learning_rate(optimiser, each, len(rounds)) for each in rounds],
            "server_momentum": job.aggregate.momentum,
            "client": client | {"momentum": optimiser.momentum, "clip": optimiser.clip},
        }
        (self._fleet.folder / "settings.json").write_text(json.dumps(settings))

    def _start(self, name, program, *arguments):
        home = self._fleet.folder / f"{name}-home"
        home.mkdir(exist_ok=True)
        environment = {
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "FLWR_HOME": str(home),
            "PATH": f"{self._bin}:/usr/bin:/bin",
            "PYTHONPATH": "",
        }
        return self._fleet.start(name, self._bin / program, *arguments, **environment).pid

    def over_grpc(self):
        """Returns the server's processes, the clients', and the proxy between them."""
        fleet, port = self._fleet, free_port()
        arguments = self._app / "server.py", f"127.0.0.1:{port}", fleet.folder
        server = self._start("server", "python", *arguments)
        fleet.until(lambda: listening(port))
        proxy = CountingProxy(port)
        words = "python", self._app / "client.py", f"127.0.0.1:{proxy.port}"
        clients = [self._start(d.name, *words, fleet.folder / f"{d.name}.npz") for d in self._logs]
        return [server], clients, proxy

    def over_superlink(self):
        fleet, port = self._fleet, free_port()
        local = "--insecure", "--host", "127.0.0.1", "--port"
        offline = "--disable-runtime-dependency-installation"
        server = self._start("server", "flower-superlink", offline, *local, port)
        fleet.until(lambda: listening(port))
        proxy, clients = CountingProxy(port), []
        for each in self._logs:
            data = "--node-config", f'data="{fleet.folder / each.name}.npz"'
            words = *local, free_port(), "--superlink", f"127.0.0.1:{proxy.port}", *data
            clients.append(self._start(each.name, "flower-supernode", *words))
        (fleet.folder / "run-home").mkdir()
        (fleet.folder / "run-home" / "config.toml").write_text(
            f'[superlink]\ndefault = "here"\n'
            f'[superlink.here]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
        )
        self._start("run", "flwr", "run", self._app, "here")
        return [server], clients, proxy

    def log(self):
        path = self._fleet.folder / "rounds.log"
        return path.read_text() if path.exists() else ""

    def done(self):
        return f"round {self._job.train.rounds}:" in self.log()

    def accuracy(self, test):
        with np.load(self._fleet.folder / "last.npz") as file, torch.no_grad():
            for parameter, array in zip(self._model.parameters(), file.values(), strict=True):
                parameter.copy_(torch.from_numpy(array))
            x, y = self._arrays(open_dataset(test, self._job, held_out=0).train)
            return float((self._model(torch.from_numpy(x)).argmax(1).numpy() == y).mean())
