"""Arguments that several commands take.

A command that reads tables takes all their options as one parameter:

    @options.grouped()
    def command(data: options.Data, target: options.Target, table: options.Table):
        Sites(**table.arguments(data, target))
"""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from fedspan.core.errors import SettingError

Data = Annotated[list[Path], typer.Argument(help="One table, or one for each site.")]
Run = Annotated[Path, typer.Argument(help="A run folder.")]
Out = Annotated[Path, typer.Option(help="The run folder to write.")]
Site = Annotated[
    str | None, typer.Option(help="The column that names the site. Without it, a file is a site.")
]
SiteName = Annotated[str | None, typer.Option(help="The one site that all rows belong to.")]
Target = Annotated[str, typer.Option(help="The column to predict.")]
# Lists, so that these options can be repeated.
Features = Annotated[
    list[str] | None, typer.Option(help="Use only these columns (comma-separated).")
]
Drop = Annotated[list[str] | None, typer.Option(help="Leave out these columns (comma-separated).")]
Categorical = Annotated[
    list[str] | None, typer.Option(help="Treat these columns as categories (comma-separated).")
]
CODEBOOK_HELP = "What the columns hold: a Frictionless Table Schema, or a REDCap data dictionary."
Mapping = Annotated[
    Path | None, typer.Option(help="How this site's file writes the codebook's columns.")
]
Formula = Annotated[
    str | None, typer.Option(help="The model in R's notation, such as 'y ~ arm * sex + age'.")
]
Positive = Annotated[str | None, typer.Option(help="The level of the outcome that is the event.")]
Reference = Annotated[
    list[str] | None,
    typer.Option(help="COLUMN=LEVEL: the level to compare with. Repeat it for each column."),
]
Cluster = Annotated[
    str | None, typer.Option(help="Cluster the errors by this column, such as the patient.")
]
BySite = Annotated[
    list[str] | None,
    typer.Option(help="Also estimate this term at each site alone. Repeat it for each term."),
]
Impute = Annotated[
    int, typer.Option(help="Impute missing features this many times, and pool the fits.")
]
ImputeCycles = Annotated[int, typer.Option(help="The cycles of the chained equations.")]
Seed = Annotated[int, typer.Option(help="The seed of every random choice.")]
Engine = Annotated[str, typer.Option(help="Where the sites run: local, ray or flower.")]
Module = Annotated[
    str | None, typer.Option(help="For a neural run: PACKAGE:FUNCTION that builds its module.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what is at --out.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print only the summary, as JSON.")]


def split_names(texts: list[str] | None) -> list[str]:
    return [name.strip() for text in texts or [] for name in text.split(",") if name.strip()]


def reference_levels(pairs: list[str] | None) -> dict[str, str]:
    levels: dict[str, str] = {}
    for pair in pairs or []:
        column, _, level = (part.strip() for part in pair.partition("="))
        if not (column and level):
            raise SettingError(f"--reference takes COLUMN=LEVEL, not {pair!r}")
        if levels.setdefault(column, level) != level:
            raise SettingError(f"--reference gives two levels for {column!r}: choose one")
    return levels


def _reading_option(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="For what a file does not show")


@dataclass(frozen=True)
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
        values = {field.name: getattr(self, field.name) for field in fields(Reading)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Table(Reading):
    """The options of a command that reads sites' tables. Each is a field of `Sites` too."""

    site: Site = None
    features: Features = None
    drop: Drop = None
    categorical: Categorical = None
    where: Annotated[
        str | None, typer.Option(help='Use only the rows that meet this, such as "age >= 18".')
    ] = None
    codebook: Annotated[Path | None, typer.Option(help=CODEBOOK_HELP)] = None
    mapping: Mapping = None

    def arguments(self, data: list[Path], target: str | None = None) -> dict[str, Any]:
        """The keywords of `Sites`, as JSON that holds from any working directory."""
        return asdict(self) | {
            "paths": [str(path.absolute()) for path in data],
            "target": target,
            "codebook": self.codebook and str(self.codebook.absolute()),
            "mapping": self.mapping and str(self.mapping.absolute()),
            "features": split_names(self.features) if self.features else None,
            "drop": split_names(self.drop),
            "categorical": split_names(self.categorical),
        }


def grouped(without: Collection[str] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Turn a command's `Table` or `Reading` parameter into an option for each of its fields.

    The fields named in `without` are not offered, and keep their defaults.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = list(inspect.signature(command).parameters.values())
        (group,) = [parameter for parameter in own if parameter.annotation in (Table, Reading)]
        offered = inspect.signature(group.annotation).parameters
        members = [offered[name] for name in offered if name not in without]
        # The columns come before the options that are seldom needed.
        members.sort(key=lambda member: hasattr(Reading, member.name))

        @functools.wraps(command)
        def run(**values: Any) -> None:
            chosen = {member.name: values.pop(member.name) for member in members}
            command(**values, **{group.name: group.annotation(**chosen)})

        position = own.index(group)
        spread = [*own[:position], *members, *own[position + 1 :]]
        signature = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in spread])
        run.__signature__ = signature  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in spread}
        return run

    return decorate
