"""A file's bytes as UTF-8."""

import codecs
import io
import re
from itertools import filterfalse, islice
from pathlib import Path

from fedspan.core.errors import DataError, warn

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"]
_ENCODINGS += [*(f"cp{page}" for page in (*range(1250, 1258), 874, 932, 949)), "gb18030", "big5"]
#: A word or two fit several code pages about equally, and then the commonest is the best guess.
_WESTERN_PRIOR = 0.012
#: Windows-1252's letters for the surrogates that stand for bytes which are not UTF-8.
_WESTERN = {0xDC00 + b: bytes([b]).decode("cp1252", "ignore") or chr(b) for b in range(128, 256)}


def to_utf8(content: bytes, path: Path, encoding: str | None) -> bytes:
    head, name = content[: 1 << 16], "utf-8"
    is_wide = head.count(0) > len(head) / 8
    if encoding or is_wide or not _is_utf8(content):
        name = encoding or _encoding(head if is_wide else _accented_words(content))
        content = _decoded(content, name, path).encode()
    content = content.removeprefix(codecs.BOM_UTF8)
    head = content[: 1 << 16]
    if len(re.findall(rb"[\x01-\x08\x0e-\x19]", head)) > len(head) / 50 or head[:1] == b"\0":
        raise DataError(f"{path} is not text: save it as CSV, xlsx or Parquet")
    if encoding is None and not name.startswith("utf"):
        warn(
            f"{path} is not Unicode, and is read as {name}: if names look wrong, give its "
            "--encoding"
        )
    return content


def _decoded(content: bytes, name: str, path: Path) -> str:
    if codecs.lookup(name).name == "cp1252":
        # A file that was added to on another system has lines of UTF-8 too.
        return content.decode(errors="surrogateescape").translate(_WESTERN)
    try:
        return content.decode(name)
    except UnicodeError:
        raise DataError(
            f"{path} is not text, or not whole {name}: give its --encoding, or save it as UTF-8"
        ) from None


def _is_utf8(content: bytes) -> bool:
    return content.isascii() or len(content.decode(errors="ignore").encode()) == len(content)


def _accented_words(content: bytes) -> bytes:
    """The words with bytes beyond ASCII, which show the encoding that digits would drown."""
    foreign = (line for line in io.BytesIO(content) if not _is_utf8(line))
    lines = b"".join(islice(foreign, 1000))[: 1 << 22]
    words = filterfalse(bytes.isascii, re.findall(rb"[@-\xff]+", lines))
    return b" ".join(dict.fromkeys(words))


def _encoding(sample: bytes) -> str:
    from chardet import detect_all

    guesses = detect_all(
        sample, ignore_threshold=True, include_encodings=_ENCODINGS, compat_names=False
    )
    scores = {guess["encoding"] or "utf-8": guess["confidence"] for guess in guesses}
    scores["cp1252"] = scores.get("cp1252", 0) + _WESTERN_PRIOR
    return max(scores, key=scores.__getitem__)
