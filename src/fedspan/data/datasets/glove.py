"""Word vectors in GloVe's text format, and texts as the numbers of their words."""

import io
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import IO

import numpy as np

from fedspan.core.checks import check_integer
from fedspan.core.errors import DataError
from fedspan.core.types import Array
from fedspan.data.unpacking import open_stream

PADDING, UNKNOWN = 0, 1

_TOKEN = re.compile(r"'(?:s|m|d|re|ve|ll)\b|\w+|[^\w\s]")
_PLAIN_MARKS = str.maketrans("‘’“”–—", "''\"\"--")
_MAX_LINE_BYTES = 1 << 20


@dataclass(frozen=True, eq=False)
class Glove:
    """Word vectors, as `read_glove` returns them.

    Attributes:
        words, vectors: `words[i]` has `vectors[i]`. Entry 0 is padding, and 1 any unknown word.

    Examples:
        >>> Glove(("<padding>", "<unknown>", "good"), np.eye(3)).encode(["Good film"], length=3)
        array([[0, 2, 1]])
    """

    words: tuple[str, ...]
    vectors: Array

    def encode(self, texts: Iterable[str], length: int = 25) -> Array:
        """(texts, length) word numbers. Padding comes first, so the last step is a word.

        Punctuation that has no vector is passed over.
        """
        check_integer("length", length)
        texts = list(texts)
        ids = np.full((len(texts), length), PADDING, np.int64)
        for row, text in zip(ids, texts, strict=True):
            words = [w for w in tokenize(text) if w in self._numbers or w[0].isalnum()]
            known = [self._numbers.get(word, UNKNOWN) for word in words[:length]]
            row[length - len(known) :] = known
        return ids

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words)}


def tokenize(text: str) -> list[str]:
    """Words and marks in lower case. "Don't" is "do" and "not", which every list has."""
    plain = unicodedata.normalize("NFKC", text).lower().translate(_PLAIN_MARKS)
    return _TOKEN.findall(re.sub(r"n't\b", " not", plain.replace("can't", "can not")))


def vocabulary(texts: Iterable[str]) -> set[str]:
    """The distinct words and marks of these texts, in lower case, for `read_glove`.

    Examples:
        >>> sorted(vocabulary(["It wasn't good."]))
        ['.', 'good', 'it', 'not', 'was']
    """
    return {word for text in texts for word in tokenize(text)}


def read_glove(path: str | PathLike[str], words: Collection[str] | None = None) -> Glove:
    """Read word vectors from a text file that has a word and its numbers on each line.

    Padding has a vector of zeros, and the unknown word the mean of those kept.

    Args:
        path: The file, which may be compressed.
        words: Keep only these; by default all.

    Examples:
        >>> with open("vectors.txt", "w") as file:
        ...     print("good 0.1 0.9", file=file)
        >>> read_glove("vectors.txt").words
        ('<padding>', '<unknown>', 'good')
    """
    wanted = None if words is None else {word.encode() for word in words}
    vectors: dict[str, Array] = {}
    width = 0
    with open_stream(Path(path)) as stream:
        for number, line in enumerate(_lines(stream), 1):
            line = line.removeprefix(b"\xef\xbb\xbf").strip().replace(b"\t", b" ")
            # word2vec and fastText begin with a line of counts.
            if not line or (number == 1 and re.fullmatch(rb"\d+ \d+", line)):
                continue
            width = width or len(line.split()) - 1
            if wanted is not None and width and line.partition(b" ")[0] not in wanted:
                continue
            # A few of GloVe's words have spaces in them.
            word, *values = line.rsplit(None, width)
            vector = _vector(values)
            if vector is None or not 0 < len(vector) == width or _ends_in_decimal(word):
                raise DataError(
                    f"line {number} of {path} is not a word followed by {width or 'its'} numbers"
                )
            vectors.setdefault(word.decode(errors="replace"), vector)
    if not vectors:
        raise DataError(f"{path} has no word vectors{'' if wanted is None else ' for these words'}")
    known = np.stack(list(vectors.values()))
    special = np.stack([np.zeros_like(known[0]), known.mean(axis=0)])
    return Glove(("<padding>", "<unknown>", *vectors), np.concatenate([special, known]))


def _lines(stream: IO[bytes]) -> Iterator[bytes]:
    """The lines as bytes, with any line end. Some words hold what Unicode counts as a space."""
    with io.TextIOWrapper(stream, "latin-1") as text:
        while line := text.readline(_MAX_LINE_BYTES):
            yield line.encode("latin-1")


def _vector(values: list[bytes]) -> Array | None:
    try:
        vector = np.array(values, np.float32)
    except ValueError:
        return None
    return vector if np.isfinite(vector).all() else None


def _ends_in_decimal(word: bytes) -> bool:
    """Whether a "word" ends in a number, which shows that its line has too many of them."""
    return re.search(rb" -?\d+\.\d+(e-?\d+)?$", word) is not None
