"""The base of an analysis from another package."""

import sys
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields, is_dataclass
from os import PathLike
from typing import Any, ClassVar, Self

from numpy.typing import ArrayLike

from fedspan.core.engine import Engine
from fedspan.core.federation import Federation
from fedspan.core.loop import Result
from fedspan.core.messages import as_arrays
from fedspan.core.runfolder import RunRecord
from fedspan.core.scope import Scope
from fedspan.core.sitedata import Source
from fedspan.data.agreement import TABLE_PARTS, agree_schema
from fedspan.data.encoding import Encoder
from fedspan.data.schema import Kind
from fedspan.data.sites import Sites
from fedspan.estimators import inputs
from fedspan.estimators.base import FederatedEstimator, Trained


@dataclass(eq=False, repr=False)
class CustomAnalysis(FederatedEstimator):
    """The base of an analysis of your own: a dataclass of its settings, with a method `compute`.

    A plan names it as `model = "module:Class"`. Sites then run the steps of the dataclasses in
    its module, and hold each of their fields that has a setting's name to the plan's value.

    A subclass may set `target`, `roles` and `max_exchanges`. `fedspan.load` opens its runs only
    once the class has been used in the same process.

    Attributes:
        result_: The arrays that `compute` returned.
        columns_: The names of the columns of "X".

    Examples:
        >>> from dataclasses import dataclass
        >>> @dataclass
        ... class RowCount(fedspan.CustomAnalysis):
        ...     def compute(self, federation):
        ...         return {"rows": federation.n_rows}
        >>> RowCount().fit(np.eye(3), sites=["a", "a", "b"]).result_
        {'rows': array(3)}
    """

    _: KW_ONLY
    engine: str | Engine = "local"
    random_state: Any = 0
    checkpoint: str | PathLike[str] | None = None
    progress: bool = False

    #: "number" or "category" for an analysis that needs a target, which steps find as "y".
    target: ClassVar[Kind | None] = None
    #: The roles of a `Sites` that its steps read, such as "weight". Others are refused.
    roles: ClassVar[tuple[str, ...]] = ()
    #: The most exchanges that a site answers for it.
    max_exchanges: ClassVar[int] = 1_000

    def compute(self, federation: Federation) -> Mapping[str, ArrayLike]:
        """The result. Steps find the complete rows in "X", as numbers and level indicators."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any = None, sites: Any = None) -> Self:
        others = {"y": y, **dict.fromkeys(self.roles)}
        return self._fit(inputs.table_source(X, sites, others, complete=True))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = self.target is not None
        return tags

    def _source(self, files: Sites) -> Source:
        return inputs.table_source(files, None, dict.fromkeys(self.roles), complete=True)

    def _scope(self) -> Scope:
        module, settings = type(self).__module__, self._settings()
        own = {
            part: {f.name: getattr(self, f.name) for f in fields(part) if f.name in settings}
            for part in vars(sys.modules[module]).values()
            if isinstance(part, type) and is_dataclass(part) and part.__module__ == module
            if not issubclass(part, FederatedEstimator)
        }
        return Scope({**TABLE_PARTS, **own}, self.max_exchanges, target_kind=self.target)

    def _train(self, federation: Federation) -> Trained:
        schema = agree_schema(federation, self.target)
        encoder = Encoder(schema, intercept=False, center=False, scale=False)
        federation.prepare(encoder)
        shared = as_arrays(self.compute(federation))
        return Trained({"columns": encoder.feature_names}, shared, Result({}, [], True, "computed"))

    def _expose(self, record: RunRecord) -> None:
        self.result_, self.columns_ = record.shared, record.facts["columns"]
