"""Folders of images, one for each class."""

import io
from pathlib import Path, PurePosixPath

import numpy as np

from fedspan.core.checks import check_integer
from fedspan.core.errors import DataError, SettingError
from fedspan.core.types import Array
from fedspan.data.datasets.examples import Dataset, Examples, part_of
from fedspan.data.unpacking import members

IMAGE_SUFFIXES = frozenset(
    [".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"]
)
MAX_IMAGE_PIXELS = 64_000_000


def read_images(path: Path, size: int | tuple[int, int] | None = None) -> Dataset:
    """Read `[train|test/][GROUP/]CLASS/image`, resized to `size`: a side, or (height, width).

    Grey images have one channel unless any image has colour. A `val` folder is the test part
    if there is no other.
    """
    shape = None
    if size is not None:
        shape = tuple(size) if isinstance(size, tuple | list) else (size, size)
        if len(shape) != 2:
            raise SettingError(f"size must be a side or (height, width), not {size!r}")
        for side in shape:
            check_integer("size", side)
    images: dict[PurePosixPath, Array] = {}
    for name, read in members(path):
        if name.suffix.lower() in IMAGE_SUFFIXES:
            images[name] = _decode(read(), shape, f"{name} in {path}")
            _check_like_first(images, name, path)
    if not images:
        raise DataError(f"{path} holds no images")
    parts: dict[str | None, list[PurePosixPath]] = {}
    for name in sorted(images, key=str):
        parts.setdefault(part_of(name), []).append(name)
    if "train" not in parts:
        parts = {"train": sorted(images, key=str)}
    train, test = parts["train"], parts.get("test") or parts.get("val", [])
    if stray := parts.get(None) or _without_class(train + test, len(parts) > 1):
        raise DataError(f"{stray[0]} in {path} does not lie in the folder of a class")

    classes = sorted({name.parent.name for name in train + test}, key=_natural)
    number = {name: position for position, name in enumerate(classes)}
    channels = max(len(image) for image in images.values())
    groups = {name: _group_of(name) for name in train + test}
    grouped = all(groups.values()) and len(set(groups.values())) > 1

    def examples(names: list[PurePosixPath]) -> Examples:
        X = np.empty((len(names), channels, *images[names[0]].shape[1:]), np.uint8)
        for row, name in enumerate(names):
            X[row] = images.pop(name)
        y = np.array([number[name.parent.name] for name in names], np.int64)
        return Examples(X, y, np.array([groups[name] for name in names]) if grouped else None)

    return Dataset(examples(train), examples(test) if test else None, tuple(classes))


def _decode(content: bytes, shape: tuple[int, ...] | None, where: str) -> Array:
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise SettingError("reading images needs Pillow: pip install pillow") from None
    try:
        image: Image.Image = Image.open(io.BytesIO(content))
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        if "exif" in image.info:
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):
            # Pillow's own conversion would clip at 255.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise DataError(f"{where} has 32-bit pixels of unknown range: save it with 8 or 16")
        if image.mode not in ("L", "RGB"):
            image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
        image.load()
        if shape is not None:
            image = image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR)
    except Image.DecompressionBombError:
        raise DataError(f"{where} has more than {MAX_IMAGE_PIXELS:,} pixels, the limit") from None
    except (OSError, SyntaxError):
        raise DataError(f"{where} is damaged or is not an image") from None
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _check_like_first(images: dict[PurePosixPath, Array], name: PurePosixPath, path: Path) -> None:
    first = next(iter(images))
    if images[first].shape[1:] != images[name].shape[1:]:
        sizes = [" × ".join(map(str, images[key].shape[1:])) for key in (first, name)]
        raise DataError(
            f"in {path}, {first} is {sizes[0]} but {name} is {sizes[1]}: give a size to resize to"
        )


def _without_class(names: list[PurePosixPath], divided: bool) -> list[PurePosixPath]:
    """The images at the top, or directly in `train` or `test`.

    Among other classes within a part, a folder of such a name is a class: CIFAR-100 has `train`.
    """
    folders = {name.parent for name in names}
    parts = {f for f in folders if divided and part_of(PurePosixPath(f.name, "_"))}
    with_classes = {folder.parent for folder in folders - parts}
    stray = {f for f in parts if not (part_of(f) and f.parent in with_classes)}
    return [name for name in names if not name.parent.name or name.parent in stray]


def _group_of(name: PurePosixPath) -> str:
    """The nearest folder above the class that does not name a part."""
    above = [folder for folder in name.parts[:-2] if not part_of(PurePosixPath(folder, "_"))]
    return above[-1] if above else ""


def _natural(name: str) -> tuple[float, str]:
    return (int(name) if name.isdecimal() else np.inf, name)
