"""Auto beside Local, FedAvg, fine-tuned FedAvg and FedRep, on six ways for sites to differ.

    python benchmarks/neural_auto.py DATA --fashion FOLDER

DATA holds images/femnist_sample.npz. With --mnist, it runs on DATA/images/mnist.npz instead, on
which Auto's constants were chosen.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from measure import print_table

from fedspan import Factory, NeuralClassifier
from fedspan.data.datasets import load_dataset, read_dataset
from fedspan.neural import Auto, FedAvg, FedRep, Local

SITES, TRAINING_ROWS, TEST_ROWS = 40, 60, 100
SETTINGS = {"rounds": 50, "batch_size": 10, "lr": 0.03, "momentum": 0.5, "last_rounds": 1}
SETTINGS |= {"normalize": None}
METHODS = {
    "Local": Local(),
    "FedRep": FedRep("head"),
    "FedAvg": FedAvg(),
    "FedAvg, fine-tuned": FedAvg(head="head", finetune_epochs=10),
    "Auto": Auto("head"),
}
#: By split: a site's shares of the ten classes, and the share of sites that permute the labels.
SPLITS = {
    "Sites alike": (lambda rng: np.ones(10), 0),
    "Dirichlet 0.5": (lambda rng: rng.dirichlet(np.full(10, 0.5)), 0),
    "Two classes a site": (lambda rng: rng.permutation(10) < 2, 0),
    "Each site permutes the labels": (lambda rng: np.ones(10), 1),
    "A fifth of the sites do": (lambda rng: np.ones(10), 0.2),
}
WRITERS = "Real writers"


def dealt(images, shares, permuting, rng):
    """Each site's row numbers and labels. No image is dealt twice."""
    decks = [list(rng.permutation(np.flatnonzero(images.y == label))) for label in range(10)]
    for site in range(SITES):
        chances = shares(rng)
        labels = rng.choice(10, TRAINING_ROWS + TEST_ROWS, p=chances / chances.sum())
        names = rng.permutation(10) if site < permuting * SITES else np.arange(10)
        yield np.array([decks[label].pop() for label in labels]), names[labels]


def by_writer(images, rng):
    writers, counts = np.unique(images.groups, return_counts=True)
    for writer in rng.permutation(writers[counts >= TRAINING_ROWS + 20])[:SITES]:
        rows = rng.permutation(np.flatnonzero(images.groups == writer))[: TRAINING_ROWS + TEST_ROWS]
        yield rows, images.y[rows]


def compare(images, sites, seed):
    """Each method's accuracy in percent, and its seconds on the processor."""
    train, test = (
        (
            images.X[np.concatenate([rows[part] for rows, _ in sites])],
            np.concatenate([labels[part] for _, labels in sites]),
            np.repeat(np.arange(len(sites)), [len(rows[part]) for rows, _ in sites]),
        )
        for part in (slice(TRAINING_ROWS), slice(TRAINING_ROWS, None))
    )
    module = Factory("fedspan.neural:MLP", {"classes": int(images.y.max()) + 1, "hidden": [64]})
    settings = SETTINGS | {"normalize": (train[0].mean(), train[0].std()), "evaluate_every": None}
    for method in METHODS.values():
        started = time.process_time()
        model = NeuralClassifier(module, method, random_state=seed, **settings)
        yield 100 * model.fit(*train, test=test).score_, time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--fashion", default="/usr/share/datasets", help="holds Fashion-MNIST")
    parser.add_argument("--mnist", action="store_true")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.mnist:
        images = written = read_dataset(arguments.data / "images" / "mnist.npz").train
    else:
        images = load_dataset("fashion-mnist", arguments.fashion).train
        written = read_dataset(arguments.data / "images" / "femnist_sample.npz").train

    def line(name, results):
        accuracy, seconds = np.mean(results, axis=0).T
        behind, cost = accuracy[-1] - accuracy[:-1].max(), seconds[-1] / seconds[1]
        return name, *(f"{value:.1f}" for value in accuracy), f"{behind:+.1f}", f"{cost:.2f}×"

    def lines():
        everything = []
        for name in [*SPLITS, WRITERS]:
            for seed in range(arguments.seeds):
                rng, real = np.random.default_rng(seed), name == WRITERS
                sites = by_writer(written, rng) if real else dealt(images, *SPLITS[name], rng)
                everything.append(list(compare(written if real else images, list(sites), seed)))
            yield line(name, everything[-arguments.seeds :])
        yield line("Mean", everything)

    print_table(("Split", *METHODS, "Auto − best other", "Auto's time / FedRep's"), lines())


if __name__ == "__main__":
    main()
