"""Well-known data sets by name."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase, digits
from typing import Any

from fedspan.core.checks import check_choice
from fedspan.core.errors import DataError
from fedspan.core.storage import files_in
from fedspan.data.datasets.download import cache_folder, fetch
from fedspan.data.datasets.examples import Dataset
from fedspan.data.datasets.formats import detect_format, read_dataset


@dataclass(frozen=True)
class CatalogueEntry:
    format: str
    #: Checksums by address; empty for a set that its makers publish only as a script.
    files: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    classes: tuple[str, ...] = ()


def _idx_files(base: str, *checksums: str) -> dict[str, str]:
    names = ("train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1")
    return {f"{base}/{n}-ubyte.gz": f"md5:{c}" for n, c in zip(names, checksums, strict=True)}


def _cifar(variant: int, checksum: str) -> CatalogueEntry:
    url = f"https://www.cs.toronto.edu/~kriz/cifar-{variant}-binary.tar.gz"
    return CatalogueEntry("cifar", {url: f"md5:{checksum}"}, {"variant": variant})


_CHARACTERS = digits + ascii_uppercase + ascii_lowercase
_EMNIST_FILE = {
    "https://biometrics.nist.gov/cs_links/EMNIST/gzip.zip": "md5:58c8d27c78d21e728a6bc7b3cc06412e"
}
_EMNIST_CLASSES = {
    "byclass": _CHARACTERS,
    "bymerge": digits + ascii_uppercase + "abdefghnqrt",
    "balanced": digits + ascii_uppercase + "abdefghnqrt",
    "letters": ascii_lowercase,
    "digits": digits,
    "mnist": digits,
}
_GARMENTS = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"

CATALOGUE = {
    "mnist": CatalogueEntry(
        "idx",
        _idx_files(
            "https://ossci-datasets.s3.amazonaws.com/mnist",
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
        classes=tuple(digits),
    ),
    "fashion-mnist": CatalogueEntry(
        "idx",
        _idx_files(
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
        classes=tuple(_GARMENTS.split(",")),
    ),
    **{
        f"emnist-{split}": CatalogueEntry(
            "idx", _EMNIST_FILE, {"prefix": f"emnist-{split}"}, tuple(names)
        )
        for split, names in _EMNIST_CLASSES.items()
    },
    "cifar10": _cifar(10, "c32a1d4ab5d03f1284b67883e8d87530"),
    "cifar100": _cifar(100, "03b5dce01913d631647c71ecec9e9cb8"),
    "femnist": CatalogueEntry("leaf", classes=tuple(_CHARACTERS)),
    "sent140": CatalogueEntry("leaf", classes=("negative", "positive")),
}


def load_dataset(
    name: str,
    folder: str | PathLike[str] | None = None,
    download: bool = False,
    progress: bool = False,
) -> Dataset:
    """Read a well-known data set by its name.

    Args:
        name: Such as "mnist", "fashion-mnist", "emnist-letters", "cifar10" or "femnist".
        folder: It, or its subfolder of that name, holds the files or a copy in another format.
            By default it is the user's cache.
        download: Fetch a set that is not there into that subfolder, and check its checksum.
        progress: Show a bar for the download.

    Examples:
        >>> cifar = load_dataset("cifar10", download=True)  # doctest: +SKIP
    """
    check_choice("the data set", name, CATALOGUE)
    entry = CATALOGUE[name]
    root = cache_folder() if folder is None else Path(folder).expanduser()
    own = root / _family(name)
    try:
        return _read(name, own if folder is None else _find_folder(name, root))
    except DataError as error:
        if not (download and entry.files):
            advice = "give its folder, or allow a download"
            if not entry.files:
                advice = "make it with the scripts at https://github.com/TalwalkarLab/leaf"
            raise DataError(f"cannot load {name}: {error}; {advice}") from None
    for url, checksum in entry.files.items():
        fetch(url, checksum, own, progress)
    return _read(name, own)


def _family(name: str) -> str:
    """The folder name of a data set. EMNIST's splits share one, as they come in one archive."""
    return "emnist" if name.startswith("emnist") else name


def _find_folder(name: str, root: Path) -> Path:
    """The folder that holds this data set, and not another with the same file names."""
    if not root.is_dir():
        return root
    wanted = _letters(_family(name))
    folders = sorted(path for path in root.iterdir() if path.is_dir())
    if own := [path for path in folders if _letters(path.name) == wanted]:
        return own[0]
    if CATALOGUE[name].format == "idx" and wanted != "emnist":
        plain = {"raw", "train", "test"}
        other_folders = [
            path for path in folders if path.name not in plain and "idx" not in path.name
        ]
        if other_folders and _letters(root.name) != wanted and not files_in(root, "*idx*"):
            return root / name
    return root


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _read(name: str, path: Path) -> Dataset:
    entry = CATALOGUE[name]
    archives = [path / url.rpartition("/")[2] for url in entry.files]
    if len(archives) == 1 and archives[0].is_file():
        path = archives[0]
    format = detect_format(path)
    # Folders of images and npz files are how people keep copies.
    if format not in ("images", "npz"):
        format = entry.format
    dataset = read_dataset(path, format, **(entry.options if format == entry.format else {}))
    if dataset.test is None and entry.files and format == entry.format:
        raise DataError(f"{path} lacks the test files")
    expected = entry.options.get("variant", len(entry.classes))
    if len(dataset.classes) > expected:
        raise DataError(f"{path} has {len(dataset.classes)} classes, but {name} has {expected}")
    numbered = all(label.isdecimal() for label in dataset.classes)
    return replace(dataset, classes=entry.classes) if entry.classes and numbered else dataset
