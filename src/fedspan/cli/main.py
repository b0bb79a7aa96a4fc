"""The entry point: finds the commands, and turns known failures into one line."""

import io
import pkgutil
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import fedspan
from fedspan.cli import commands
from fedspan.cli.help import sections
from fedspan.cli.output import notify, show_warning
from fedspan.core import provenance
from fedspan.core.errors import FedspanError, SettingError


class _Command(TyperCommand):
    """A command whose help reads the same under every release of Typer."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse a second value for an option that takes one, as it would replace the first."""
        _, extra, typed = self.make_parser(ctx).parse_args(list(args))
        if any(provenance.without_password(text) != text for text in extra):  # it would be quoted
            raise SettingError("an address with a password can only follow --exchange")
        for option, times in Counter(typed).items():
            if times > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                advice = ": join the conditions with 'and'" if option.name == "where" else ""
                raise SettingError(f"{option.opts[0]} can be given only once{advice}")
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(typed for typed, _ in sections(self).get("Arguments", ()))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for heading, rows in sections(self).items():
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=22)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fedspan {fedspan.__version__}")
        raise typer.Exit


def _common(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Learn from data held at sites that differ and cannot pool it."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_common,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for module in pkgutil.iter_modules(commands.__path__):
        command = import_module(f"{commands.__name__}.{module.name}").command
        if isinstance(command, typer.Typer):
            for subcommand in command.registered_commands:
                subcommand.cls, subcommand.short_help = _Command, _summary(subcommand.callback)
            app.add_typer(command, name=module.name)
        else:
            app.command(module.name, cls=_Command, short_help=_summary(command))(command)
    return app


def _summary(command: object) -> str:
    """The first line of its docstring, which the list of commands would otherwise cut short."""
    return str(command.__doc__).partition("\n")[0]


@cache
def _command() -> Callable[..., object]:
    return typer.main.get_command(build_app())


def main(arguments: list[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Windows would write to a file or a pipe in a code page that lacks χ, and most names.
            encoding = None if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    command = provenance.command_line(sys.argv[1:] if arguments is None else arguments)
    with warnings.catch_warnings(), provenance.running(command):
        warnings.showwarning = show_warning
        try:
            _command()(arguments, prog_name="fedspan")
        except FedspanError as error:
            _fail(str(error))
        except OSError as error:
            _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        except MemoryError as error:
            _fail(f"out of memory: {error}")


def _fail(message: str) -> None:
    notify("error: " + " ".join(map(provenance.without_password, message.split(" "))))
    sys.exit(1)
