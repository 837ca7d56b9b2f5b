"""One round of Flower's SecAgg+, for masking_cost.py, which runs this in Flower's environment.

Flower's own workflow and client mod exchange their protobuf messages in one process. The clients do
no training. Bytes are the messages' own, with nothing for gRPC.
"""

import json
import logging
import sys
import time
from collections import Counter

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.compat.common import recorddict_compat as compat
from flwr.proto.message_pb2 import Message as Proto
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.supercore.task_identity import TaskIdentity


def context_of(node: int) -> Context:
    return Context(run_id=1, node_id=node, node_config={}, state=RecordDict(), run_config={})


class InProcessGrid:
    """Hands Flower's messages straight to its clients, and counts their time and bytes."""

    def __init__(self, updates: np.ndarray) -> None:
        self.updates, self.costs = updates, Counter[str]()
        self.contexts = {node: context_of(node) for node in range(2, len(updates) + 2)}

    def fit(self, message: Message, context: Context) -> Message:
        update = ndarrays_to_parameters([self.updates[context.node_id - 2]])
        result = FitRes(Status(Code.OK, ""), update, 300, {})
        return Message(compat.fitres_to_recorddict(result, False), reply_to=message)

    def send_and_receive(self, messages: list[Message], timeout: float | None) -> list[Message]:
        replies = []
        for message in messages:
            down = message_to_proto(message).SerializeToString()
            began, context = time.process_time(), self.contexts[message.metadata.dst_node_id]
            reply = secaggplus_mod(message_from_proto(Proto.FromString(down)), context, self.fit)
            up = message_to_proto(reply).SerializeToString()
            self.costs.update(device=time.process_time() - began, up=len(up), down=len(down))
            replies.append(message_from_proto(Proto.FromString(up)))
        return replies


def main(devices: int, weights: int, shares: int, threshold: int) -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    updates = np.random.default_rng(0).normal(0, 0.1, (devices, weights)).astype(np.float32)
    grid, server = InProcessGrid(updates), LegacyContext(context_of(1), strategy=FedAvg())
    for node in grid.contexts:
        server.client_manager.register(GridClientProxy(node, grid, 1))
    start = ndarrays_to_parameters([np.zeros(weights, np.float32)])
    server.state.array_records[MAIN_PARAMS_RECORD] = compat.parameters_to_arrayrecord(start, True)
    server.state.config_records[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})
    began = time.process_time()
    SecAggPlusWorkflow(shares, threshold)(grid, server)
    seconds = time.process_time() - began
    (mean,) = server.state.array_records[MAIN_PARAMS_RECORD].to_numpy_ndarrays()
    np.testing.assert_allclose(mean, updates.mean(0), atol=1e-3)
    print(json.dumps({**grid.costs, "aggregator": seconds - grid.costs["device"]}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
