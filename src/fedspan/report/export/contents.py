"""A page's tables and figures, numbered as in a paper."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from fedspan.core.errors import SettingError
from fedspan.report.blocks import Aside, Block, Page, Plot, Section, Table

Shown = TypeVar("Shown", Table, Plot)


@dataclass(frozen=True)
class Item(Generic[Shown]):
    number: int
    block: Shown
    caption: str
    technical: bool

    @property
    def label(self) -> str:
        return f"{'Table' if isinstance(self.block, Table) else 'Figure'} {self.number}"

    def __str__(self) -> str:
        return f"{self.label}. {self.caption}"


def numbered(page: Page, kind: type[Shown]) -> list[Item[Shown]]:
    """A page's tables or figures, numbered with the technical ones last, as a paper omits them."""
    found = [
        (block, block.caption or section.heading, section.technical or is_technical(block))
        for section in [Section(page.title, page.lead), *page.sections]
        for block in section.blocks
        if isinstance(block, kind)
    ]
    found.sort(key=lambda entry: entry[-1])
    return [Item(number, *entry) for number, entry in enumerate(found, 1)]


def is_technical(block: Block) -> bool:
    return isinstance(block, Aside) or (isinstance(block, Table) and block.technical)


def chosen(page: Page, kind: type[Shown], wanted: Sequence[int | str]) -> list[Item[Shown]]:
    """The tables or figures wanted, by number or words of a caption; by default the findings."""
    noun, items = "table" if kind is Table else "figure", numbered(page, kind)
    if not items:
        raise SettingError(f"this report has no {noun}")
    if not wanted:
        return [item for item in items if not item.technical] or items
    picked: dict[int, Item[Shown]] = {}
    for name in wanted:
        words = str(name).strip().casefold()
        matches = [item for item in items if words in (str(item.number), item.caption.casefold())]
        if not (matches or words.isdigit()):
            matches = [item for item in items if words in item.caption.casefold()]
        matches = [item for item in matches if not item.technical] or matches
        if len(matches) != 1:
            among = "; ".join(f"{item.number} ({item.caption[:60]})" for item in matches or items)
            trouble = (
                f"{name!r} names several {noun}s" if matches else f"there is no {noun} {name!r}"
            )
            raise SettingError(f"{trouble}: choose from {among}")
        picked[matches[0].number] = matches[0]
    return list(picked.values())
