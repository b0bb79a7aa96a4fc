"""FedAvg in pfl, with no evaluation: FOLDER WORKLOAD METHOD ROUNDS. It also runs under torchrun."""

import os
import sys

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch.nn.functional import cross_entropy
from workload import BATCH_SIZE, LR, PARTICIPATION, Clock, Workload, network, sgd


class Ticks(TrainingProcessCallback):
    def __init__(self):
        self.clock = Clock()

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        self.clock.tick()
        return False, Metrics()


def main(workload, rounds):
    torch.set_num_threads(1)  # steps this small are slower on more
    x, y = map(torch.from_numpy, workload.arrays())
    module = network(workload.name)
    module.loss = lambda x, y: cross_entropy(module(x), y)
    module.metrics = lambda x, y: {"rows": Weighted.from_unweighted(len(y))}
    users = FederatedDataset(
        lambda site: Dataset((x[site], y[site]), user_id=site),
        get_user_sampler("random", list(range(len(y)))),
    )
    ticks = Ticks()
    FederatedAveraging().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=rounds,
            evaluation_frequency=rounds + 1,
            train_cohort_size=round(PARTICIPATION * len(y)),
            val_cohort_size=None,
        ),
        backend=SimulatedBackend(training_data=users, val_data=None),
        model=PyTorchModel(module, sgd, torch.optim.SGD(module.parameters(), lr=1.0)),
        model_train_params=NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=LR, local_batch_size=BATCH_SIZE[workload.name]
        ),
        model_eval_params=NNEvalHyperParams(local_batch_size=None),
        callbacks=[ticks],
        send_metrics_to_platform=False,
    )
    if os.environ.get("RANK", "0") == "0":
        ticks.clock.report()


if __name__ == "__main__":
    main(Workload(*sys.argv[1:4]), int(sys.argv[4]))
