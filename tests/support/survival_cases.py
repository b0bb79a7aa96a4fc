"""Seeded follow-up of awkward kinds, and its curves worked out row by row."""

import numpy as np
import pandas as pd

KINDS = (
    "continuous", "days", "years", "twelfths", "visits", "last day", "steep", "two cohorts",
    "late entry", "by age", "weighted", "competing", "rare", "heavy tail",
)  # fmt: skip


def follow_up(kind, rows, sites, seed=0):
    """One group's rows. The status is 0 for a censoring, 1 for the event and 2 for another."""
    rng = np.random.default_rng([seed, rows, sites, KINDS.index(kind)])
    event, other = 400 * rng.weibull(rng.uniform(0.7, 1.6), rows), np.full(rows, np.inf)
    censoring, extra = rng.uniform(30, 1200, rows), {}
    share = rng.random(rows)
    if kind == "last day":
        event, censoring = np.where(share < 0.15, 365, event), np.minimum(censoring * 3, 365)
    elif kind == "steep":
        event = np.where(share < 0.4, event / 500, event * 3)
    elif kind == "two cohorts":
        censoring = np.where(share < 0.7, 182.5, 730.5)
    elif kind == "late entry":
        extra["start"] = rng.uniform(0, 200, rows) * (share < 0.9)
    elif kind == "by age":
        extra["start"] = rng.uniform(50, 70, rows).round(1)
        event = extra["start"] + event / 25
        censoring = extra["start"] + censoring / 40
    elif kind == "weighted":
        extra["weight"] = rng.lognormal(0, 0.6, rows) * (1 + (event < 200))
    elif kind == "competing":
        other = rng.exponential(500, rows)
    elif kind == "rare":
        event = event * 12
    elif kind == "heavy tail":
        event, censoring = rng.lognormal(3, 2.5, rows), rng.lognormal(5, 2.5, rows)
    time = np.minimum.reduce([event, other, censoring])
    status = np.where(time == event, 1, 2 * (time == other))
    if kind in ("days", "last day", "competing"):
        time = np.ceil(time)
    elif kind == "years":
        time = np.ceil(time / 120)
    elif kind == "twelfths":
        time = np.ceil(time / 40) / 12
    elif kind == "visits":
        visits = np.array([30, 90, 180, 365, 545, 730, 1200])
        time = visits[np.searchsorted(visits, time)]
    site = [f"s{number}" for number in rng.integers(0, sites, rows)]
    table = pd.DataFrame({"site": site, "time": time, "status": status, **extra})
    return table.query("time > start") if "start" in table else table


def model_of(table, times):
    """The settings, and the options of the data, that give a table's curves."""
    outcome = "start, time" if "start" in table else "time"
    settings = {"formula": f"Surv({outcome}, status) ~ 1", "positive": 1, "curves": True}
    roles = {"weight": "weight"} if "weight" in table else {}
    return settings | {"times": list(times)}, {"site": "site", "roles": roles}


def telling_times(table):
    """Exits' own times, where the curves step, and times between them."""
    exits = np.unique(np.quantile(table["time"], np.linspace(0, 1, 120), method="lower"))
    return np.unique(np.concatenate([exits, exits[:-1] + 0.47 * np.diff(exits)]))


def by_definition(table, times):
    """The rows at risk, Kaplan and Meier's survival, and Aalen and Johansen's incidence."""
    time, status = table["time"].to_numpy(), table["status"].to_numpy()
    start = table["start"].to_numpy() if "start" in table else np.full(len(time), -1)
    weight = table["weight"].to_numpy() if "weight" in table else np.ones(len(time))
    steps, free, curves = np.unique(time[status > 0]), 1.0, [(1.0, 0.0)]
    for t in steps:
        at_risk = weight[(start < t) & (t <= time)].sum()
        own, other = (weight[(time == t) & (status == kind)].sum() / at_risk for kind in (1, 2))
        curves.append((curves[-1][0] * (1 - own), curves[-1][1] + free * own))
        free *= 1 - own - other
    found = np.array(curves)[np.searchsorted(steps, times, side="right")]
    rows = [((start < t) & (t <= time)).sum() for t in times]
    return pd.DataFrame({"rows": rows, "survival": found[:, 0], "incidence": found[:, 1]}, times)
