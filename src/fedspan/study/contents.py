"""A plan's list of tables and figures. It only arranges results, so no site is asked about it."""

from collections.abc import Collection, Mapping
from pathlib import Path

from fedspan.core.checks import check_choice, check_keys
from fedspan.core.errors import SettingError
from fedspan.core.tomlfile import read_toml
from fedspan.core.types import Json

KEYS = ("title", "table", "figure")


def parse_contents(given: Mapping[str, Json], analyses: Collection[str]) -> dict[str, Json]:
    """The keys of a study file that list its paper, once checked."""
    if not isinstance(given.get("title", ""), str):
        raise SettingError(f"title must be text, not {given['title']!r}")
    for kind in ("table", "figure"):
        entries = given.get(kind, [])
        if not (isinstance(entries, list | tuple) and all(isinstance(e, Mapping) for e in entries)):
            raise SettingError(f"write each {kind} under [[{kind}]], with double brackets")
        for number, entry in enumerate(entries, 1):
            try:
                _check_entry(entry, analyses)
            except SettingError as error:
                raise SettingError(f"{kind} {number}: {error}") from None
    return {key: given[key] for key in KEYS if key in given}


def read_contents(path: Path, analyses: Collection[str]) -> dict[str, Json]:
    """The list in a file, which may be a whole plan or hold nothing else."""
    given = read_toml(path, "a study file")
    try:
        if not given.keys() & {"analysis", "model"}:
            check_keys("a key", given, KEYS)
        return parse_contents(given, analyses)
    except SettingError as error:
        raise SettingError(f"{path}: {error}") from None


def _check_entry(entry: Mapping[str, Json], analyses: Collection[str]) -> None:
    check_keys("a key", entry, ("title", "analyses", "terms", "show"))
    for key, value in entry.items():
        if key in ("title", "show"):
            if not isinstance(value, str):
                raise SettingError(f"{key} must be text, not {value!r}")
        elif not (isinstance(value, list | tuple) and all(isinstance(n, str) for n in value)):
            raise SettingError(f"{key} must be a list of names, not {value!r}")
    if not entry.get("analyses"):
        raise SettingError("it needs `analyses`")
    for name in entry["analyses"]:
        check_choice("an entry of analyses", name, analyses)
    if entry.get("terms") and entry.get("show"):
        raise SettingError("`terms` chooses among the models' estimates, so it takes no `show`")
