"""Data sets of images and text, as NumPy arrays."""

from fedspan.data.datasets.catalogue import load_dataset
from fedspan.data.datasets.examples import Dataset, Examples
from fedspan.data.datasets.formats import read_dataset
from fedspan.data.datasets.glove import Glove, read_glove, vocabulary

__all__ = [
    "Dataset",
    "Examples",
    "Glove",
    "load_dataset",
    "read_dataset",
    "read_glove",
    "vocabulary",
]
