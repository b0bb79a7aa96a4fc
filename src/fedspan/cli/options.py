"""The options that several commands take. `flags.grouped` offers a dataclass's fields together."""

from collections import abc
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from fedspan.core.release import STRICT_FLOOR, Floors
from fedspan.core.settings import setting

Run = Annotated[Path, typer.Argument(help="A run folder.")]
Out = Annotated[Path, typer.Option(help="The run folder to write.")]
Site = Annotated[
    str | None, typer.Option(help="The column that names the site. Without it, a file is a site.")
]
SiteName = Annotated[str | None, typer.Option(help="The one site that all rows belong to.")]
Weight = Annotated[str | None, typer.Option(help="The column of weights.")]
Outcome = Annotated[
    str | None, typer.Option(help="The column to predict, unless the formula names it.")
]
CODEBOOK_HELP = "What the columns hold: a Frictionless Table Schema, or a REDCap data dictionary."
Mapping = Annotated[
    Path | None, typer.Option(help="How this site's file writes the codebook's columns.")
]
Seed = Annotated[int, typer.Option(help="The seed of every random choice.")]
Engine = Annotated[str, typer.Option(help="Where the sites run: local, ray or flower.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what is at --out.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print only the summary, as JSON.")]


def _reading_option(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="For what a file does not show")


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The options that say how a file is written. Each is a field of `Sites` too."""

    encoding: Annotated[str | None, _reading_option("The text's encoding, such as cp1250.")] = None
    separator: Annotated[
        str | None, _reading_option("What separates cells: a character, tab or space.")
    ] = None
    decimal: Annotated[
        str | None, _reading_option("The decimal mark, point or comma, for numbers like 1,234.")
    ] = None
    date_format: Annotated[
        str | None, _reading_option("dmy, mdy or a pattern such as %d%m%Y, for dates like 1/2/24.")
    ] = None

    def given(self) -> dict[str, Any]:
        """The reading options that were given, as keywords of `Sites` or of `Dialect`."""
        values = {field.name: vars(self)[field.name] for field in fields(Reading)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Table(Reading):
    """The sites' tables, and which of their rows and columns to use."""

    data: Annotated[list[Path], typer.Argument(help="One table, or one for each site.")]
    site: Site = None
    features: Sequence[str] | None = setting(None, "Use only these columns.")
    drop: Sequence[str] = setting((), "Leave out these columns.")
    categorical: Sequence[str] = setting((), "Treat these columns as categories.")
    where: str | None = setting(None, 'Use only the rows that meet this, such as "age >= 18".')
    derive: abc.Mapping[str, str] | None = setting(
        None, 'Compute a column, such as "years = days / 365.25".'
    )
    codebook: Path | None = setting(None, CODEBOOK_HELP)
    mapping: Mapping = None

    def arguments(self, target: str | None = None, **roles: str | None) -> dict[str, Any]:
        """The keywords of `Sites`, as JSON that holds from any working directory."""
        unsaid = ("data",) if self.derive else ("data", "derive")
        return {name: value for name, value in vars(self).items() if name not in unsaid} | {
            "paths": [str(path.absolute()) for path in self.data],
            "target": target,
            "roles": {role: column for role, column in roles.items() if column is not None},
            "codebook": self.codebook and str(self.codebook.absolute()),
            "mapping": self.mapping and str(self.mapping.absolute()),
        }


@dataclass(frozen=True)
class Roles:
    """The columns that play a part in any regression. A model refuses those that it cannot use."""

    weight: Weight = None
    offset: str | None = setting(None, "A column added to the predictor.")
    exposure: str | None = setting(
        None, "A column, such as time at risk, that multiplies the mean."
    )
    cluster: str | None = setting(None, "Cluster the errors by this column, such as the patient.")


@dataclass(frozen=True)
class Rules:
    """What the sites of a study refuse, and whose code they run."""

    min_rows: int = setting(
        Floors.rows, "A site refuses to answer with fewer usable rows of non-zero weight."
    )
    min_level_count: int = setting(
        Floors.level_count, "A site refuses a level, value or sum that singles out fewer rows."
    )
    strict: bool = setting(False, f"Raise both floors to at least {STRICT_FLOOR}.")
    allow: Sequence[str] = setting(
        (), "A package besides fedspan whose code the study may run.", commas=False
    )

    @property
    def floors(self) -> Floors:
        floors = Floors(self.min_rows, self.min_level_count)
        return floors.at_least(STRICT_FLOOR) if self.strict else floors
