"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated, Any

import typer

Data = Annotated[list[Path], typer.Argument(help="One table, or one for each site.")]
Run = Annotated[Path, typer.Argument(help="A run folder.")]
Out = Annotated[Path, typer.Option(help="The run folder to write.")]
Site = Annotated[
    str | None, typer.Option(help="The column that names the site. Without it, a file is a site.")
]
SiteName = Annotated[str | None, typer.Option(help="The one site that all rows belong to.")]
Target = Annotated[str, typer.Option(help="The column to predict.")]
# Lists, since a repeated option would otherwise silently replace the first.
Features = Annotated[
    list[str] | None, typer.Option(help="Use only these columns (comma-separated).")
]
Drop = Annotated[list[str] | None, typer.Option(help="Leave out these columns (comma-separated).")]
Categorical = Annotated[
    list[str] | None, typer.Option(help="Treat these columns as categories (comma-separated).")
]
Seed = Annotated[int, typer.Option(help="The seed of every random choice.")]
Engine = Annotated[str, typer.Option(help="Where the sites run: local, ray or flower.")]
Module = Annotated[
    str | None, typer.Option(help="For a neural run: PACKAGE:FUNCTION that builds its module.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what is at --out.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print only the summary, as JSON.")]


def split_names(texts: list[str] | None) -> list[str]:
    return [name.strip() for text in texts or [] for name in text.split(",") if name.strip()]


def table_arguments(
    data: list[Path],
    site: str | None,
    target: str | None,
    features: list[str] | None = None,
    drop: list[str] | None = None,
    categorical: list[str] | None = None,
) -> dict[str, Any]:
    """The keywords of `Sites`, as JSON that holds from any working directory."""
    return {
        "paths": [str(path.absolute()) for path in data],
        "site": site,
        "target": target,
        "features": split_names(features) if features else None,
        "drop": split_names(drop),
        "categorical": split_names(categorical),
    }
