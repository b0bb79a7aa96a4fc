"""Peak memory of a round, a test and a prediction on 10,000 lazy images of 224 × 224."""

import resource

import torch
from torch import nn
from torch.utils.data import Dataset

from fedspan import NeuralClassifier

IMAGES, SHAPE = 10_000, (3, 224, 224)


class Images(Dataset):
    def __len__(self):
        return IMAGES

    def __getitem__(self, row):
        return torch.full(SHAPE, row % 2 + row / IMAGES), row % 2


def main():
    layers = nn.Conv2d(3, 4, 8, stride=8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = NeuralClassifier(nn.Sequential(*layers, nn.Linear(4, 2)), rounds=1, lr=0.1, holdout=0.1)
    model.fit(Images()).predict(Images())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    whole = IMAGES * Images()[0][0].nbytes
    print(f"peak {peak / 1e9:.2f} GB, for images that take {whole / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
