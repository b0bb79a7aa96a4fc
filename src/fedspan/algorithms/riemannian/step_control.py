"""Choosing the projected method's two steps from what the sites send anyway.

The local step is short enough for every site. The speed comes from the stride η_g η τ, by which
the coordinator follows the sites' mean gradient.
"""

import numpy as np

from fedspan.core.types import Array, Arrays

#: η τ L at the start. From about 4 the corrections chase each other and the method stalls.
_REACH = 0.5
#: The first stride, in units of 1/L, and the longest when gradients are noisy.
_STRIDE = 2.0
#: The rounds without progress after which the local step is halved.
_PATIENCE = 8
_SHORTEST_REACH = 1e-6


def begin(total: Array, largest: Array, sites: int, local_steps: int) -> Arrays:
    """The first steps, from the sum and the largest of the sites' curvatures. L is their mean."""
    curvature = np.asarray(total / sites or 1.0)
    return {
        "curvature": curvature,
        "dominance": np.asarray(largest / total if total else 1.0),
        "step": _REACH / (local_steps * curvature),
        "server_step": np.asarray(_STRIDE / _REACH),
    }


def secant_stride(state: Arrays, direction: Array, span: Array) -> float:
    """Barzilai and Borwein's step, from how the direction turned over the last move.

    The long form is taken where the two forms roughly agree, and else the short one.
    """
    moved, turned = state["point"] - state["last_point"], direction - state["last_direction"]
    stride = longest = 10 * float(state["stride"])
    if (bend := np.vdot(moved, turned)) > 0:
        short, long = bend / np.vdot(turned, turned), np.vdot(moved, moved) / bend
        stride = long if short > long / 2 else short
    return max(min(stride, longest), float(span) / 4)


def noisy_stride(state: Arrays, direction: Array, span: Array, share: float) -> float:
    """A stride that shrinks while directions disagree, which lowers the floor that noise sets.

    When only a `share` of the sites take part their stored gradients are old, so it is shorter,
    the more so if one site dominates.
    """
    last = state["last_direction"]
    agreement = np.vdot(direction, last) / (np.linalg.norm(direction) * np.linalg.norm(last) or 1)
    caution = 1 if share == 1 else min(1, 2 * share, share / (3 * state["dominance"]))
    longest = span * _STRIDE / _REACH * caution
    return float(min(state["stride"] * np.exp(agreement / 2), longest))


def within_reach(stride: float, point: Array, direction: Array) -> float:
    """The stride, cut so that the move is at most half the point's length.

    Beyond that a projection says little.
    """
    length, limit = np.linalg.norm(direction), np.linalg.norm(point) / 2
    return float(limit / length if stride * length > limit else stride)


def watch_for_stall(state: Arrays, direction: Array, speed: Array, share: float) -> Arrays:
    """Halve the local step when the sites keep moving, against each other, to no effect."""
    best, step = state.get("lowest_speed", np.inf), state["step"]
    stalled = state.get("stalled", 0) + (speed > 2 * np.linalg.norm(direction))
    if speed < 0.9 * best:
        best, stalled = speed, 0
    elif stalled * share >= _PATIENCE and step * state["curvature"] > _SHORTEST_REACH:
        best, stalled, step = speed, 0, step / 2
    return {"lowest_speed": np.asarray(best), "stalled": np.asarray(stalled), "step": step}
