"""The network and the augmentation that own_model.toml names."""

from collections import OrderedDict

import torch
from torch import nn


def network(classes, shape, width):
    """`classes` and `shape` come from the data, and `width` from the experiment file."""
    features = nn.Sequential(
        nn.Conv2d(shape[0], width, 5, stride=2),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(6),
        nn.Flatten(),
        nn.Dropout(0.1),
    )
    return nn.Sequential(OrderedDict(features=features, classifier=nn.Linear(36 * width, classes)))


def shifts():
    """Moves a minibatch by up to two pixels each way."""
    return lambda images: images.roll(torch.randint(-2, 3, (2,)).tolist(), dims=(2, 3))
