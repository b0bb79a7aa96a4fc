"""Text in whatever encoding it was saved, as UTF-8."""

import codecs
import re
import warnings
from pathlib import Path

from fedspan.core.errors import DataError, FedspanWarning

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NATIONAL = ["cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "gb18030", "big5", "cp874"]
#: The lone surrogates that stand for bytes which are not UTF-8, as Windows-1252 has them.
_WESTERN = {0xDC00 + b: bytes([b]).decode("cp1252", "ignore") or chr(b) for b in range(128, 256)}
_SAMPLE_BYTES = 1 << 16


def to_utf8(content: bytes, path: Path, encoding: str | None) -> bytes:
    if encoding is not None:
        try:
            return content.decode(encoding).removeprefix("\ufeff").encode()
        except UnicodeError:
            raise DataError(f"{path} is not {encoding}: give another --encoding") from None
    head = content[:_SAMPLE_BYTES]
    wide = next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
    even, odd = head[::2].count(0), head[1::2].count(0)
    if wide is None and max(even, odd) > max(len(head) / 4, 10 * min(even, odd)):
        wide = "utf-16-le" if odd > even else "utf-16-be"
    if wide is not None:
        try:
            return content.decode(wide).encode()
        except UnicodeError:
            raise DataError(f"{path} is truncated or damaged: it is not whole UTF-16") from None
    if len(re.findall(rb"[\x01-\x08\x0e-\x19]", head)) > len(head) / 50 or head[:1] == b"\0":
        raise DataError(f"{path} is not text: save it as CSV, xlsx or Parquet")
    content = content.removeprefix(codecs.BOM_UTF8)
    if content.isascii():
        return content
    try:
        content.decode()
    except UnicodeError:
        return _decode_legacy(content, path).encode()
    return content


def _decode_legacy(content: bytes, path: Path) -> str:
    # Byte by byte, since a file that was edited on two systems has both encodings.
    text = content.decode(errors="surrogateescape")
    runs = re.findall("[\x80-\U0010ffff]*[\udc80-\udcff][\x80-\U0010ffff]*", text[:1_000_000])
    # Western languages have an accent here and there, and others whole words of such bytes.
    if 2 * sum(len(run) for run in runs if len(run) > 2) <= sum(map(len, runs)):
        return text.translate(_WESTERN)
    from charset_normalizer import from_bytes

    lines = (line for line in content[: 16 * _SAMPLE_BYTES].splitlines()[:-1] if not line.isascii())
    guess = from_bytes(b"\n".join(lines) or content, cp_isolation=_NATIONAL).best()
    try:
        text = content.decode(guess.encoding if guess else "utf-8")
    except UnicodeError:
        raise DataError(f"cannot tell the encoding of {path}: save it as UTF-8") from None
    warnings.warn(
        f"{path} is not UTF-8, and is read as {guess and guess.encoding}: if names look wrong, "
        "save it as UTF-8",
        FedspanWarning,
        stacklevel=5,
    )
    return text
