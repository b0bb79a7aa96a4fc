"""The options of `predict` and `adapt`, which apply a saved model to a table."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedspan.cli import options
from fedspan.core.settings import setting

if TYPE_CHECKING:
    from fedspan.cli.rows import NewRows


@dataclass(frozen=True, kw_only=True)
class ModelAndTable(options.Reading):
    run: options.Run
    data: Annotated[Path, typer.Argument(help="The table of new rows.")]
    site: str | None = setting(None, "The site column; by default the one used in fitting.")
    site_name: options.SiteName = None
    module: str | None = setting(None, "For a neural run: PACKAGE:FUNCTION that builds its module.")
    family: str | None = setting(None, "For a regression of your own: its module:Class.")

    def open(self) -> tuple[Any, "NewRows"]:
        """The model, and the table read as the model's own was read."""
        from fedspan.cli.rows import read_rows
        from fedspan.data.tables import Dialect
        from fedspan.estimators.loading import load

        code = {name: vars(self)[name] for name in ("module", "family") if vars(self)[name]}
        if code:
            sys.path.append(str(Path.cwd()))  # the user's code may lie there
        model, dialect = load(self.run, **code), Dialect(**self.given())
        return model, read_rows(self.data, model._record, dialect, self.site, self.site_name)
