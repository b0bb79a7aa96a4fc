"""`fedspan deploy`: the coordinator's and the sites' commands for a study on real sites."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedspan.cli import options, studies
from fedspan.cli.output import notify, print_blocks, print_json
from fedspan.core.errors import FedspanError, SettingError
from fedspan.core.release import Floors
from fedspan.report.blocks import Table

if TYPE_CHECKING:
    from fedspan.protocol.log import Outgoing

command = typer.Typer(
    help="Run a study across real sites, on Flower or through a folder.", no_args_is_help=True
)

#: The exit status of a command that has done all that it can until files are carried.
AWAITING = 75

Name = Annotated[str, typer.Argument(help="This site's name in the study.")]
OwnTable = Annotated[Path, typer.Argument(help="This site's own table.")]
Invitation = Annotated[Path, typer.Option(help="The coordinator's invitation.")]
Folder = Annotated[
    Path | None, typer.Option(help="Where the site keeps its key, state and logs; by default NAME.")
]
Exchange = Annotated[
    str | None, typer.Option(help="The path or fsspec address to use for the study's `folder`.")
]
Once = Annotated[
    bool,
    typer.Option("--once", help="With a folder: do all that can be done now, and exit 75 to wait."),
]


@command.command()
def key(name: Name, folder: Folder = None) -> None:
    """Site: make its keys, unless it has them. Only the public halves are handed over."""
    from fedspan.protocol.keys import ensure_site_keys
    from fedspan.study.plan import check_name

    check_name(name, "a site's")
    public = ensure_site_keys(folder or Path(name), name)
    print_blocks(f"Send {public} to the coordinator, and nothing else in there.")


@command.command()
def invite(study: studies.StudyFile) -> None:
    """Coordinator: write the invitation that each site needs. It holds the plan."""
    from fedspan.study.studyfile import StudyFile

    read = StudyFile.read(study)
    (invitation := read.invitation()).write(read.invitation_path)
    steps = [f"Send {read.invitation_path} to each site. It holds no secret."]
    if not read.plan.secure:
        steps.append(f"Put the public key that each sends back in {read.path.parent / read.keys}.")
    print_blocks(*steps, f"Fingerprint: {invitation.fingerprint}")


@command.command()
@options.grouped()
def review(
    name: Name,
    data: OwnTable,
    invitation: Invitation,
    reading: options.Reading,
    mapping: options.Mapping = None,
    out: Annotated[Path | None, typer.Option(help="Also write it as an HTML page.")] = None,
    folder: Folder = None,
    min_rows: studies.MinRows = studies.MIN_ROWS,
    min_level_count: studies.MinLevelCount = studies.MIN_LEVEL_COUNT,
    strict: studies.Strict = False,
    allow: studies.Allow = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Site: see, offline, what the plan would take from its file. Exits 0 only if it would join."""
    from fedspan.report.export import write_page
    from fedspan.study.joining import Invited
    from fedspan.study.pages import review_page, review_summary

    floors, home = Floors(min_rows, min_level_count, strict), folder or Path(name)
    site = Invited(name, data, invitation, home, floors, allow or (), _own(reading, mapping))
    reviews = site.review()
    page = review_page(site, reviews)
    if out is not None:
        write_page(page, out, (), (), overwrite)
    if as_json:
        print_json(review_summary(site, reviews))
    else:
        parts = [block for part in page.sections for block in ("", part.heading, *part.blocks)]
        print_blocks(page.title, *page.lead, *parts, page.verdict)
    if refused := [f"{n}: {found.refusals[0]}" for n, found in reviews.items() if found.refusals]:
        raise FedspanError("; ".join(refused))


@command.command()
def run(
    study: studies.StudyFile,
    out: options.Out,
    exchange: Exchange = None,
    once: Once = False,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Coordinator: wait for the sites, fit the plan's models, and write the report."""
    from fedspan.study.coordinating import Coordination
    from fedspan.study.studyfile import StudyFile

    if exchange is not None and "://" not in exchange:
        exchange = str(Path(exchange).absolute())
    with _pausing():
        record = Coordination(StudyFile.read(study), out, notify, exchange, once).run(overwrite)
    studies.show(record, out, as_json)


@command.command()
@options.grouped()
def join(
    name: Name,
    data: OwnTable,
    invitation: Invitation,
    reading: options.Reading,
    mapping: options.Mapping = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder to end with; by default FOLDER/run.")
    ] = None,
    folder: Folder = None,
    min_rows: studies.MinRows = studies.MIN_ROWS,
    min_level_count: studies.MinLevelCount = studies.MIN_LEVEL_COUNT,
    strict: studies.Strict = False,
    allow: studies.Allow = None,
    timeout: Annotated[
        float | None,
        typer.Option(help="Give up after this many seconds without a request; on Flower, a day."),
    ] = None,
    exchange: Exchange = None,
    once: Once = False,
    confirm: Annotated[
        bool, typer.Option("--confirm", help="Show each reply, and send it only if you approve.")
    ] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Site: answer the coordinator from its own file, and end with its own results."""
    from fedspan.core.checks import check_number
    from fedspan.core.runfolder import REPORT
    from fedspan.study.joining import Invited

    if timeout is not None:
        check_number("--timeout", timeout, above=0)
    floors, home = Floors(min_rows, min_level_count, strict), folder or Path(name)
    site = Invited(name, data, invitation, home, floors, allow or (), _own(reading, mapping))
    out = out or home / "run"
    print_blocks(f"Fingerprint: {site.invitation.fingerprint}")
    with _pausing():
        ask = _confirm if confirm else lambda replies: None
        failed = site.join(out, notify, overwrite, timeout, exchange, once, ask)
    print_blocks(f"This site's results are in {out}, and its report is {out / REPORT}.")
    if failed:
        raise FedspanError(f"the study has no result for {', '.join(failed)}")


@command.command()
def status(
    study: Annotated[Path, typer.Argument(help="The study file, or an unfinished run's folder.")],
    out: Annotated[
        Path | None, typer.Option(help="The run's folder, which remembers its --exchange.")
    ] = None,
    exchange: Exchange = None,
    as_json: options.AsJson = False,
) -> None:
    """Coordinator: show who has answered what, in a study through a folder."""
    from fedspan.core.unfinished import read_job
    from fedspan.study.status import status as standings
    from fedspan.study.studyfile import StudyFile

    started = (read_job(out or study) or {}).get("with", {})
    if study.is_dir() and "study" not in started:
        raise SettingError(f"{study} holds no unfinished study: give the study file")
    read = StudyFile.read(Path(started["study"]) if study.is_dir() else study)
    found = standings(read, exchange or started.get("exchange"), notify)
    if as_json:
        return print_json([asdict(standing) for standing in found])
    if not found:
        return print_blocks("Nothing has been asked yet.")
    rows = [
        (s.exchange, s.site, s.state, "; ".join(f"{n}: {step}" for n, step in s.steps.items()))
        for s in found
    ]
    latest = [s for s in found if s.exchange == found[-1].exchange]
    awaited = [f"Awaited: {s.site}, to answer {s.request}" for s in latest if s.state == "awaited"]
    table = Table(("Exchange", "Site", "State", "Steps"), rows)
    return print_blocks(table, *(awaited or ["No site is awaited."]))


@command.command()
def log(name: Name, folder: Folder = None, as_json: options.AsJson = False) -> None:
    """Site: list all that it has sent."""
    from fedspan.protocol.log import SENT_LOG, read_sent
    from fedspan.study.pages import log_table

    if not ((home := folder or Path(name)) / SENT_LOG).exists():
        raise FedspanError(
            f"{home / SENT_LOG} is not there: the site has sent nothing, or has another --folder"
        )
    lines = list(read_sent(home))
    if as_json:
        return print_json(lines)
    return print_blocks(log_table(lines), whole=True)


def resume(arguments: dict[str, Any], out: Path, as_json: bool) -> None:
    given = Path(arguments["study"]), out, arguments.get("exchange"), arguments.get("once", False)
    run(*given, as_json=as_json)


def _own(reading: options.Reading, mapping: Path | None) -> dict[str, Any]:
    """The keywords of `Sites` that say how this site's file is written."""
    from fedspan.data.codebook.files import read_document

    return reading.given() | ({"mapping": read_document(mapping, "mapping")} if mapping else {})


@contextmanager
def _pausing() -> Iterator[None]:
    from fedspan.engines.folder.files import Awaiting

    try:
        yield
    except Awaiting as awaiting:
        print_blocks(*awaiting.args)
        raise SystemExit(AWAITING) from None
    except KeyboardInterrupt:
        notify("Interrupted. The same command carries on.")
        raise SystemExit(130) from None


def _confirm(replies: "Sequence[Outgoing]") -> None:
    from fedspan.study.pages import reply_blocks

    print_blocks(*(block for reply in replies for block in reply_blocks(reply)))
    try:
        approved = typer.confirm("Send this reply?")
    except typer.Abort:
        approved = False
    if not approved:
        raise FedspanError("the reply was not approved, and nothing was sent")
