"""`fedspan train`."""

import hashlib
import shutil
import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

from fedspan.cli import options
from fedspan.cli.job import Job
from fedspan.cli.output import notify
from fedspan.core.errors import RunFolderError, SettingError

#: The subfolder of a comparison that holds a run folder for each method and seed.
MODELS = "models"


def command(
    experiment: Annotated[Path, typer.Argument(help="A TOML file: data, sites, model, methods.")],
    out: Annotated[
        Path | None, typer.Option(help="The run folder to write; by default runs/EXPERIMENT.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(help="Read the data set from here, whatever the file says.")
    ] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", help="Replace an entry, as in training.rounds=20. May be repeated."),
    ] = None,
    engine: options.Engine = "local",
    seed: Annotated[int | None, typer.Option(help="Run this seed in place of the file's.")] = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Train a neural network over simulated sites, by one method or several."""
    entries = dict(map(_entry, changes or []))
    if data is not None:
        entries["data.path"] = str(data.absolute())
    if seed is not None:
        entries["training.seeds"] = [seed]
    job = Job(out or Path("runs", experiment.stem), overwrite, as_json)
    path, digest = str(experiment.absolute()), _digest(experiment)
    job.start("train", experiment=path, digest=digest, changes=entries, engine=engine)


def execute(arguments: dict[str, Any], job: Job) -> Any:
    from fedspan.core.storage import files_in
    from fedspan.data.tables import write_table
    from fedspan.experiments.train import Experiment, as_record, run_trials
    from fedspan.experiments.train.running import history_table

    path = Path(arguments["experiment"])
    if _digest(path) != arguments["digest"]:
        raise RunFolderError(f"{path} has changed since the run began: restore it, or start afresh")
    experiment = Experiment.read(path, arguments["changes"])
    record = as_record(run_trials(experiment, job.checkpoint, arguments["engine"], notify))
    for earlier in files_in(job.out / MODELS, "*-seed*"):
        shutil.rmtree(earlier)
    for trial in record.facts.get("trials", []):
        shutil.copytree(job.checkpoint / trial["name"], job.out / MODELS / trial["name"])
    write_table(history_table(record), job.out / "history.csv")
    return record


def _entry(text: str) -> tuple[str, Any]:
    """A value is read as TOML if it is that, and as text if not. Paths hold from anywhere."""
    from fedspan.core.tomlfile import parse_toml

    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise SettingError(f"--set takes TABLE.ENTRY=VALUE, not {text!r}")
    if name in ("data.path", "data.glove"):
        return name, str(Path(value).expanduser().absolute())
    try:
        return name, parse_toml(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return name, value


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
