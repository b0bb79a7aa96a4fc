"""What a run of principal components stores."""

from dataclasses import dataclass

from fedspan.core.types import Array
from fedspan.data.schema import Schema
from fedspan.estimators.results import Fitted


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedPCA(Fitted):
    schema: Schema
    solver: str
    components: Array
    #: Of the components, and then of those left out, as far as the solver found them.
    variances: Array
    total_variance: Array
    #: Whether X had column names.
    named: bool = False

    @property
    def shares(self) -> Array:
        return self.variances / (float(self.total_variance) or 1.0)
