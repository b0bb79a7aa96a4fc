"""`fedspan deploy`: the coordinator's and the sites' commands for a study on real sites."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedspan.cli import options
from fedspan.cli.flags import grouped
from fedspan.cli.job import Job
from fedspan.cli.output import notify, print_blocks, print_json, print_result, print_study
from fedspan.core.errors import FedspanError, SettingError
from fedspan.report.blocks import Table
from fedspan.study.names import check_name, check_not_device, composed

if TYPE_CHECKING:
    from fedspan.protocol.log import Outgoing
    from fedspan.study.joining import Invited

command = typer.Typer(
    help="Run a study across real sites, on Flower or through a folder.", no_args_is_help=True
)

#: The exit status of a command that has done all that it can until files are carried.
AWAITING = 75

Name = Annotated[str, typer.Argument(help="This site's name in the study.", callback=composed)]
Study = Annotated[Path, typer.Argument(help="The study file (TOML).")]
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


@dataclass(frozen=True, kw_only=True)
class Member(options.Reading):
    """A site, its file, and the invitation that it holds."""

    name: Name
    data: Annotated[Path, typer.Argument(help="This site's own table.")]
    invitation: Annotated[Path, typer.Option(help="The coordinator's invitation.")]
    mapping: options.Mapping = None
    folder: Folder = None

    def invited(self, rules: options.Rules) -> "Invited":
        from fedspan.data.codebook.files import read_document
        from fedspan.study.joining import Invited

        home, own = self.folder or Path(self.name), self.given()
        if self.mapping:
            own["mapping"] = read_document(self.mapping, "mapping")
        return Invited(self.name, self.data, self.invitation, home, rules.floors, rules.allow, own)


@command.command()
def key(name: Name, folder: Folder = None) -> None:
    """Site: make its keys, unless it has them. Only the public halves are handed over."""
    from fedspan.protocol.keys import ensure_site_keys

    check_name(name, "a site's")
    check_not_device(name)
    public = ensure_site_keys(folder or Path(name), name)
    print_blocks(f"Send {public} to the coordinator, and nothing else in there.")


@command.command()
def invite(study: Study) -> None:
    """Coordinator: write the invitation that each site needs. It holds the plan."""
    from fedspan.study.studyfile import StudyFile
    from fedspan.study.through_folder import prepare_folder

    read = StudyFile.read(study)
    read.invite(notify)
    prepare_folder(read, notify)
    steps = [f"Send {read.invitation_path} to each site. It holds no secret."]
    if not read.deployed.secure:
        steps.append(f"Put the public key that each sends back in {read.path.parent / read.keys}.")
    print_blocks(*steps, f"Fingerprint: {read.invitation().fingerprint}")


@command.command()
@grouped()
def review(
    member: Member,
    rules: options.Rules,
    out: Annotated[Path | None, typer.Option(help="Also write it as an HTML page.")] = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Site: see, offline, what the plan would take from its file. Exits 0 only if it would join."""
    from fedspan.report.export import write_page
    from fedspan.study.review_page import review_page, review_summary

    site = member.invited(rules)
    reviews = site.review()
    page = review_page(site, reviews)
    if out is not None:
        write_page(page, out, (), (), overwrite)
    if as_json:
        print_json(review_summary(site, reviews))
    else:
        print_blocks(
            page.title, *(line for text in (page.verdict, *page.lead) for line in ("", text))
        )
        for section in page.sections[:-1]:
            print_blocks("", section.heading, "-" * len(section.heading), *section.blocks)
        where = f"in {out}" if out else "written with --out review.html"
        print_blocks("", f"The appendix, which lists every step, is {where}.")
    if refused := [f"{n}: {found.refusals[0]}" for n, found in reviews.items() if found.refusals]:
        raise FedspanError("; ".join(refused))


@command.command()
@grouped()
def run(
    study: Study,
    job: Job,
    exchange: Exchange = None,
    once: Once = False,
    corrected: Annotated[
        bool,
        typer.Option(
            "--corrected", help="After a study has ended: redo what rests on a corrected file."
        ),
    ] = False,
) -> None:
    """Coordinator: wait for the sites, fit the plan's models, and write the report."""
    if exchange is not None and "://" not in exchange:
        exchange = str(Path(exchange).absolute())
    resume({"study": study, "exchange": exchange, "once": once, "corrected": corrected}, job)


@command.command()
@grouped()
def join(
    member: Member,
    rules: options.Rules,
    out: Annotated[
        Path | None, typer.Option(help="The folder to end with; by default FOLDER/run.")
    ] = None,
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

    if timeout is not None:
        check_number("--timeout", timeout, above=0)
    site = member.invited(rules)
    out = out or site.folder / "run"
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
    from fedspan.study.pages import log_entries

    if not ((home := folder or Path(name)) / SENT_LOG).exists():
        raise FedspanError(
            f"{home / SENT_LOG} is not there: the site has sent nothing, or has another --folder"
        )
    lines = list(read_sent(home))
    print_result(as_json, lines, *log_entries(lines))


def resume(arguments: dict[str, Any], job: Job) -> None:
    """Coordinate a study from wherever its folder stands."""
    from fedspan.study.coordinating import Coordination
    from fedspan.study.studyfile import StudyFile

    exchange, once = arguments.get("exchange"), arguments.get("once", False)
    with _pausing():
        study = StudyFile.read(Path(arguments["study"]))
        coordination = Coordination(study, job.out, notify, exchange, once)
        record = coordination.run(job.overwrite, arguments.get("corrected", False))
    print_study(record, job.out, job.as_json)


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
