"""Flower's simulation, one core a client and no evaluation: FOLDER WORKLOAD METHOD ROUNDS."""

import os
import sys

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from plain import set_up
from workload import PARTICIPATION, Clock, Workload, network


def main(workload, rounds):
    client, server, clock = ClientApp(), ServerApp(), Clock()
    shared, first_head = workload.split(network(workload.name).state_dict())
    sites = len(workload.arrays()[1])

    @client.train()
    def train(message, context):
        torch.set_num_threads(1)
        model, x, y = set_up(workload, False)
        site, kept = context.node_config["partition-id"], context.state.get("head")
        head = first_head if kept is None else kept.to_torch_state_dict()
        model.load_state_dict({**message.content["arrays"].to_torch_state_dict(), **head})
        workload.train(model, x[site], y[site])
        sent, head = workload.split(model.state_dict())
        context.state["head"] = ArrayRecord(head)
        metrics = MetricRecord({"num-examples": len(y[site])})
        return Message(RecordDict({"arrays": ArrayRecord(sent), "m": metrics}), reply_to=message)

    class Timed(FedAvg):
        def aggregate_train(self, server_round, replies):
            replies = list(replies)
            if len(replies) < PARTICIPATION * sites or any(r.has_error() for r in replies):
                raise RuntimeError("a client failed, so this round's time means nothing")
            aggregated = super().aggregate_train(server_round, replies)
            clock.tick()
            return aggregated

    @server.main()
    def coordinate(grid, context):
        count = round(PARTICIPATION * sites)
        strategy = Timed(PARTICIPATION, 0.0, min_train_nodes=count, min_available_nodes=sites)
        strategy.start(grid, ArrayRecord(shared), num_rounds=rounds)

    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0.0},
        "init_args": {"num_cpus": len(os.sched_getaffinity(0)), "include_dashboard": False},
    }
    run_simulation(server, client, sites, backend_config=backend)
    clock.report()


if __name__ == "__main__":
    main(Workload(*sys.argv[1:4]), int(sys.argv[4]))
