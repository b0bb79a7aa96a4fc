"""FedSplit (Pathak and Wainwright 2020, Algorithm 1): Peaceman-Rachford splitting.

    site:         uⱼ = prox_{s·fⱼ}(2x − zⱼ);  zⱼ ← zⱼ + 2(uⱼ − x)
    coordinator:  x = mean zⱼ

Its fixed points minimise Σⱼ fⱼ. If every fⱼ is ℓ-strongly convex and L-smooth, the step
s = 1/√(ℓL) gives the rate 1 − 2/(√κ + 1), with κ = L/ℓ.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.convex.losses import ConvexLoss
from fedspan.algorithms.convex.method import ConvexMethod, progress
from fedspan.algorithms.convex.proximal import ExactProx, ProximalSolver, Subproblem
from fedspan.core.checks import check_number
from fedspan.core.cohort import Cohort
from fedspan.core.errors import SettingError
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.portable import Factory
from fedspan.core.release import Extreme, summed
from fedspan.core.types import Array, Arrays


@dataclass(frozen=True)
class FedSplit(ConvexMethod):
    """FedSplit (Pathak and Wainwright 2020), which finds the pooled minimum by proximal steps.

    Sites send the change in their point zⱼ, so x stays the mean over all of them when only some
    are asked.

    Args:
        loss: Each site's loss.
        step: The size s of the proximal step; see `paper_step`.
        prox: How a site solves its step: `ExactProx` or `GradientProx`.
        damping: Scales the update of zⱼ. Below 1 the method converges even without strong
            convexity.

    Examples:
        >>> sites = {n: {"X": np.eye(2), "y": np.full(2, y)} for n, y in {"a": 1, "b": 3}.items()}
        >>> with fedspan.connect(fedspan.SiteData.from_sites(sites)) as federation:
        ...     step = paper_step(*curvature_bounds(federation, LeastSquares()))
        ...     fedspan.run(FedSplit(LeastSquares(), step), federation, rounds=5).state["x"]
        array([2., 2.])
    """

    step: float
    prox: ProximalSolver = field(default_factory=ExactProx)
    damping: float = 1.0

    def __post_init__(self) -> None:
        check_number("step", self.step, above=0)
        check_number("damping", self.damping, above=0, maximum=1)

    def site_bytes(self, width: int) -> int:
        return self.prox.site_bytes(width)

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        x = state["x"]
        # Until every site has answered, some zⱼ still stand at the first x.
        waiting = {"origin": state["origin"]} if "origin" in state else {}
        answer = federation.ask(self.reflect, x=x, **waiting)
        joined = state.get("joined", 0) + answer.total["joined"]
        return {
            "x": x + answer.total["change"] / federation.size,
            "joined": joined,
            **({"origin": state.get("origin", x)} if joined < federation.size else {}),
            **progress(federation, answer),
        }

    @site_step("FedSplit.reflect", sends=summed("change", "joined", "objective", "gradient"))
    def reflect(self, cohort: Cohort, x: Array, origin: Array | None = None) -> Reply:
        """The change in the site's point zⱼ, and its loss and gradient at the shared point."""
        z = cohort.private("z", default=x if origin is None else origin)
        near = self.f.expand(cohort, x)
        steps = np.full(len(cohort), self.step)
        u = self.prox.solve(Subproblem(self.f, cohort, steps, 2 * x - z, x, near))
        change = 2 * self.damping * (u - x)
        new = ~cohort.private("joined", default=False)
        return Reply(
            keep={"z": z + change, "joined": np.ones_like(new)},
            send={"change": change.sum(axis=0), "joined": new.sum(), **near.sums()},
        )


def paper_step(strong_convexity: float, smoothness: float) -> float:
    """FedSplit's best step in theory, 1/√(ℓL).

    Args:
        strong_convexity, smoothness: ℓ and L, as `curvature_bounds` gives them.

    Examples:
        >>> paper_step(1.0, 16.0)
        0.25
    """
    if not strong_convexity > 1e-14 * smoothness:
        raise SettingError(
            "the paper's step needs a strongly convex loss at every site, which a site with a "
            "constant column or few rows lacks: use AcceleratedFedSplit, which picks its own"
        )
    return 1 / math.sqrt(strong_convexity * smoothness)


def curvature_bounds(
    federation: Federation, loss: ConvexLoss | Factory, x: Array | None = None
) -> tuple[float, float]:
    """The least and the greatest eigenvalue among the sites' Hessians, ℓ and L, in one exchange.

    Args:
        federation: The sites.
        loss: Each site's loss.
        x: Where the Hessians are taken; by default at zero.

    Examples:
        >>> data = fedspan.SiteData.from_sites({"a": {"X": np.diag([1.0, 4.0]), "y": np.ones(2)}})
        >>> with fedspan.connect(data) as federation:
        ...     curvature_bounds(federation, LeastSquares())
        (1.0, 16.0)
    """
    message = {} if x is None else {"x": x}
    answer = ask_all(federation, _Spectrum(loss).bound_eigenvalues, **message)
    return max(0.0, float(answer.low["smallest"])), float(answer.high["largest"])


@dataclass(frozen=True)
class _Spectrum(ConvexMethod):
    def site_bytes(self, width: int) -> int:
        return 16 * width**2

    @site_step("_Spectrum.bound_eigenvalues", sends={"smallest": Extreme(), "largest": Extreme()})
    def bound_eigenvalues(self, cohort: Cohort, x: Array | None = None) -> Reply:
        """The smallest and largest eigenvalue of the site's Hessian."""
        near = self.f.expand(cohort, np.zeros(self.f.width(cohort)) if x is None else x)
        eigenvalues = np.linalg.eigvalsh(near.hessians())
        return Reply(
            low={"smallest": eigenvalues.min(initial=np.inf)},
            high={"largest": eigenvalues.max(initial=-np.inf)},
        )
