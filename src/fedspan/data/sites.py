"""Tables on disk, described so that each site or worker can read its own."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError, SettingError
from fedspan.core.sitedata import SiteData, Source
from fedspan.core.types import Array
from fedspan.data import cautions, cells, coded
from fedspan.data.codebook.files import read_codebook, read_document
from fedspan.data.codebook.model import Codebook
from fedspan.data.columns import find_column, find_columns, match_column
from fedspan.data.derive import Derived
from fedspan.data.expressions import COMPARE, Expression, alterations
from fedspan.data.formula import Formula
from fedspan.data.grouping import check_not_empty, group_table
from fedspan.data.intake import Intake
from fedspan.data.selection import Selection, check_filter
from fedspan.data.tables import ROW_LABELS, Dialect, Table, read_table, table_name
from fedspan.data.tables.marks import AmbiguousNumbers, resolve_decimal_marks
from fedspan.data.where import columns_of, parse_where

FilePath = str | PathLike[str]


@dataclass(frozen=True)
class Sites:
    """Files of rows, and the part that each column plays. Pass it to `fit` in place of X.

    Args:
        paths: One file or several.
        site: The column that names each row's site. Without it each file is a site.
        target: The column to predict.
        features: The columns to use; by default all that play no other part, and share no column
            with a derived outcome.
        drop: Columns to leave out.
        categorical: Columns to treat as categories even if they hold numbers.
        roles: Further columns by the part they play, such as `{"weight": "w"}`.
        complete: Drop rows with a missing feature.
        names: Without `site`, each file's site name; by default the file's own name.
        encoding: The encoding of text that is not Unicode, such as "cp1250".
        separator: What separates cells: a character, "tab" or "space".
        decimal: The decimal mark, "." or ",", of columns that do not show theirs.
        date_format: "dmy", "mdy" or a pattern such as "%d%m%Y", for dates that do not show theirs.
        codebook: A Frictionless Table Schema or REDCap data dictionary, as a file or as its
            content, which it becomes. Columns are named, and rows tested, in its terms.
        mapping: How these files write the codebook's columns, as a file or as its content.
        where: The condition that a row must meet, such as "age >= 18".
        derive: New columns by name, such as `{"years": "days / 365.25"}`. Each may use those before
            it, and may stand wherever a column does.
        formula: Set by a model's fit, so that a gap costs a row only where it leaves a term with
            no value.
        optional_roles: Set by a model's fit: the roles in which a missing value costs no row.

    Examples:
        >>> pd.DataFrame({"x": [1, 2], "y": [3, 5]}).to_csv("north.csv", index=False)
        >>> pd.DataFrame({"x": [4, 6], "y": [9, 13]}).to_csv("south.csv", index=False)
        >>> files = fedspan.Sites(["north.csv", "south.csv"], target="y")
        >>> fedspan.FederatedGLM().fit(files).coef_.round(3)
        array([2.])
    """

    paths: FilePath | Sequence[FilePath]
    site: str | None = None
    target: str | None = None
    features: Sequence[str] | None = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    roles: Mapping[str, str] = field(default_factory=dict)
    complete: bool = False
    names: Sequence[str] | None = None
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    codebook: Any = None
    mapping: Any = None
    where: str | None = None
    derive: Mapping[str, str] | None = None
    formula: Formula | None = field(default=None, repr=False)
    optional_roles: tuple[str, ...] = field(default=(), repr=False)

    #: Whether it holds the files of all sites, so that a guess can be checked against them.
    _is_whole: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name in ("paths", "features", "drop", "categorical", "names"):
            if (value := getattr(self, name)) is not None:
                items = [value] if isinstance(value, str | PathLike) else value
                object.__setattr__(self, name, tuple(map(fspath, items)))
        if self.codebook is not None:
            object.__setattr__(self, "codebook", read_codebook(self.codebook))
        if self.mapping is not None:
            object.__setattr__(self, "mapping", read_document(self.mapping, "mapping"))
        _ = self.dialect, self._intake()
        if not isinstance(self.complete, bool | np.bool_):
            raise SettingError(f"complete must be true or false, not {self.complete!r}")
        if self._is_whole and self.site is not None and self.names is not None:
            raise SettingError(
                "give the column that names the sites, or a name for each file, not both"
            )
        if not self.files:
            raise SettingError("give at least one data file")
        if len({file.resolve() for file in self.files}) < len(self.files):
            raise SettingError("the same data file is given twice")
        if self.target is not None and self.target in (self.site, *(self.features or ())):
            raise SettingError(f"the target {self.target!r} cannot also be the site or a feature")

    @property
    def files(self) -> list[Path]:
        assert isinstance(self.paths, tuple)
        return [Path(path) for path in self.paths]

    @property
    def dialect(self) -> Dialect:
        return Dialect(self.encoding, self.separator, self.decimal, self.date_format)

    @property
    def named_by_folder(self) -> bool:
        """Whether the files are sites that share a name, like north/data.csv and south/data.csv."""
        unnamed = self.site is None and self.names is None
        return unnamed and len(set(map(table_name, self.files))) < len(self.files)

    @property
    def site_names(self) -> list[str]:
        """The site that each file stands for, when there is no site column."""
        if self.names is not None:
            names = list(map(cells.identifier, self.names))
        else:
            names = list(map(_folder_name if self.named_by_folder else table_name, self.files))
        if not len(set(names) - {""}) == len(names) == len(self.files):
            raise SettingError("each file needs its own site name: rename them, or give --site")
        return names

    @property
    def file_sites(self) -> Sequence[str | None]:
        """The site that each file stands for, or None for each when a column names the sites."""
        return self.site_names if self.site is None else [None] * len(self.files)

    def site_files(self) -> dict[str, Path]:
        """Each site's own file; empty when a column names the sites."""
        return {} if self.site is not None else dict(zip(self.site_names, self.files, strict=True))

    def with_files(self, files: Mapping[str, Path]) -> "Sites":
        """The same columns, read from these files, by site name. Other sites read their own."""
        given: dict[str, Any] = {f.name: getattr(self, f.name) for f in fields(self) if f.init}
        given |= {"paths": list(files.values()), "names": list(files)}
        return OwnFiles(**given)

    def load(self) -> SiteData:
        files, parts, lines, altered = self.files, [], [], []
        intake = self._intake()
        unseen = [name for name in self.drop if name not in intake.derived]
        for file, site in zip(files, self.file_sites, strict=True):
            # One file's text at a time is held.
            table = intake.take(read_table(file, self.dialect), site, self.site, self._uses)
            unseen = [name for name in unseen if match_column(table.cells.columns, name) is None]
            if unseen and file == files[-1]:
                find_column(table.cells.columns, unseen[0], str(file))
            parts.append(self._select(table, intake.text_columns))
            lines.append(table.lines)
            altered.append(self._altered(table, intake))
            del table
        tally = intake.tally(self.site)
        if self._is_whole:
            check_filter(tally)
        resolve_decimal_marks(
            [p.frame for p in parts], [p.ambiguous for p in parts], guess=self._is_whole
        )
        _share_codes(parts)
        features = _concatenate([part.frame[part.features] for part in parts], files)
        others = {
            role: coded.joined([p.frame[p.roles[role]] for p in parts]).rename(name)
            for role, name in self._named_roles.items()
        }
        for name in (*self.categorical, *intake.text_columns):
            if (column := match_column(features.columns, name)) is not None:
                features[column] = _as_category(features[column])
            elif self.target is not None and match_column([self.target], name):
                others["y"] = _as_category(others["y"])
        file_of_row = np.repeat(np.arange(len(files)), [len(numbers) for numbers in lines])
        if self.site is None:
            sites = pd.Series(pd.Categorical.from_codes(file_of_row, self.site_names))
        else:
            sites = others.pop("site")
        cautions.warn_of_features(features)
        data = group_table(
            features,
            sites,
            others,
            self.complete,
            intake.unselected(),
            formula=self.formula,
            optional=self.optional_roles,
            files=pd.Categorical.from_codes(file_of_row, [str(file) for file in files]),
            lines=np.concatenate(lines),
            filter_tally={name: counts for name, counts in tally.items() if counts},
            altered={step: np.concatenate([own[step] for own in altered]) for step in altered[0]},
        )
        if self._is_whole:
            check_not_empty(data)
        cautions.warn_of_site_names(data.names)
        return data

    def _altered(self, table: Table, intake: Intake) -> dict[Expression, Array]:
        fields = intake.codebook.fields.items()
        selection = Selection(table, {n: f.codes for n, f in fields if f.kind == "category"})
        steps = (step for own in self.derived.expressions.values() for step in alterations(own))
        return {step: COMPARE["!="](*map(selection.values, step[1:])) == 1 for step in steps}

    def _intake(self) -> Intake:
        return Intake(self.codebook, self.mapping, self.where, self.derive)

    @cached_property
    def derived(self) -> Derived:
        """The derived variables that these rows use. A plan's others are for other analyses."""
        whole, clauses = Derived(self.derive), parse_where(self.where) if self.where else {}
        tested = [name for clause in clauses.values() for name in columns_of(clause)]
        needed = whole.needed(lambda name: self._uses(name) or bool(match_column(tested, name)))
        return Derived({name: whole.texts[name] for name in needed})

    @cached_property
    def _of_outcome(self) -> set[str]:
        """The columns and derived variables that carry some of the outcome or its times."""
        derived, roles = Derived(self.derive), self._named_roles

        def sources(*names: str) -> set[str]:
            return {cells.fold(source) for name in names for source in derived.sources(name)}

        read = sources(*(roles[role] for role in ("y", "time", "start") if role in roles))
        return read | {cells.fold(name) for name in derived.texts if sources(name) & read}

    @property
    def _named_roles(self) -> dict[str, str]:
        roles = {"site": self.site, "y": self.target, **self.roles}
        return {role: name for role, name in roles.items() if name is not None}

    def _uses(self, column: str) -> bool:
        if match_column(self._named_roles.values(), column) is not None:
            return True
        if self.features is None:
            listed = not (self.derive and cells.fold(column) in self._of_outcome)
        else:
            listed = match_column(self.features, column) is not None
        return listed and match_column(self.drop, column) is None

    def _select(self, table: Table, texts: Sequence[str]) -> "_Part":
        def find(name: str) -> str:
            return find_column(table.cells.columns, name, str(table.path))

        if table.cells.empty and self._is_whole:
            raise DataError(f"{table.path} has no rows")
        roles = {role: find(name) for role, name in self._named_roles.items()}
        if "y" in roles and roles["y"] == roles.get("site"):
            raise SettingError(f"the target {self.target!r} cannot also be the site")
        columns = table.cells.columns.tolist()
        left_out = {match_column(columns, name) for name in self.drop}
        if self.features is None:
            left_out |= {*roles.values(), *ROW_LABELS}
            if self.derive:
                left_out |= {name for name in columns if not self._uses(name)}
        else:
            columns = find_columns(columns, self.features, str(table.path))
        features = [name for name in dict.fromkeys(columns) if name not in left_out]
        if roles.get("y") in features:
            raise SettingError(f"the target {self.target!r} cannot also be a feature")
        ids = [roles[role] for role in ("site", "cluster") if role in roles]
        unused = [name for name in self.derive or () if name not in self.derived]
        levels = [find(name) for name in self.categorical if not match_column(unused, name)]
        levels += [name for name in texts if name in features or name == roles.get("y")]
        for name in (*ids, *levels):
            cautions.warn_of_rounded_ids(table.cells[name])
        frame, ambiguous = table.convert(ids, {*features, *roles.values()}, levels)
        codes = [n for n in frame.select_dtypes("category") if table.cells[n].dtype != "category"]
        return _Part(frame, ambiguous, codes, features, roles)


@dataclass(frozen=True)
class _Part:
    """The columns of one file that are used, and the role of each."""

    frame: pd.DataFrame
    ambiguous: dict[str, AmbiguousNumbers]
    #: The columns that the reader found to hold codes.
    coded: list[str]
    features: list[str]
    roles: dict[str, str]


class OwnFiles(Sites):
    """Only some sites' files. What is ambiguous is refused, as other sites may guess otherwise."""

    _is_whole = False


def site_of_file(file: Path, known: Collection[str], named_by_folder: bool) -> str:
    """The site that a further file stands for, by the rule that named the `known` sites."""
    name, folder = cells.identifiers([table_name(file), _folder_name(file)], known)
    return folder if named_by_folder and name not in known else name


def _folder_name(file: Path) -> str:
    return cells.identifier(file.resolve().parent.name)


def _concatenate(frames: list[pd.DataFrame], files: list[Path]) -> pd.DataFrame:
    """Stack the files' columns by name, as the first file spells and orders them."""
    if len(frames) == 1:
        return frames[0]
    first = frames[0].columns
    aligned = []
    for frame, file in zip(frames, files, strict=True):
        if frame.columns.equals(first):
            aligned.append(frame)
            continue
        found = find_columns(frame.columns, first, str(file))
        if extra := frame.columns.difference(found, sort=False).tolist():
            raise DataError(
                f"{file} has a column {extra[0]!r} that {files[0]} lacks: "
                "name the columns to use with --features"
            )
        aligned.append(frame[found].set_axis(first, axis=1))
    stacked = pd.concat(aligned, ignore_index=True)
    for name in {name for frame in aligned for name in frame.select_dtypes("category")}:
        stacked[name] = coded.joined([frame[name] for frame in aligned])
    return stacked


def _share_codes(parts: list[_Part]) -> None:
    """Make a column that holds codes in one file a category with the same levels in all."""
    for name in {name for part in parts for name in part.coded}:
        found = [(p.frame, own) for p in parts if (own := match_column(p.frame, name)) is not None]
        found = [(frame, own) for frame, own in found if not cells.is_coded(frame[own])]
        codes = {code for f, own in found if f[own].dtype == "category" for code in f[own].unique()}
        columns = [_as_category(frame[own], codes) for frame, own in found]
        levels = sorted({level for column in columns for level in column.cat.categories})
        for (frame, own), column in zip(found, columns, strict=True):
            frame[own] = column.cat.set_categories(levels)


def _as_category(column: pd.Series, codes: Collection[str] = ()) -> pd.Series:
    if cells.is_coded(column):
        return column.cat.as_ordered()
    return pd.Series(pd.Categorical.from_codes(*cells.labels(column, codes)), name=column.name)


def codebook_of(source: Source) -> Codebook | None:
    """The codebook of a fit's data. Only a `Sites` can have one."""
    if isinstance(source, Sites) and source.codebook is not None:
        return Codebook.from_json(source.codebook)
    return None
