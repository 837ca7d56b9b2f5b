"""Flower's FedAvg with Covey's server momentum, for either runtime. It never imports PyTorch.

Run as a script, it is one gRPC server. `app` is for a SuperLink.
"""

import json
import sys
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerConfig, start_server, strategy
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()


class Recipe:
    """The benchmark's settings, and Nesterov momentum, which Flower's FedAvgM lacks."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.settings = json.loads((self.folder / "settings.json").read_text())
        self.devices, self.rounds = self.settings["devices"], len(self.settings["rates"])
        with np.load(self.folder / "first.npz") as file:
            self.weights = list(file.values())
        self.velocity = [np.zeros_like(each) for each in self.weights]

    def config(self, round):
        return self.settings["client"] | {"round": round, "rate": self.settings["rates"][round - 1]}

    def step(self, round, means, replies):
        assert replies == self.devices, "a client failed"
        momentum = self.settings["server_momentum"]
        for weights, velocity, mean in zip(self.weights, self.velocity, means, strict=True):
            change = mean - weights
            velocity[:] = momentum * velocity + change
            weights += change + momentum * velocity
        if round == self.rounds:
            np.savez(self.folder / "last.npz", *self.weights)
        with (self.folder / "rounds.log").open("a") as log:
            print(f"round {round}: merged", file=log)
        return self.weights


class OverGrpc(strategy.FedAvg):
    """The strategy for Flower's gRPC server."""

    def __init__(self, recipe):
        self.recipe = recipe
        super().__init__(
            fraction_evaluate=0,
            min_fit_clients=recipe.devices,
            min_available_clients=recipe.devices,
            on_fit_config_fn=recipe.config,
            initial_parameters=ndarrays_to_parameters(recipe.weights),
        )

    def aggregate_fit(self, round, results, failures):
        means = parameters_to_ndarrays(super().aggregate_fit(round, results, failures)[0])
        return ndarrays_to_parameters(self.recipe.step(round, means, len(results))), {}


def _record(arrays):
    return ArrayRecord({f"{at:02}": Array(each) for at, each in enumerate(arrays)})


class OverSuperLink(FedAvg):
    """The same strategy, for Flower's SuperLink."""

    def __init__(self, recipe):
        self.recipe, count = recipe, recipe.devices
        super().__init__(fraction_evaluate=0, min_train_nodes=count, min_available_nodes=count)

    def configure_train(self, round, arrays, config, grid):
        return super().configure_train(round, arrays, ConfigRecord(self.recipe.config(round)), grid)

    def aggregate_train(self, round, replies):
        replies = [each for each in replies if not each.has_error()]
        means, metrics = super().aggregate_train(round, replies)
        return _record(self.recipe.step(round, means.to_numpy_ndarrays(), len(replies))), metrics


@app.main()
def main(grid, context):
    recipe = Recipe(context.run_config["folder"])
    OverSuperLink(recipe).start(grid, _record(recipe.weights), recipe.rounds)


if __name__ == "__main__":
    recipe = Recipe(sys.argv[2])
    config = ServerConfig(num_rounds=recipe.rounds)
    start_server(server_address=sys.argv[1], config=config, strategy=OverGrpc(recipe))
