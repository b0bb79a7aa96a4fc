"""A plain PyTorch loop over sites: FOLDER WORKLOAD METHOD ROUNDS PROCESSES [OPTION]."""

import multiprocessing
import sys
from functools import cache, partial

import numpy as np
import torch
from workload import PARTICIPATION, Clock, Workload, network


@cache
def set_up(workload, channels_last):
    model = network(workload.name)
    if channels_last:
        model.to(memory_format=torch.channels_last)
    return model, *map(torch.from_numpy, workload.arrays())


def train_sites(workload, channels_last, shared, heads):
    """The sum of the sites' shared weights, and their new heads."""
    model, x, y = set_up(workload, channels_last)
    total, kept = dict.fromkeys(shared, 0), {}
    for site, head in heads.items():
        model.load_state_dict({key: torch.from_numpy(v) for key, v in (shared | head).items()})
        workload.train(model, x[site], y[site])
        sent, kept[site] = workload.split({k: v.numpy() for k, v in model.state_dict().items()})
        kept[site] = {key: value.copy() for key, value in kept[site].items()}
        for key, value in sent.items():
            total[key] += value
    return total, kept


def main(workload, rounds, processes, options):
    channels_last = "channels-last" in options
    if "one-thread" in options:
        torch.set_num_threads(1)
    start = {key: value.numpy() for key, value in network(workload.name).state_dict().items()}
    shared, first_head = workload.split(start)
    sites, heads, clock = len(workload.arrays()[1]), {}, Clock()
    rng, run = np.random.default_rng(0), map
    if processes > 1:
        threads = max(1, torch.get_num_threads() // processes)
        run = (
            multiprocessing.get_context("spawn")
            .Pool(processes, torch.set_num_threads, [threads])
            .map
        )
    for _ in range(rounds):
        sample = rng.choice(sites, round(PARTICIPATION * sites), replace=False)
        shares = [
            {s: heads.get(s, first_head) for s in sample[p::processes]} for p in range(processes)
        ]
        replies = list(run(partial(train_sites, workload, channels_last, shared), shares))
        shared = {key: sum(total[key] for total, _ in replies) / len(sample) for key in shared}
        for _, kept in replies:
            heads |= kept
        clock.tick()
    clock.report()


if __name__ == "__main__":
    main(Workload(*sys.argv[1:4]), int(sys.argv[4]), int(sys.argv[5]), sys.argv[6:])
