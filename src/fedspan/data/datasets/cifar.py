"""The binary versions of CIFAR-10 and CIFAR-100. Their Python versions are pickles."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedspan.core.errors import DataError
from fedspan.data.datasets.examples import Dataset, Examples
from fedspan.data.unpacking import members

CIFAR_FILE = re.compile(r"(data_batch_\d+|test_batch|train|test)\.bin")
PICKLED_FILE = re.compile(r"data_batch_\d+|test_batch|batches\.meta|train|test|meta")
_PIXELS = 3 * 32 * 32


def read_cifar(path: Path, variant: int | None = None, coarse: bool = False) -> Dataset:
    """Read CIFAR. `variant`, 10 or 100, picks one of both; `coarse` takes the 20 superclasses."""
    batches: dict[int, dict[str, Examples]] = {10: {}, 100: {}}
    names: dict[int, tuple[str, ...]] = {}
    name_files = {"batches.meta.txt": 10, f"{'coarse' if coarse else 'fine'}_label_names.txt": 100}
    pickled = False
    for name, read in members(path):
        kind = 10 if "batch" in name.name else 100
        pickled |= bool(PICKLED_FILE.fullmatch(name.name))
        if name.name in name_files:
            names[kind] = tuple(read().decode(errors="replace").split())
        elif CIFAR_FILE.fullmatch(name.name) and variant in (None, kind):
            batches[kind][name.name] = _parse(read(), kind, coarse, f"{name} in {path}")
    found = [kind for kind in batches if batches[kind]]
    if len(found) > 1:
        raise DataError(f"{path} holds both CIFAR-10 and CIFAR-100: give the folder of one")
    files = batches[found[0]] if found else {}
    train = [files[name] for name in sorted(files) if not name.startswith("test")]
    test = [files[name] for name in files if name.startswith("test")]
    if not train:
        advice = ": its Python version is pickled, which is never opened" if pickled else ""
        raise DataError(f"{path} has no training files of CIFAR's binary version{advice}")
    dataset = Dataset.numbered(Examples.join(train), test[0] if test else None)
    classes = names.get(found[0], ())
    return replace(dataset, classes=classes) if len(classes) >= len(dataset.classes) else dataset


def _parse(content: bytes, kind: int, coarse: bool, where: str) -> Examples:
    """A record is a label, or a coarse and a fine one, and then the red, green and blue planes."""
    labels = 1 if kind == 10 else 2
    if not content or len(content) % (labels + _PIXELS):
        raise DataError(f"{where} is truncated or damaged: it does not hold whole CIFAR records")
    records = np.frombuffer(content, np.uint8).reshape(-1, labels + _PIXELS)
    y = records[:, 0 if coarse else labels - 1].astype(np.int64)
    if y.max() >= kind:
        raise DataError(f"{where} is damaged: it has a label above {kind - 1}")
    return Examples(records[:, labels:].reshape(-1, 3, 32, 32).copy(), y)
