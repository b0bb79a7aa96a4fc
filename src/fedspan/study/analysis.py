"""One entry of a plan, and the estimator, rows and scope that follow from it."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from fedspan.core.branches import NOT_SECURE, OPT_OUT
from fedspan.core.checks import check_choice, check_keys
from fedspan.core.errors import SettingError
from fedspan.core.folds import WithoutSites
from fedspan.core.portable import Factory, import_name
from fedspan.core.release import per_site
from fedspan.core.scope import Scope
from fedspan.core.types import Json
from fedspan.data.sites import OwnFiles, Sites
from fedspan.estimators import ESTIMATORS
from fedspan.estimators.base import RUNTIME_PARAMETERS, FederatedEstimator
from fedspan.estimators.registry import MODELS, estimator_class, register

_NOT_IN_A_PLAN = ("paths", "names", "mapping", "formula", "optional_roles")
DATA_KEYS = [each.name for each in fields(Sites) if each.name not in _NOT_IN_A_PLAN]
#: Stands for the files that only the sites hold.
_ANY_FILE = {"site": Path("site")}


@dataclass(frozen=True, eq=False)
class Analysis:
    """One entry of a plan, from which the coordinator and each site work out the rest."""

    name: str
    #: A listed model, or `module:Class` from another package.
    model: str
    #: The keywords of `Sites`.
    data: Mapping[str, Json] = field(default_factory=dict)
    settings: Mapping[str, Json] = field(default_factory=dict)
    #: False opts out of the plan's secure sums. `Plan.is_secure` says what holds.
    secure: bool = True
    #: Whether sites were invited to it under the defaults of an earlier release.
    former_defaults: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.model, str) or ":" not in self.model:
            check_choice("model", self.model, ESTIMATORS)
        for name in ("data", "settings"):
            if not isinstance(value := getattr(self, name), Mapping):
                raise SettingError(f"{name} must be a table, not {value!r}")
        if not isinstance(self.secure, bool):
            raise SettingError(f"secure must be true or false, not {self.secure!r}")
        check_keys("a [data] key", self.data, DATA_KEYS)
        if not isinstance(roles := self.data.get("roles", {}), Mapping):
            raise SettingError(f"roles must be a table, not {roles!r}")
        # A path would make each site read a file of the coordinator's choosing.
        if not isinstance(self.data.get("codebook"), Mapping | None):
            raise SettingError("a plan must hold its codebook's content")
        self.source()

    def to_json(self) -> Json:
        """Its entry in invitations and requests, which mentions `secure` only to opt out."""
        entry = asdict(self)
        del entry["former_defaults"]
        if self.secure:
            del entry["secure"]
        return entry

    def check(self, secure: bool) -> None:
        """Raise for any mistake that shows without data. It builds any code that is named."""
        scope, rows, estimator = self.scope, self.rows(), self.estimator()
        estimator._seed()
        if estimator.__sklearn_tags__().target_tags.required and not (rows.target or rows.roles):
            raise SettingError(f"{self.model} needs `target` in its data")
        if scope.budget and scope.budget.unit == "site" and not secure:
            raise SettingError(
                'privacy_unit = "site" needs secure sums, since sites share the noise'
            )
        if secure and WithoutSites in scope.parts:
            raise SettingError(NOT_SECURE)
        for step in scope.steps.values():
            if secure and (sent := per_site(step.sends)) and sent[1].required:
                raise SettingError(
                    f"{self.model} cannot work from secure sums: its step {step.id} needs "
                    f"{sent[0]!r} from each site by name. {OPT_OUT}"
                )

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self._kind).parameters

    def estimator(self, **runtime: Any) -> Any:
        """A new estimator with the plan's settings, and `runtime` ones such as its engine."""
        parameters = self.parameters
        known = [name for name in parameters if name not in RUNTIME_PARAMETERS]
        check_keys("a [settings] key", self.settings, known)
        for name in known:
            if parameters[name].default is inspect.Parameter.empty and name not in self.settings:
                raise SettingError(f"[settings] needs `{name}`")
        self._kind._check_booleans(self.settings)
        settings = {
            **(self._kind._former_defaults if self.former_defaults else {}),
            **self.settings,
        }
        return self._kind(**{k: _setting(value) for k, value in settings.items()}, **runtime)

    @cached_property
    def scope(self) -> Scope:
        scope: Scope = self.estimator()._scope_for(self.source())
        return scope

    @property
    def derive(self) -> dict[str, str]:
        """The derived variables of its data, and the parts of its formulas that are such."""
        own = {name: text for each in self.scope.formulas for name, text in each.derived.items()}
        return {**(self.data.get("derive") or {}), **own}

    def source(self, files: Mapping[str, Path] = _ANY_FILE, **own: Any) -> Sites:
        """What `fit` is given. `own` holds a site's options for reading its file."""
        model = MODELS.get(self.model)
        data = {**(model.data if model else {}), **self.data, **own}
        if data.get("codebook") is None:
            data.pop("mapping", None)
        try:
            return OwnFiles(list(files.values()), names=list(files), **data)
        except (TypeError, AttributeError):
            raise SettingError("[data] must give columns by name") from None

    def rows(self, files: Mapping[str, Path] = _ANY_FILE, **own: Any) -> Any:
        """The source that the model makes of these files, such as their complete rows only."""
        return self.estimator()._source(self.source(files, **own))

    @cached_property
    def _kind(self) -> Any:
        if self.model in ESTIMATORS:
            return estimator_class(self.model)
        kind = import_name(self.model)
        if not (isinstance(kind, type) and issubclass(kind, FederatedEstimator)):
            raise SettingError(f"{self.model!r} is not a subclass of fedspan.CustomAnalysis")
        if self.model not in MODELS and register(kind) != self.model:
            raise SettingError(f"name the model where it is defined, as {register(kind)!r}")
        return kind


def differences(asked: Json, approved: Analysis) -> Sequence[str]:
    """The keys in which a request's entry departs from the site's own."""
    own, found = approved.to_json(), []
    for key, value in own.items():
        other = asked.get(key) if isinstance(asked, dict) else None
        if isinstance(value, Mapping) and isinstance(other, Mapping):
            found += [k for k in sorted({*value, *other}) if value.get(k) != other.get(k)]
        elif value != other:
            found.append(key)
    return found


def _setting(value: Any) -> Any:
    """A table with the key `factory` names the user's code."""
    if not (isinstance(value, dict) and "factory" in value):
        return value
    check_keys("a factory's key", value, ["factory", "arguments"])
    return Factory(str(value["factory"]), value.get("arguments", {}))
