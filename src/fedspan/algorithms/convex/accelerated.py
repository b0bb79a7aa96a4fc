"""FedSplit with safeguarded Anderson acceleration (Walker and Ni 2011), from sums alone.

FedSplit iterates a map z ↦ z + r(z) on all sites' points. Anderson's method goes instead to

    z = Σₖ αₖ (zₖ + rₖ),  with the α that minimise ‖Σₖ αₖ rₖ‖ subject to Σₖ αₖ = 1,

over the last few rounds k. Sites keep their own parts of zₖ + rₖ and rₖ, and send one row of
the residuals' Gram matrix; α rides on the next broadcast. The plain, damped map never
lengthens r. So a mixed point that does is discarded, with the history, for a plain step.

A site with share pⱼ takes the step s/pⱼ, means and norms are weighted by pⱼ, and a penalty g
makes the shared point x = prox_{s·g/Σp}(mean zⱼ).
"""

from dataclasses import dataclass, field, replace

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.convex.method import ConvexMethod, norm
from fedspan.algorithms.convex.penalty import ElasticNet, WhitenedPenalty
from fedspan.algorithms.convex.proximal import ExactProx, ProximalSolver, Subproblem
from fedspan.core.checks import check_integer, check_number
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays

#: Keeps the mixing weights bounded once the residuals become linearly dependent.
MIXING_RIDGE = 1e-12
#: The share of a site whose loss is flat.
MIN_SHARE = 1e-100


@dataclass(frozen=True)
class AcceleratedFedSplit(ConvexMethod):
    """FedSplit with Anderson acceleration, which needs no step to be tuned.

    `state["best"]` is the point with the smallest pooled gradient so far, and `residual` its norm.

    Args:
        loss: Each site's loss.
        step: With `balanced`, in units of the inverse of each site's mean curvature.
        balanced: Weigh each site by the mean eigenvalue of its first Hessian, in place of 1.
        memory: The number of rounds that are mixed.
        damping: Scales each update. Below 1 a plain step converges even without strong convexity.
        prox: How a site solves its step: `ExactProx` or `GradientProx`.
        penalty: An `ElasticNet` that is added to the pooled loss.

    Examples:
        >>> method = AcceleratedFedSplit(Logistic(), penalty=ElasticNet(l2=1.0))  # for fedspan.run
    """

    step: float = 1.0
    balanced: bool = True
    memory: int = 20
    damping: float = 0.9
    prox: ProximalSolver = field(default_factory=ExactProx)
    penalty: ElasticNet | WhitenedPenalty | None = None

    def __post_init__(self) -> None:
        check_number("step", self.step, above=0)
        check_integer("memory", self.memory, minimum=2)
        check_number("damping", self.damping, above=0, maximum=1)

    def site_bytes(self, width: int) -> int:
        return self.prox.site_bytes(width) + 8 * 4 * width

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        sites = replace(self, penalty=None)  # it can be large, and they have no use for it
        x = state["x"]
        if "mix" not in state:
            total = ask_all(federation, sites.settle, x=x).total
            state = self._first_state(total)
        else:
            # The slot that was filled longest ago is written over.
            slot = int(np.argmin(state["filled"]))
            live = state["filled"] > 0
            total = ask_all(
                federation, sites.reflect, x=x, mix=state["mix"], live=live, slot=slot
            ).total
            state = self._mixed_state(state, total, slot)
        shares = float(state["shares"][0])
        mean = state["mix"] @ state["means"]
        ahead = self.penalty.prox(mean, self.step / shares, x) if self.penalty else mean
        return state | {"x": ahead} | self._progress(state, total, x, shares)

    @site_step("AcceleratedFedSplit.settle", sends=summed("z", "share", "objective", "gradient"))
    def settle(self, cohort: Cohort, x: Array) -> Reply:
        """The site's mean curvature, and its loss and gradient at the starting point."""
        near = self.f.expand(cohort, x)
        share = np.ones(len(cohort))
        if self.balanced:
            share = np.maximum(near.diagonals().mean(axis=1), MIN_SHARE)
        # The zⱼ that would be a fixed point if x were the minimiser.
        z = x - self.step / share[:, None] * near.gradient
        return Reply(
            keep={"share": share, "z0": z},
            send={"z": share @ z, "share": share.sum(), **near.sums()},
        )

    @site_step(
        "AcceleratedFedSplit.reflect", sends=summed("z", "products", "objective", "gradient")
    )
    def reflect(self, cohort: Cohort, x: Array, mix: Array, live: Array, slot: Array) -> Reply:
        """The site's point zⱼ, products of its last residuals, and its loss and gradient."""
        share = cohort.private("share", default=1.0)
        z = sum(mix[k] * cohort.private(f"z{k}", default=x) for k in np.flatnonzero(mix))
        near = self.f.expand(cohort, x)
        u = self.prox.solve(Subproblem(self.f, cohort, self.step / share, 2 * x - z, x, near))
        r = 2 * self.damping * (u - x)
        products = np.zeros(self.memory)
        for k in np.flatnonzero(live):
            products[k] = share @ np.vecdot(r, cohort.private(f"r{k}", default=x))
        products[slot] = share @ np.vecdot(r, r)
        return Reply(
            keep={f"z{slot}": z + r, f"r{slot}": r},
            send={"z": share @ (z + r), "products": products, **near.sums()},
        )

    def _first_state(self, total: Arrays) -> Arrays:
        mix = np.eye(self.memory)[0]
        return {
            "mix": mix,
            "means": np.outer(mix, total["z"] / total["share"]),
            "gram": np.zeros((self.memory, self.memory)),
            # The order in which the slots were filled; 0 for one that holds no residual.
            "filled": np.zeros(self.memory, int),
            "shares": total["share"][None],
        }

    def _mixed_state(self, state: Arrays, total: Arrays, slot: int) -> Arrays:
        means, gram, filled = (state[name].copy() for name in ("means", "gram", "filled"))
        last = int(np.argmax(filled))
        was_mixed = np.count_nonzero(state["mix"]) > 1
        means[slot] = total["z"] / state["shares"]
        gram[slot] = gram[:, slot] = total["products"]
        if was_mixed and gram[slot, slot] > gram[last, last]:
            filled[np.arange(self.memory) != last] = 0
        else:
            filled[slot] = filled[last] + 1
        live = np.flatnonzero(filled)
        mix = np.zeros(self.memory)
        mix[live] = _mixing_weights(gram[np.ix_(live, live)])
        return state | {"mix": mix, "means": means, "gram": gram, "filled": filled}

    def _progress(self, state: Arrays, total: Arrays, x: Array, shares: float) -> Arrays:
        gradient, objective = total["gradient"], total["objective"]
        if self.penalty:
            gradient = shares * (x - self.penalty.prox(x - gradient / shares, 1 / shares, x))
            objective = objective + self.penalty.value(x)
        if "best" in state and norm(gradient) > state["residual"]:
            return {}
        return {"best": x, "objective": objective, "residual": norm(gradient)}


def _mixing_weights(gram: Array) -> Array:
    """argmin αᵀGα with Σα = 1. The residuals' lengths span many powers of ten, so scale them."""
    lengths = np.sqrt(gram.diagonal())
    if not lengths.all():
        return np.asarray(np.eye(len(gram))[np.argmin(lengths)])
    cosines = gram / np.outer(lengths, lengths) + MIXING_RIDGE * np.eye(len(gram))
    relative = lengths.min() / lengths
    weights = np.linalg.solve(cosines, relative) * relative
    return np.asarray(weights / weights.sum())
