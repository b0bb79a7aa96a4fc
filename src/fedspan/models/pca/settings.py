"""The settings of `FederatedPCA`."""

from dataclasses import dataclass
from numbers import Integral

from fedspan.core.checks import check_integer, check_number
from fedspan.core.errors import SettingError
from fedspan.core.settings import number, one_of, setting, whole_number
from fedspan.estimators.projection import ProjectedSettings


@dataclass(eq=False, repr=False)
class PCASettings(ProjectedSettings):
    n_components: int | float | None = setting(
        None,
        "How many to keep: a count, a share of the variance to exceed, or None for all.",
        positional=True,
    )
    scale: bool = setting(False, "Divide each column by its pooled standard deviation first.")
    whiten: bool = setting(False, "Give the scores unit variance.")
    solver: str = setting(
        "auto",
        "covariance sums d × d matrices in one exchange, and krylov thin ones in about ten; auto "
        "picks the first for up to 1,000 columns. projected sends one d × k matrix a round.",
        one_of("auto", "covariance", "krylov", "projected"),
    )
    max_rounds: int = setting(1000, "The most rounds of an iterative solver.", whole_number())
    tol: float = setting(1e-8, "The residual at which it stops.", number(minimum=0))

    def _check_settings(self) -> None:
        super()._check_settings()
        self._check_solver(self.solver)
        if isinstance(self.n_components, Integral):
            check_integer("n_components", self.n_components)
        elif self.n_components is not None:
            check_number("n_components, as a share,", self.n_components, above=0, below=1)
            if self.solver == "projected":
                raise SettingError("the projected solver needs n_components as a count")
