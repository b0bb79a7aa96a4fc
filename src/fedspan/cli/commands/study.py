"""`fedspan study`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedspan.cli import options
from fedspan.cli.flags import grouped
from fedspan.cli.output import notify, print_json, print_study
from fedspan.core import provenance
from fedspan.core.errors import SettingError
from fedspan.core.release import Floors


def _init_option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="To draft a plan")


@grouped()
def command(
    files: Annotated[
        list[Path],
        typer.Argument(help="The study file (TOML), then one table, or one for each site."),
    ],
    reading: options.Reading,
    rules: options.Rules,
    out: Annotated[
        Path | None, typer.Option(help="The folder for the report and each analysis's run.")
    ] = None,
    engine: options.Engine = "local",
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    replay: Annotated[
        bool,
        typer.Option("--replay", help="Have sites check the coordinator, as real ones do."),
    ] = False,
    init: Annotated[
        bool, _init_option("Given tables alone, draft a plan in plan.toml, or --out.", "--init")
    ] = False,
    site: Annotated[str | None, _init_option("The column that names the site, if any.")] = None,
    target: Annotated[str | None, _init_option("The outcome of the draft's regression.")] = None,
) -> None:
    """Run a plan of analyses on files that you hold, as real sites would run it."""
    from fedspan.study.api import Study

    if init:
        if rules.allow or engine != "local":
            raise SettingError("--engine and --allow are for running a plan, and not for --init")
        out = out or Path("plan.toml")
        _draft(files, out, site, target, rules.floors, reading.given(), overwrite)
        return print_json({"plan": str(out)}) if as_json else None
    if site or target:
        raise SettingError("--site and --target go with --init: a plan names them under [data]")
    if len(files) < 2 or out is None:
        raise SettingError(
            "give a plan, its tables and a folder, as in `fedspan study plan.toml north.csv "
            "south.csv --out results`; `fedspan study --init north.csv south.csv` drafts a plan"
        )
    given = vars(rules) | reading.given()
    result = Study(files[0]).run(
        files[1:], out, engine=engine, overwrite=overwrite, progress=True, replay=replay, **given
    )
    return print_study(result._record, out, as_json)


def _draft(
    tables: list[Path],
    out: Path,
    site: str | None,
    target: str | None,
    floors: Floors,
    reading: dict[str, Any],
    overwrite: bool,
) -> None:
    from fedspan.core.storage import write_atomically
    from fedspan.study.draft import draft_plan

    if plans := [table for table in tables if table.suffix.lower() == ".toml"]:
        raise SettingError(f"--init takes only tables: name the plan with --out {plans[0]}")
    if out.suffix.lower() != ".toml":
        raise SettingError(f"with --init, --out names the plan, and ends in .toml: not {out}")
    if out.exists() and not overwrite:
        raise SettingError(f"{out} exists: choose another --out, or replace it with --overwrite")
    write_atomically(out, draft_plan(tables, site, target, floors, reading).encode())
    run = provenance.command_line(["study", *map(str, [out, *tables]), "--out", "results"])
    notify(f"Drafted {out}. Edit it, and run: {run}")
