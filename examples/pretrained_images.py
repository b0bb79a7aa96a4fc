"""A pretrained ResNet-18 with a private head at each site.

    pip install timm
    python examples/pretrained_images.py IMAGES

IMAGES is a folder or archive with a folder for each class, such as CIFAR-10's. The last block is
trained together. The run holds that block and the heads, and none of the frozen weights.
"""

import sys

import numpy as np
import timm

import fedspan
from fedspan.data.datasets import read_dataset
from fedspan.neural import FedRep

IMAGENET = 255 * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def network(classes):
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=classes)
    model.requires_grad_(False)
    model.layer4[1].requires_grad_(True)
    model.fc.requires_grad_(True)
    return model


def estimator(classes, **settings):
    settings = {"rounds": 5, "optimizer": "adamw", "lr": 3e-3, "holdout": 0.25} | settings
    module = fedspan.Factory(f"{__name__}:network", {"classes": classes})
    return fedspan.NeuralClassifier(module, FedRep("fc", 5), normalize=IMAGENET, **settings)


if __name__ == "__main__":
    images = read_dataset(sys.argv[1], size=64).train
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(images))[:800]
    X, y = images.X[rows], images.y[rows]
    sites = (y + rng.integers(3, size=len(y))) % 10  # each site sees a few classes
    model = estimator(int(images.y.max()) + 1, progress=True).fit(X, y, sites)
    print(f"mean accuracy over the sites: {model.score_:.1%}")
    model.save("resnet-run", overwrite=True)
