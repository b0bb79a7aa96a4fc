"""A first plan for some files. It is rehearsed on them, so it runs as it is."""

import json
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedspan.core.errors import DataError, FedspanError, listed
from fedspan.core.release import Floors
from fedspan.core.types import Json
from fedspan.data import cautions, cells
from fedspan.data.columns import find_column
from fedspan.data.sites import Sites
from fedspan.data.tables import ROW_LABELS, read_table
from fedspan.study.plan import Plan
from fedspan.study.rehearsal import rehearse

MAX_COLUMNS = 100
#: The time of a secure rehearsal grows with the square of the sites.
MAX_SITES = 100
#: A regression loses every row with a gap, so the draft's leaves out a column with a larger share.
MAX_GAPS = 0.1
MAX_LEVELS = 10

_EXAMPLE = """
# A regression, to complete. FederatedCox and FederatedMixed take a formula too.
# [[analysis]]
# name = "regression"
# model = "FederatedGLM"
# settings = {formula = "outcome ~ exposure + age", family = "binomial"}"""


def draft_plan(
    files: Sequence[Path],
    site: str | None,
    target: str | None,
    floors: Floors,
    reading: Mapping[str, Any],
) -> str:
    """Commented TOML for a descriptive table and, given a `target`, a regression."""
    header = list(read_table(files[0], Sites(files, **reading).dialect).cells.columns)
    site, target = (name and find_column(header, name, str(files[0])) for name in (site, target))
    columns = [name for name in header if name not in (site, target, *ROW_LABELS)]
    with warnings.catch_warnings(action="ignore"):
        sites = Sites(files, site=site, features=[], **reading).load().names
        if len(sites) > MAX_SITES:
            raise DataError(
                f"a draft takes up to {MAX_SITES} sites, not {len(sites):,}: write the plan by "
                "hand, or use a model's own command, such as `fedspan describe`"
            )
        data = {**reading, **({"site": site} if site else {})}
        trial = _Trial(files, data, floors)
        family = _family(trial, target) if target else None
        groups = {"target": target} if family == "binomial" else {}
        summary, left_out = trial.fit_what_passes("FederatedSummary", columns[:MAX_COLUMNS], groups)
        features = [name for name in columns[:MAX_COLUMNS] if name not in left_out]
        found = {field["name"]: field for field in summary.codebook_["fields"]}
        fields = {name: found[find_column(found, name, "the data")] for name in features}
        rows = Sites(files, features=features, **data).load().columns["X"]
        left_out |= dict.fromkeys(cautions.id_columns(rows), "it looks like an id")
        features = [name for name in features if name not in left_out]
        few_gaps = [n for n in features if cells.is_missing(rows[n]).mean() <= MAX_GAPS]
        terms = [n for n in few_gaps if len(fields[n].get("categories", ())) <= MAX_LEVELS]
        regression = _regression(trial, target, family, terms) if target and family else [_EXAMPLE]
    if not features:
        raise DataError(f"{files[0]} has no column to describe but ids")
    lines = [
        "# A plan of analyses, drafted by `fedspan study --init`.",
        "",
        "# From three sites on the sums are secure: the coordinator learns only their totals.",
        "",
        "# For real sites: their names, and the folder through which messages go.",
        f"# sites = {_toml(sorted(sites))}",
        '# folder = "exchange"',
        "",
        "# What all analyses share.",
        "[data]",
        *_entries(data),
        '# where = "age >= 18"         # a filter on rows',
        '# categorical = ["stage"]     # numbers that are really labels',
        '# codebook = "codebook.json"  # labels, units, ranges and missing values',
        "",
        "[[analysis]]",
        *_entries({"name": "table1", "model": "FederatedSummary"}),
        *_entries(groups, "data."),
        "data.features = [",
        *(f"    {_toml(name)},  # {_one_line(_contents(fields[name]))}" for name in features),
        "]",
        *_reasons(left_out),
    ]
    if len(columns) > MAX_COLUMNS:
        lines.append(f"# Left out all but the first {MAX_COLUMNS} columns.")
    return "\n".join([*lines, *regression]) + "\n"


@dataclass(frozen=True)
class _Trial:
    """Rehearses one analysis at a time on the files."""

    files: Sequence[Path]
    data: Json
    floors: Floors

    def fit(self, model: str, data: Json, settings: Json = None) -> Any:
        given = {"model": model, "data": self.data | data, "settings": settings or {}}
        plan = Plan.parse(given)
        fitting = rehearse(plan, self.files, "local", self.floors, (), {}, progress=False)
        if fitting.lone_error:
            raise fitting.lone_error
        return next(iter(fitting.fitted.values()))

    def fit_what_passes(
        self, model: str, columns: Sequence[str], data: Json, settings: Json = None
    ) -> tuple[Any, dict[str, str]]:
        """The fit to the columns that the sites answer for, and why they refuse the others."""
        kept, left_out = list(columns), dict[str, str]()
        while True:
            try:
                return self.fit(model, {"features": kept, **data}, settings), left_out
            except FedspanError as error:
                named = [name for name in kept if f"column {name!r}" in str(error)]
                if not named or len(kept) == 1:
                    raise
                kept.remove(named[0])
                left_out[named[0]] = str(error)


def _family(trial: _Trial, target: str) -> str:
    (field,) = trial.fit("FederatedSummary", {"features": [target]}).codebook_["fields"]
    if field["type"] == "boolean" or len(field.get("categories", ())) == 2:
        return "binomial"
    # The order of the classes is not known, so the user turns this into "ordinal".
    return "multinomial" if "categories" in field else "gaussian"


def _regression(trial: _Trial, target: str, family: str, terms: list[str]) -> list[str]:
    data, settings = {"target": target}, {"family": family}

    def entry(features: list[str]) -> list[str]:
        return [
            "[[analysis]]",
            *_entries({"name": "regression", "model": "FederatedGLM"}),
            *_entries(data | {"features": features}, "data."),
            *_entries(settings, "settings."),
        ]

    try:
        _, left_out = trial.fit_what_passes("FederatedGLM", terms, data, settings)
    except FedspanError as error:
        lines = entry(terms)
        return ["", _comment(f"This does not run yet: {error}"), *(f"# {line}" for line in lines)]
    note = f"On columns with at most {MAX_GAPS:.0%} missing and {MAX_LEVELS} levels. Choose others."
    kept = [name for name in terms if name not in left_out]
    return ["", _comment(note), *entry(kept), *_reasons(left_out)]


def _reasons(left_out: Mapping[str, str]) -> list[str]:
    return [_comment(f"Left out {name!r}: {why}") for name, why in left_out.items()]


def _contents(field: Json) -> str:
    levels = [c["label"] if isinstance(c, dict) else c for c in field.get("categories", ())]
    kind = listed(levels, 5) if levels else field["type"].replace("boolean", "yes or no")
    return ". ".join(filter(None, [kind, field.get("description")]))


def _entries(table: Mapping[str, Json], prefix: str = "") -> list[str]:
    return [f"{prefix}{key} = {_toml(value)}" for key, value in table.items()]


def _toml(value: Json) -> str:
    """JSON's text, booleans and lists are TOML's too, once the delete character is escaped."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _comment(text: str) -> str:
    return textwrap.fill(_one_line(text), 100, initial_indent="# ", subsequent_indent="#   ")
