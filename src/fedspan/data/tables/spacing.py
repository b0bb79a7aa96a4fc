"""Columns that are lined up with spaces, as programs print them and people type them."""

import re

#: What parts two cells: a long run of spaces, where a cell may hold single ones, or any run.
GAPS = (rb"  +", rb" +")


def with_tabs(content: bytes, gap: bytes) -> bytes:
    """The same rows with a tab for each gap outside quotes, and without margins and ruled lines."""
    content = re.sub(rb"(?<![^\r\n]) +|(?<! ) ++(?![^\r\n])", b"", content)
    content = re.sub(rb"(?<![^\r\n])[-=]{2}[-= ]*+(?![^\r\n])", b"", content)
    return re.sub(rb'("[^"\r\n]*")|' + gap, lambda found: found[1] or b"\t", content)
