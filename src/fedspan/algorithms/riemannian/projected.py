"""Projected gradient steps with drift correction (Zhang, Hu, So and Johansson 2024)."""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.riemannian import step_control
from fedspan.algorithms.riemannian.method import ManifoldMethod, at_each_site
from fedspan.algorithms.riemannian.objective import by_site
from fedspan.core.checks import check_number
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.portable import resolve
from fedspan.core.release import Extreme, summed
from fedspan.core.types import Array, Arrays

#: The part of a site's weight that does not depend on its curvature, which may be zero.
_EVEN_WEIGHT = 0.1


@dataclass(frozen=True, kw_only=True)
class ProjectedGradient(ManifoldMethod):
    """Projected gradient steps on a manifold, corrected for the drift of sites that differ.

    Zhang, Hu, So and Johansson 2024, Algorithm 1. With P the projection and p = P(x):

        site:         ẑ = z = p;  τ times:  gₜ = grad fᵢ(z),  ẑ ← ẑ − η(gₜ + cᵢ),  z = P(ẑ)
        coordinator:  x ← p + η_g (mean ẑ − p)
        site:         cᵢ = (p − x)/(η_g η τ) − meanₜ gₜ

    One array of a point's shape goes each way in a round. The first term of cᵢ is the mean over
    sites of the second. A sampled site cannot work it out from x, so the coordinator then sends
    it too, as the mean of what all sites last stored.

    A given `step` η stays fixed, with `server_step` η_g = 1 unless given. Without it
    `step_control` sets both, and site i minimises fᵢ/wᵢ and counts wᵢ times in the mean, with wᵢ
    following its curvature. The answer is the same, and one step suits large and small sites.

    The state's `residual` is the root mean square of the sites' moves ẑ − p, rescaled to
    η τ = 1/curvature if the step is automatic. It vanishes only where the mean cost is stationary
    and the corrections have settled.

    Args:
        objective, manifold: The sites' cost, and where the point lies.
        step, server_step: The local step η and the coordinator's η_g; by default automatic.
        local_steps: The steps τ that a site takes in a round.
        batch_size: The terms of its cost that a site draws for a step; by default all.
        initial: Where to start; by default at random.

    Examples:
        >>> data = fedspan.SiteData.from_sites({n: {"X": np.diag([3.0, 1.0])} for n in "ab"})
        >>> with fedspan.connect(data) as federation:
        ...     result = fedspan.run(ProjectedGradient(KPCA(), Sphere(2)), federation, rounds=30)
        >>> abs(result.state["point"]).round(3)
        array([1., 0.])
    """

    server_step: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.server_step is not None:
            check_number("server_step", self.server_step, above=0)

    def start(self, federation: Federation) -> Arrays:
        point = super().start(federation)["point"]
        if self.step is None:
            # Only sampling needs the largest, and a secure study never samples.
            answer = federation.ask(self.measure_curvature, point=point, top=not federation.secure)
            total = answer.total["curvature"]
            largest = answer.high.get("sharpest", total)
            steps = step_control.begin(total, largest, federation.size, self.local_steps)
        else:
            steps = {"step": np.asarray(self.step, float), "server_step": np.asarray(1.0)}
        if self.server_step is not None:
            steps["server_step"] = np.asarray(self.server_step, float)
        return {"x": point, "point": point, "mean_gradient": np.zeros_like(point), **steps}

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        total = federation.sum(self.descend, **self.broadcast(federation, state))
        return self.advance(federation, state, total)

    def broadcast(self, federation: Federation, state: Arrays) -> Arrays:
        message = {name: state[name] for name in ("x", "step", "curvature") if name in state}
        if federation.sample is not None:
            return message | {"mean_gradient": state["mean_gradient"]}
        return message | {"stride": state.get("stride", np.asarray(1.0))}

    @site_step(
        "ProjectedGradient.descend", sends=summed("move", "squares", "weight", "cost", "sites")
    )
    def descend(
        self,
        cohort: Cohort,
        x: Array,
        step: Array,
        stride: Array | None = None,
        mean_gradient: Array | None = None,
        curvature: Array | None = None,
    ) -> Reply:
        """The move that the site's corrected local steps made, its length, and the site's cost."""
        point, keep = self.geometry.project(x), {}
        start = points = at_each_site(cohort, point)
        if mean_gradient is None:
            mean_gradient = (cohort.private("point", default=x) - x) / stride
            keep["point"] = start
        weights = by_site(self._weights(cohort, curvature), start)
        correction = mean_gradient - cohort.private("gradient", np.zeros_like(x)) / weights

        summed, moves = np.zeros(start.shape), np.zeros(start.shape)
        for number in range(self.local_steps):
            if number:
                points = self.geometry.project(start + moves)
            costs, gradients = self.gradients(cohort, points, self.minibatch(cohort, number))
            if number == 0:
                cost = costs.sum()
            moves -= step * (gradients / weights + correction)
            summed += gradients

        return Reply(
            keep=keep | {"gradient": summed / self.local_steps},
            send={
                "move": (weights * moves).sum(axis=0),
                "squares": (weights * moves**2).sum(),
                "weight": weights.sum(),
                "cost": cost,
                "sites": len(cohort),
            },
        )

    def advance(self, federation: Federation, state: Arrays, total: Arrays) -> Arrays:
        """The coordinator's part of a round. `stride` is η_g η τ."""
        point, stored, sites = state["point"], state["mean_gradient"], total["sites"]
        span, share = state["step"] * self.local_steps, float(sites / federation.size)
        # The moves tell by how much the sites' stored gradients changed.
        change = -(total["move"] / span + total["weight"] * stored) / sites
        direction = stored + change
        distance = np.sqrt(total["squares"] / total["weight"])
        stride = self._stride(state, direction, span, share)
        x = point - stride * direction
        following = {
            "x": x,
            "point": self.geometry.project(x),
            "mean_gradient": stored + share * change,
            "stride": stride,
            "server_step": stride / span,
            "cost": total["cost"] / sites,
            "residual": distance,
        }
        if self.step is None:
            following["residual"] = distance / (span * state["curvature"])
            following |= {"last_point": point, "last_direction": direction}
            if self.batch_size is None:
                following |= step_control.watch_for_stall(state, direction, distance / span, share)
        return state | following

    def _stride(self, state: Arrays, direction: Array, span: Array, share: float) -> float:
        stride = float(state["server_step"] * span)
        if self.step is not None or self.server_step is not None:
            return stride
        if "stride" in state and share == 1 and self.batch_size is None:
            stride = step_control.secant_stride(state, direction, span)
        elif "stride" in state:
            stride = step_control.noisy_stride(state, direction, span, share)
        return step_control.within_reach(stride, state["point"], direction)

    @site_step(
        "ProjectedGradient.measure_curvature", sends=summed("curvature") | {"sharpest": Extreme()}
    )
    def measure_curvature(self, cohort: Cohort, point: Array, top: Array) -> Reply:
        """How sharply the site's cost bends, as one number."""
        curvature = resolve(self.objective).curvature(cohort, at_each_site(cohort, point))
        return Reply(
            keep={"curvature": curvature},
            send={"curvature": curvature.sum()},
            high={"sharpest": curvature.max()} if top else {},
        )

    @staticmethod
    def _weights(cohort: Cohort, mean_curvature: Array | None) -> Array:
        """Each site's weight, which follows its curvature. They average one over all sites."""
        if mean_curvature is None:
            return np.ones(len(cohort))
        relative = cohort.private("curvature", default=0.0) / mean_curvature
        return np.asarray(_EVEN_WEIGHT + (1 - _EVEN_WEIGHT) * relative)
