"""What a site's steward reads: what a step sends, a reply to confirm, and the log."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from fedspan.core.messages import StepInfo
from fedspan.core.release import PerSite
from fedspan.core.types import Array, Json
from fedspan.protocol.log import Outgoing
from fedspan.report.blocks import Block, format_bytes

#: A reply's array is shown whole up to this many values, and in part beyond.
MAX_SHOWN_VALUES = 400


def sends_in_words(step: StepInfo, per_site: Collection[str] | None = None) -> str:
    """The names of all that a step may send, by kind. `per_site` is that of a secure analysis."""
    if step.sends is None:
        return "undeclared; all of it counts as sums"
    kinds: dict[str, list[str]] = {}
    for name, release in step.sends.items():
        stays = (
            per_site is not None and isinstance(release, PerSite) and release.group not in per_site
        )
        kinds.setdefault("stays at the site" if stays else release.label, []).append(
            f"{name} ({release.about})" if release.about else name
        )
    return "; ".join(f"{kind}: {', '.join(names)}" for kind, names in kinds.items()) or "nothing"


def reply_blocks(reply: Outgoing) -> list[Block]:
    """One reply with its values, for a person to approve."""
    line = reply.line()
    blocks: list[Block] = [f"{_title(line)}. {line.get('about', '')}"]
    if reply.masked is not None:
        blocks.append("  These leave masked, and the coordinator learns only their totals:")
    for name, array in reply.arrays.items():
        blocks += [f"  {_array_name(name, array.shape)}:", *_values(array)]
    blocks += [f"  {name}: {as_text(value)}" for name, value in line.get("masked", {}).items()]
    if reply.masked is not None and line["json"]:
        blocks.append("  These leave as they are:")
    return blocks + [f"  {name}: {as_text(value)}" for name, value in line["json"].items()]


def log_entries(lines: Iterable[Json]) -> Iterator[str]:
    """For each reply, a line that says when and to what, and one that says what it held."""
    for line in lines:
        yield f"{line['time']}  {_title(line)}  {format_bytes(line['bytes'])}"
        yield f"    {_logged(line)}"


def as_text(value: Json) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _title(line: Json) -> str:
    """The analysis, step and round that a line of the log answers."""
    analysis = f"{line['analysis']}: " if "analysis" in line else ""
    when = f", round {line['round']}" if line.get("round") else ""
    return f"{analysis}{line['step']}{when}"


def _values(array: Array) -> list[str]:
    text = np.array2string(array, max_line_width=76, precision=6, threshold=MAX_SHOWN_VALUES)
    return [f"    {line}" for line in text.splitlines() if line]


def _array_name(key: str, shape: Sequence[int]) -> str:
    return f"{key.partition('/')[2]} ({'×'.join(map(str, shape)) or 1})"


def _logged(line: Json) -> str:
    """What one line of the log says was sent, in brief."""
    details = line["json"]
    if "error" in details:
        return f"error: {details['error']}"
    masked = line.get("masked", {})
    terms = [_array_name(name, shape) for name, shape in line["arrays"].items()]
    terms += [
        f"{name} (counts)" for name in {**details.get("tally", {}), **masked.get("tally", {})}
    ]
    terms += [name for name in masked if name not in ("tally", "refusal")]
    terms += [f"refusal ({masked['refusal']})"] if "refusal" in masked else []
    own = next(iter(details.get("facts", {}).values()), None)
    plain = [name for name in details if name not in ("tally", "kept", "layout", "facts")]
    if own is not None:
        plain.insert(0, f"by site: {as_text(own):.80}")
    if "masked" in line:
        terms = [f"masked: {', '.join(terms) or 'nothing'}"]
    return "; ".join(filter(None, [", ".join(terms), ", ".join(plain)]))
