"""`fedspan deploy`: the coordinator's and the sites' commands for a study on real sites."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedspan.cli import options
from fedspan.cli.output import notify, print_blocks, print_json
from fedspan.core.errors import DataError, SettingError, SiteError
from fedspan.report.blocks import Table, format_bytes

if TYPE_CHECKING:
    from fedspan.cli.job import Job
    from fedspan.cli.study import Study
    from fedspan.core.runfolder import RunRecord

command = typer.Typer(help="Run a study across real sites, on Flower.", no_args_is_help=True)

StudyFile = Annotated[Path, typer.Argument(help="The study file (TOML).")]
Name = Annotated[str, typer.Argument(help="This site's name in the study.")]
Folder = Annotated[
    Path | None, typer.Option(help="Where the site keeps its key, state and logs; by default NAME.")
]


@command.command()
def invite(study: StudyFile) -> None:
    """Coordinator: make the TLS certificate, and the invitation that each site needs."""
    read = _read(study)
    read.invite()
    print_blocks(
        f"Send {read.invitation} to each site. It holds no secret.",
        f"Put the public key that each sends back in {read.path.parent / read.keys}.",
    )


@command.command()
def key(name: Name, folder: Folder = None) -> None:
    """Site: make its key, unless it has one. Only the public half is handed over."""
    print_blocks(f"Send {_own_key(name, folder)} to the coordinator, and nothing else in there.")


@command.command()
def run(
    study: StudyFile,
    out: options.Out,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Coordinator: wait for the sites, fit the model, and write the report."""
    from fedspan.cli import job

    _read(study).public_keys()
    job.start("deploy", {"study": study.absolute()}, out, overwrite, as_json)


@command.command()
def join(
    name: Name,
    data: Annotated[Path, typer.Argument(help="This site's own table.")],
    invitation: Annotated[Path, typer.Option(help="The coordinator's invitation.")],
    out: Annotated[
        Path | None, typer.Option(help="The run folder to end with; by default FOLDER/run.")
    ] = None,
    folder: Folder = None,
    min_rows: Annotated[int, typer.Option(help="Refuse to answer with fewer usable rows.")] = 10,
    min_level_count: Annotated[
        int, typer.Option(help="Refuse to answer if a category level has fewer rows.")
    ] = 5,
    allow: Annotated[
        list[str] | None,
        typer.Option(help="A package besides fedspan whose code the study may run. Repeatable."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(help="Give up after this many seconds without a request.")
    ] = 86_400,
    overwrite: options.Overwrite = False,
) -> None:
    """Site: answer the coordinator from its own file, and end with its own run folder."""
    from fedspan.core.checks import check_number
    from fedspan.core.runfolder import check_writable
    from fedspan.engines import require

    require("flower")
    from fedspan.engines.flower.credentials import Invitation
    from fedspan.engines.flower.disclosure import Floors
    from fedspan.engines.flower.node import Node
    from fedspan.engines.flower.site import SiteSettings

    check_number("--timeout", timeout, above=0)
    invited = Invitation.read(invitation)
    if name not in invited.sites:
        raise SettingError(f"the study's sites are {', '.join(invited.sites)}, and not {name!r}")
    if not data.is_file():
        raise DataError(f"{data} is not a file")
    folder, floors = folder or Path(name), Floors(min_rows, min_level_count)
    out = out or folder / "run"
    check_writable(out, overwrite)
    settings = SiteSettings(name, data, folder, out, floors, tuple(allow or ()))
    notify(f"Joining {invited.address} as {name}, with the key in {_own_key(name, folder)}.")
    try:
        Node(settings, invited, notify).run(timeout)
    except KeyboardInterrupt:
        notify("Interrupted. The same command carries on.")
        raise SystemExit(130) from None
    print_blocks(f"This site's model is in {out}: use it with `fedspan predict`.")


@command.command()
def log(name: Name, folder: Folder = None, as_json: options.AsJson = False) -> None:
    """Site: list all that it has sent."""
    from fedspan.engines.flower.disclosure import read_sent

    lines = list(read_sent(folder or Path(name)))
    if as_json:
        return print_json(lines)
    rows = [
        (
            line["time"],
            line["step"],
            line.get("round") or "",
            _sent(line),
            format_bytes(line["bytes"]),
        )
        for line in lines
    ]
    return print_blocks(Table(("Time", "Step", "Round", "Sent", "Size"), rows, right=("Size",)))


def execute(arguments: dict[str, Any], job: "Job") -> "RunRecord":
    study = _read(Path(arguments["study"]))
    from fedspan.engines.flower.consortium import ConsortiumEngine

    sys.path.append(str(study.path.parent))  # for a study's own module
    if study.invite():
        notify(f"The certificate is new: every site needs {study.invitation}.")
    engine = ConsortiumEngine(
        study.tls, study.listening, study.public_keys(), study.timeout, notify
    )
    model = study.estimator(engine=engine, checkpoint=job.checkpoint, progress=True)
    try:
        record: RunRecord = model.fit(study.source())._record
    except SiteError:
        notify(f"The run is saved. Go on with: fedspan resume {shlex.quote(str(job.out))}")
        raise
    return record


def _read(path: Path) -> "Study":
    from fedspan.engines import require

    require("flower")
    from fedspan.cli.study import Study

    return Study.read(path)


def _own_key(name: str, folder: Path | None) -> Path:
    from fedspan.engines import require

    require("flower")
    from fedspan.engines.flower.credentials import check_site_name, ensure_site_key

    check_site_name(name)
    return ensure_site_key(folder or Path(name), name)


def _sent(line: dict[str, Any]) -> str:
    arrays = [
        f"{name.partition('/')[2]} ({'×'.join(map(str, shape)) or 1})"
        for name, shape in line["arrays"].items()
    ]
    details = line["json"]
    if "error" in details:
        return f"error: {details['error']}"
    counts = [f"{name} (counts)" for name in details.get("tally", ())]
    return ", ".join(
        [*arrays, *counts, *(name for name in details if name not in ("tally", "kept"))]
    )
