"""A Flower client that trains as a Covey agent does, for either of Flower's runtimes.

Run as a script, it is one long-lived gRPC client. `app` is for a SuperNode.
"""

import sys
import zlib

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient, start_client
from flwr.clientapp import ClientApp
from pytorch_twins import Cnn

torch.set_num_threads(1)
app = ClientApp()


class Learner(NumPyClient):
    """A Flower client that trains the PyTorch twin of the `cnn`."""

    def __init__(self, data):
        with np.load(data) as file:
            self.windows, self.labels = torch.from_numpy(file["x"]), torch.from_numpy(file["y"])
        self.model, self.salt = Cnn(), zlib.crc32(data.rpartition("/")[2].encode())

    def fit(self, arrays, config):
        torch.backends.mkldnn.enabled = config["onednn"]
        parameters, size, steps = list(self.model.parameters()), config["batch"], config["steps"]
        with torch.no_grad():
            for parameter, array in zip(parameters, arrays, strict=True):
                parameter.copy_(torch.from_numpy(array))
        optimiser = torch.optim.SGD(
            parameters, config["rate"], config["momentum"], **{config["optimiser"]: True}
        )
        random = np.random.default_rng([config["seed"], config["round"], self.salt])
        epochs = range(steps * size // len(self.labels) + 1)
        order = np.concatenate([random.permutation(len(self.labels)) for _ in epochs])
        for picks in torch.from_numpy(order[: steps * size]).split(size):
            optimiser.zero_grad()
            outputs = self.model(self.windows[picks])
            torch.nn.functional.cross_entropy(outputs, self.labels[picks]).backward()
            torch.nn.utils.clip_grad_norm_(parameters, config["clip"], foreach=True)
            optimiser.step()
        return [each.detach().numpy() for each in parameters], len(self.labels), {}


@app.train()
def train(message, context):
    given, learner = message.content, Learner(context.node_config["data"])
    arrays, examples, _ = learner.fit(given["arrays"].to_numpy_ndarrays(), given["config"])
    record = ArrayRecord({f"{at:02}": Array(each) for at, each in enumerate(arrays)})
    content = RecordDict({"arrays": record, "metrics": MetricRecord({"num-examples": examples})})
    return Message(content, reply_to=message)


if __name__ == "__main__":
    start_client(server_address=sys.argv[1], client=Learner(sys.argv[2]).to_client(), insecure=True)
