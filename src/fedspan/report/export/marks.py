"""How a file shows that it is an export, unchanged, so that a later one may replace it."""

import hashlib
import io
import zipfile
from pathlib import Path

from fedspan.report.plots import CREATOR

_COMMENTS = {".tex": b"%% %s\n", ".svg": b"<!-- %s -->\n"}
_ZIPPED = (".docx", ".xlsx")
#: Every HTML report has had this policy.
_HTML = b"content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\""


def marked(content: bytes, suffix: str) -> bytes:
    """Mark content as an export, in a way that editing the file undoes.

    Text gets its own digest. An archive gets a comment, which editors drop when they save.
    """
    if suffix in _COMMENTS:
        digest = hashlib.sha256(content).hexdigest()[:16]
        return content + _COMMENTS[suffix] % f"{CREATOR} {digest}".encode()
    if suffix in _ZIPPED:
        with zipfile.ZipFile(buffer := io.BytesIO(content), "a") as archive:
            archive.comment = CREATOR.encode()
        return buffer.getvalue()
    return content


def is_earlier_export(path: Path, new: bytes) -> bool:
    """Whether a file is an unchanged export. A CSV has no mark, so its header must match `new`."""
    suffix = path.suffix.lower()
    if suffix == ".csv":
        with path.open("rb") as file:
            return _header(file.readline(len(new))) == _header(new)
    old = path.read_bytes()
    if suffix in _COMMENTS:
        return marked(old[: old.rfind(b"\n", 0, -1) + 1], suffix) == old
    if suffix in _ZIPPED:
        return old.endswith(CREATOR.encode())
    return (CREATOR.encode() if suffix in (".pdf", ".png") else _HTML) in old


def _header(content: bytes) -> bytes:
    return content.removeprefix(b"\xef\xbb\xbf").partition(b"\n")[0]
