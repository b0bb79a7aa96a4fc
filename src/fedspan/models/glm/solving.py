"""Which solver fits a GLM: Newton's method or FedSplit, with or without a penalty."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedspan.algorithms.convex import ElasticNet
from fedspan.core.errors import DataError, SettingError
from fedspan.core.federation import Federation
from fedspan.core.scope import Parts
from fedspan.estimators.validation import LEAVE_SITE_OUT
from fedspan.models.glm import fedsplit
from fedspan.models.glm.model import GLM
from fedspan.models.glm.negbin_newton import NegativeBinomialNewton
from fedspan.models.glm.settings import GLMSettings
from fedspan.models.glm.statistics import Conclusion, glm_statistics
from fedspan.regression.conditioning import conditioned
from fedspan.regression.formulas import measured
from fedspan.regression.inference import inference
from fedspan.regression.model import Model
from fedspan.regression.newton import Newton, Solution
from fedspan.regression.reader import RowReader
from fedspan.regression.start import Problem, begin

#: Beyond this many coefficients no d × d matrix is formed, unless Newton is asked for.
MAX_DENSE_WIDTH = 2_000
MAX_NEWTON_WIDTH = 10_000
#: The defaults for a wider model. Without whitening, the gradient overstates the error.
WIDE_TOLERANCE, WIDE_ROUNDS = 1e-5, 5_000


@dataclass(frozen=True)
class Solver:
    """How `model` is fitted under these settings."""

    settings: GLMSettings
    model: Model

    def check(self) -> None:
        """Raise for settings that do not go together."""
        settings, model = self.settings, self.model
        if settings.l1_ratio and not settings.alpha:
            raise SettingError(
                "l1_ratio chooses the kind of penalty: set alpha above 0 to have one"
            )
        if settings.alpha and self._needs_matrices:
            raise SettingError(f"{self._needs_matrices} cannot be combined with a penalty (alpha)")
        if settings.solver == "fedsplit" and self._needs_newton:
            raise SettingError(f"{self._needs_newton} needs the solver newton, not fedsplit")
        if settings.site_effects and not (isinstance(model, GLM) and model.has_usual_link):
            raise SettingError(
                "site_effects needs a family under its usual link, where a site can solve for its "
                "one intercept: make the site's column a term instead"
            )
        if settings.site_effects and settings.validate == LEAVE_SITE_OUT:
            raise SettingError(
                "leave-site-out cannot be combined with site_effects: a new site has none"
            )

    def parts(self) -> Parts:
        """What its requests may hold; see `Scope`."""
        model = self.model
        parts: dict[type, dict[str, Any]] = {}
        if isinstance(model, GLM) and (model.family == "gamma" or model.with_site_baselines()):
            parts[Conclusion] = {}
        if isinstance(model, GLM) and self.may_split:
            return {**parts, **fedsplit.fedsplit_parts(model)}
        return parts

    @property
    def may_split(self) -> bool:
        return self.settings.solver != "newton" and not self._needs_newton

    def begin(self, federation: Federation, reader: RowReader, errors: str) -> Problem:
        settings, width = self.settings, len(reader.start)
        if width == 0:
            raise DataError("there is no column to fit a coefficient for")
        if settings.alpha and errors != "classical":
            raise SettingError(
                f"{self._chose_errors} chooses the standard errors, and a fit with a penalty "
                "(alpha) has none"
            )
        if self._is_wide(reader) or reader.model.site_parameters:
            # Their first sums do not show the columns' moments.
            reader = replace(reader, encoder=measured(federation, reader.encoder))
        if self._is_wide(reader):
            self._check_wide(width, federation.n_rows, errors)
            return fedsplit.begin_wide(federation, reader)
        problem = begin(federation, reader, errors)
        problem = problem if settings.alpha else conditioned(problem)
        if not len(problem.first["score"]):
            raise DataError("every column is constant or collinear, so there is nothing to fit")
        return problem

    def newton(self, usual: Newton) -> Newton:
        """The engine's solver, with any penalty, and as this family needs it."""
        problem, settings = usual.problem, self.settings
        limits = usual.tolerance, usual.max_rounds
        if self._is_wide(problem.reader):
            limits = settings.tol or WIDE_TOLERANCE, settings.max_rounds or WIDE_ROUNDS
        kind = NegativeBinomialNewton if settings.family == "negbin" else Newton
        return kind(problem, *limits, self._penalty(problem))

    def solve(self, newton: Newton) -> Solution:
        reader, chosen = newton.problem.reader, self.settings.solver
        if chosen == "auto":
            chosen = fedsplit.cheaper_solver(len(reader.start)) if self.may_split else "newton"
        if chosen == "newton":
            solution = newton.solve()
        elif self._is_wide(reader):
            solution = fedsplit.solve_wide(newton)
        else:
            solution = fedsplit.solve_by_fedsplit(newton)
        return replace(solution, facts={"solver": chosen, **solution.facts})

    def conclude(self, solution: Solution) -> dict[str, Any]:
        """The fields of a `GLMFit`."""
        settings, obstacle = self.settings, None
        if settings.alpha:
            obstacle = "a penalty biases the coefficients"
        elif self._is_wide(solution.problem.reader):
            obstacle = "there are too many features to form their covariance matrix"
        fields = inference(solution, obstacle)
        if settings.alpha:
            fields["df_resid"] += int(np.count_nonzero(solution.theta == 0))
        if isinstance(self.model, GLM):
            fields |= glm_statistics(solution, fields)
        if settings.alpha:
            fields |= {"aic": None, "penalty": settings.alpha, "l1_ratio": settings.l1_ratio}
        return fields

    @property
    def _is_own_model(self) -> bool:
        return not isinstance(self.model, GLM)

    @property
    def _needs_matrices(self) -> str | None:
        """The name of a given setting that needs the unpenalised information, if there is one."""
        if self.settings.family == "negbin" or self._is_own_model:
            return f"the family {self.settings.family}"
        names = ("impute", "effect", "propensity", "by_site")
        return next((name for name in names if getattr(self.settings, name)), None)

    @property
    def _needs_newton(self) -> str | None:
        """The name of a given setting that FedSplit cannot fit, if there is one."""
        if isinstance(self.model, GLM) and not self.model.has_usual_link:
            return f"the link {self.model.link}"
        return None if self._needs_matrices == "by_site" else self._needs_matrices

    @property
    def _chose_errors(self) -> str:
        return "cluster" if self.settings.cov_type == "classical" else "cov_type"

    def _is_wide(self, reader: RowReader) -> bool:
        most = MAX_NEWTON_WIDTH if self.settings.solver == "newton" else MAX_DENSE_WIDTH
        return len(reader.layout.names) > most

    def _check_wide(self, width: int, rows: int, errors: str) -> None:
        settings, needy = self.settings, self._needs_matrices or self._needs_newton
        if settings.validate == LEAVE_SITE_OUT:
            needy = LEAVE_SITE_OUT
        if needy or errors != "classical":
            raise SettingError(
                f"{needy or self._chose_errors} needs the {width:,} × {width:,} Hessian, and its "
                f"limit is {MAX_DENSE_WIDTH:,} coefficients, or {MAX_NEWTON_WIDTH:,} with the "
                "solver newton"
            )
        if settings.solver == "newton":
            raise SettingError(
                f"Newton's method would send {width:,} × {width:,} matrices, and its limit is "
                f"{MAX_NEWTON_WIDTH:,} coefficients: use the solver fedsplit"
            )
        if not settings.alpha and width >= rows:
            raise DataError(
                f"{rows:,} rows cannot determine {width:,} coefficients: set alpha above 0"
            )

    def _penalty(self, problem: Problem) -> ElasticNet | None:
        """glum's penalty, which is on the original columns and beside a mean deviance."""
        if not self.settings.alpha:
            return None
        slopes = problem.reader.layout.slopes / problem.reader.encoder.scales
        strength, share = (
            self.settings.alpha * float(problem.first["weight"]),
            self.settings.l1_ratio,
        )
        return ElasticNet(strength * share * slopes, strength * (1 - share) * slopes**2)
