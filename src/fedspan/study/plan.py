"""All that the sites of a study are asked to approve."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Self

from fedspan.core.branches import OPT_OUT
from fedspan.core.checks import check_choice, check_keys
from fedspan.core.errors import SettingError, listed
from fedspan.core.portable import NotAllowed, only_from
from fedspan.core.release import GRID_STEP, GROUPS, NO_FLOORS, Floors
from fedspan.core.runfolder import REPORT, UNFINISHED
from fedspan.core.storage import plain_json
from fedspan.core.studyfolder import INDEX
from fedspan.core.types import Json
from fedspan.data.cells import fold
from fedspan.disclosure.gate import Policy
from fedspan.estimators.registry import MODELS, register
from fedspan.protocol.secure.ring import MAX_SITES
from fedspan.study.analysis import Analysis
from fedspan.study.names import as_folder, check_name, check_not_device
from fedspan.study.shared_roles import share_roles

KEYS = ("analysis", "model", "data", "settings", "secure", "per_site")
MAX_ANALYSES = 200
MIN_SECURE_SITES = 3
#: To check the coordinator each site gets all sites' replies, so traffic grows as the square.
MAX_CHECKING_SITES = 50
#: The name of the one analysis of a plan that has `model`.
MAIN = "main"


@dataclass(frozen=True)
class Plan:
    """The analyses of a study, and what may leave the sites for them."""

    analyses: Sequence[Analysis]
    #: Whether its file has one `model`. The study's output is then that model's run folder.
    single: bool = False
    #: None if the study file leaves it to the number of sites, until `for_sites` settles it.
    secure: bool | None = None
    #: The groups of values that leave under a site's name even though the sums are secure.
    per_site: Sequence[str] = ()
    #: Whether sites check the coordinator, where sums are secure. No study file can turn that off.
    checked: bool = True
    #: Whether an earlier run has had the one grid of times on which a study may count exactly.
    has_grid: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Json]) -> Self:
        """From the keys of a study file. It runs no code from outside fedspan."""
        secure, groups = given.get("secure"), given.get("per_site", [])
        if "secure" in given and not isinstance(secure, bool):
            raise SettingError(f"secure must be true or false, not {secure!r}")
        if not isinstance(groups, list | tuple):
            raise SettingError(f"per_site must be a list, not {groups!r}")
        for group in groups:
            check_choice("an entry of per_site", group, GROUPS)
        single = "analysis" not in given
        entries = _entries(_as_list(given) if single else given)
        if not isinstance(defaults := given.get("data", {}), Mapping):
            raise SettingError(f"data must be a table, not {defaults!r}")
        if not isinstance(shared := defaults.get("roles", {}), Mapping):
            raise SettingError(f"roles must be a table, not {shared!r}")
        analyses = []
        for number, entry in enumerate(entries, start=1):
            with _naming(None if single else entry.get("name", number)):
                analyses.append(_analysis(entry, defaults))
        analyses = share_roles(shared, entries, analyses)
        names = [as_folder(analysis.name) for analysis in analyses]
        if twins := [a.name for a in analyses if names.count(as_folder(a.name)) > 1]:
            raise SettingError(f"two analyses are called {twins[-1]!r}: each names a folder")
        if insisting := [entry["name"] for entry in entries if entry.get("secure")]:
            if secure is False:
                raise SettingError(
                    f"analysis {insisting[0]!r} says `secure = true`, but the plan says false: "
                    "move `secure = false` into the analyses that need it"
                )
            secure = True
        return cls(analyses, single, secure, sorted(set(groups)))._checked()

    def for_sites(self, sites: Sequence[str]) -> Self:
        """The plan as these sites run it: secure from three sites on, unless it says otherwise."""
        plan = self
        if self.secure is None:
            secure = len(sites) >= MIN_SECURE_SITES and any(a.secure for a in self.analyses)
            plan = replace(self, secure=secure)._checked()
        plan.check_sites(sites)
        is_checked = plan.checked and bool(plan.secure) and len(sites) <= MAX_CHECKING_SITES
        return replace(plan, checked=is_checked)

    def with_former_defaults(self) -> Self:
        """What the plan meant in an invitation of an earlier release."""
        analyses = [replace(each, former_defaults=True) for each in self.analyses]
        return replace(self, analyses=analyses, secure=bool(self.secure), checked=False)

    def is_secure(self, analysis: Analysis) -> bool:
        """Whether this analysis's sums are masked, so that only their totals are seen."""
        return self.secure is not False and analysis.secure

    def is_checked(self, analysis: Analysis) -> bool:
        """Whether each site replays this analysis. Otherwise the coordinator is trusted for it."""
        # Another package's fit may rest on values by site, which other sites never see.
        is_foreign = ":" in analysis.model
        can_replay = not self.per_site if is_foreign else MODELS[analysis.model].replayed
        return self.checked and self.is_secure(analysis) and can_replay

    def policy(self, analysis: Analysis, floors: Floors = NO_FLOORS) -> Policy:
        """What a site with these floors lets out for this analysis."""
        with_curves = [each.name for each in self.analyses if each.settings.get("curves")]
        without_grid = with_curves if self.has_grid else with_curves[1:]
        barred = frozenset([GRID_STEP] if analysis.name in without_grid else [])
        return Policy(floors, self.is_secure(analysis), self.per_site, barred)

    def sums(self) -> dict[str, Json]:
        """What a study's record says of its sums. `plain` names the analyses that opted out."""
        plain = [each.name for each in self.analyses if self.secure and not each.secure]
        return {"secure": self.secure, "plain": plain, "per_site": list(self.per_site)}

    def to_json(self) -> Json:
        """What `parse` reads as this plan."""
        entries = [analysis.to_json() for analysis in self.analyses]
        keys: dict[str, Json] = {"analysis": entries}
        if self.single:
            keys = {key: entries[0][key] for key in ("model", "data", "settings")}
        if self.secure is not None:
            keys["secure"] = self.secure
        return keys | {"per_site": list(self.per_site)}

    def check(self, ignoring: Sequence[type[Exception]] = ()) -> None:
        """Raise for any mistake that shows without data, with the name of its analysis."""
        derived: dict[str, str] = {}
        for analysis in self.analyses:
            with _naming(None if self.single else analysis.name), suppress(*ignoring):
                secure = self.secure is not None and self.is_secure(analysis)
                if (
                    secure
                    and analysis.settings.get("participation", 1) != 1
                    and not analysis.scope.budget
                ):
                    raise SettingError(
                        "participation below 1 cannot be secure: sums over different sets of "
                        f"sites would show their difference. {OPT_OUT}"
                    )
                analysis.check(secure)
                _check_derived(analysis, derived)
        check_trimming(self.analyses)

    def check_sites(self, sites: Sequence[str]) -> None:
        if self.secure and len(sites) < MIN_SECURE_SITES:
            raise SettingError(
                f"secure sums need at least three sites, not {len(sites)}: of two, each could "
                "subtract its own term from the total and have the other's"
            )
        if self.secure and len(sites) > MAX_SITES:
            raise SettingError(
                f"secure sums take at most {MAX_SITES:,} sites, not {len(sites):,}: join sites, or "
                "say `secure = false`"
            )

    def _checked(self) -> Self:
        with only_from(()):
            # Code from outside fedspan is checked later, by a party that has allowed it.
            self.check(ignoring=[NotAllowed])
        return self


def _check_derived(analysis: Analysis, known: dict[str, str]) -> None:
    """Add its derived variables to the plan's. Sites compare analyses by their columns' names."""
    for name, text in analysis.derive.items():
        if (other := known.setdefault(fold(name), text)) != text:
            raise SettingError(
                f"it derives {name!r} as {text!r}, and another analysis as {other!r}: give each a "
                "name of its own"
            )


def check_trimming(analyses: Sequence[Analysis]) -> None:
    """Refuse weights that are capped in one analysis, and otherwise the same in another."""
    weights = {
        (own.settings.get("estimand", "ATE"), own.settings.get("trim")): own.name
        for own in analyses
        if own.settings.get("propensity") and own.settings.get("estimand") != "overlap"
    }
    if len(weights) > 1 and any(trim for _, trim in weights):
        raise SettingError(
            f"the analyses {listed(list(weights.values()))} differ in trim or estimand, so the "
            "difference of their sums could rest on the few people whose weights are capped: give "
            "them the same, or compare with the estimand overlap, which needs no trim"
        )


@contextmanager
def _naming(entry: str | int | None) -> Iterator[None]:
    """Put an analysis's name, or its number, before the message of an error."""
    try:
        yield
    except ValueError as error:
        if entry is None:
            raise
        raise SettingError(f"analysis {entry!r}: {error}") from None


def _as_list(given: Mapping[str, Json]) -> Mapping[str, Json]:
    """A file's one `model` as the [[analysis]] table that it stands for."""
    if "model" not in given:
        raise SettingError("it needs `model`, or [[analysis]] tables")
    entry = {"name": MAIN, "model": given["model"], "settings": given.get("settings", {})}
    return {"analysis": [entry]}


def _entries(given: Mapping[str, Json]) -> Sequence[Json]:
    if stray := [key for key in ("model", "settings") if key in given]:
        raise SettingError(f"beside [[analysis]] tables, `{stray[0]}` belongs in each of them")
    entries = given["analysis"]
    if not (isinstance(entries, list | tuple) and all(isinstance(e, Mapping) for e in entries)):
        raise SettingError("write each analysis under [[analysis]], with double brackets")
    if not 0 < len(entries) <= MAX_ANALYSES:
        raise SettingError(f"a plan holds 1 to {MAX_ANALYSES} analyses, not {len(entries):,}")
    return entries


def _analysis(entry: Mapping[str, Json], defaults: Mapping[str, Json]) -> Analysis:
    check_keys("a key", entry, ("name", "model", "data", "settings", "secure"))
    if missing := [key for key in ("name", "model") if key not in entry]:
        raise SettingError(f"it needs `{missing[0]}`")
    check_name(entry["name"], "its")
    if entry["name"].casefold() in (UNFINISHED, INDEX, REPORT):
        raise SettingError("a study's folder needs that name for itself")
    check_not_device(entry["name"])
    model, data = entry["model"], entry.get("data", {})
    shared, own = defaults.get("derive"), data.get("derive") if isinstance(data, Mapping) else None
    if isinstance(shared, Mapping) and isinstance(own, Mapping):
        data = {**data, "derive": {**shared, **own}}
    given = {
        "model": register(model) if isinstance(model, type) else model,
        "data": {**defaults, **data} if isinstance(data, Mapping) else data,
    }
    try:
        return Analysis(**plain_json({**entry, **given}))
    except TypeError as error:
        raise SettingError(f"a plan holds only text, numbers, lists and tables: {error}") from None
