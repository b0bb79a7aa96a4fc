"""Seeded studies in which the sites check the coordinator, and one that rounds otherwise."""

import tempfile
import warnings
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import scipy.linalg

from fedspan import Study
from fedspan.engines.local import LocalTransport
from fedspan.study.fitting import Fitting


def table(seed, rows=360):
    """Three sites' rows, with columns that are tied, nearly collinear, balanced or separating."""
    rng = np.random.default_rng(seed)
    site = np.arange(rows) * 3 // rows
    a, b, c = rng.normal(size=(3, rows))
    arm, dose = np.arange(rows) % 2, np.arange(rows) // 2 % 3
    risk = 0.6 * a - 0.4 * b + 0.5 * arm + 0.3 * site
    own = rng.normal(size=rows // 4).repeat(4)
    times = rng.exponential(np.exp([-risk, 0.5 + 0 * risk, 0.5 + 0 * risk]))
    event = (risk + own + rng.logistic(size=rows) > 0.5).astype(int)
    return pd.DataFrame(
        {
            "site": np.take(["north", "east", "south"], site),
            "patient": np.arange(rows) // 4,
            "a": a,
            "b": b,
            "c": c,
            "arm": np.take(["control", "drug"], arm),
            "dose": np.take(["low", "medium", "high"], dose),
            "twin": a + 10.0 ** -rng.integers(4, 10) * c,
            "total": a + b,
            "year": rng.integers(1990, 2021, rows),
            "tied": rng.integers(1, 6, rows),
            "skewed": np.exp(4 * c),
            "marker": np.where(rng.uniform(size=rows) < 0.25, np.nan, a + c),
            "y": risk + 0.4 * site * b + own + rng.normal(size=rows),
            "exact": 1 + 2 * a - b,
            "event": event,
            "even": np.arange(rows) // 6 % 2,
            "separated": (a + b > 0).astype(int),
            "partly": np.where(dose == 0, 0, event),
            "count": rng.poisson(np.exp(risk / 2) * rng.gamma(2, 0.5, rows)),
            "grade": np.digitize(risk + rng.logistic(size=rows), [0, 1.2]),
            "time": times.min(axis=0).round(3) + 0.001,
            "status": np.take(["relapse", "death", "censored"], times.argmin(axis=0)),
        }
    )


def _regression(model):
    return lambda formula, **more: {"model": model, "settings": {"formula": formula, **more}}


def _of_columns(model, features, target=None, **settings):
    data = {"features": features.split()} | ({"target": target} if target else {})
    return {"model": model, "data": data, "settings": settings}


glm, cox, mixed = map(_regression, ["FederatedGLM", "FederatedCox", "FederatedMixed"])
SURVIVAL = "Surv(time, status) ~ "
LOGISTIC = {"family": "binomial"}
CASES = {
    "table": _of_columns("FederatedSummary", "a tied skewed marker dose", "arm", tests=True),
    "weighted table": _of_columns("FederatedSummary", "a b tied", "arm", propensity="arm ~ a + b"),
    "linear": glm("y ~ a + b + dose", cov_type="robust"),
    "exact fit": glm("exact ~ a + b"),
    "collinear": glm("y ~ a + b + total"),
    "ill-conditioned": glm("y ~ a + twin + b"),
    "ill-conditioned logistic": glm("event ~ a + twin + year + I(year^2) + I(year^3)", **LOGISTIC),
    "logistic": glm("event ~ a + b + arm", **LOGISTIC),
    "balanced": glm("even ~ arm * dose", **LOGISTIC),
    "separated": glm("separated ~ a + b + arm", **LOGISTIC),
    "partly separated": glm("partly ~ a + dose", **LOGISTIC),
    "risk ratio": glm("event ~ arm + dose", link="log", **LOGISTIC),
    "negative binomial": glm("count ~ a + arm", family="negbin"),
    "ordinal": glm("grade ~ a + arm", family="ordinal"),
    "multinomial": glm("status ~ a + arm", family="multinomial"),
    "lasso": glm("event ~ a + b + c + twin", alpha=0.02, l1_ratio=1.0, **LOGISTIC),
    "spline": glm("y ~ ns(a, df = 3) + arm", effect="arm", subgroups=["dose"]),
    "propensity": glm("event ~ arm", propensity="arm ~ a + b", effect="arm", **LOGISTIC),
    "imputed": glm("event ~ marker + a", impute=3, impute_cycles=3, **LOGISTIC),
    "validated": glm("event ~ a + b", validate="apparent", by_site="a", **LOGISTIC),
    "GEE": glm("event ~ a + cluster(patient)", correlation="exchangeable", **LOGISTIC),
    "FedSplit": glm("event ~ a + b", solver="fedsplit", **LOGISTIC),
    "Cox": cox(SURVIVAL + "a + arm", positive="relapse", censored="censored", curves="arm"),
    "Fine and Gray": cox(SURVIVAL + "a + b", positive="relapse", competing="death"),
    "common baseline": cox(SURVIVAL + "a + twin", positive="relapse", baseline="common"),
    "random slopes": mixed("y ~ a + b + (1 + b | site)"),
    "no variance": mixed("c ~ a + b + (1 + a + b | site)"),
    "nested": mixed("event ~ a + (1 | site/patient)", **LOGISTIC),
    "PCA": _of_columns("FederatedPCA", "a b c total twin tied", scale=True),
    "Krylov": _of_columns("FederatedPCA", "a b c total y year", solver="krylov", n_components=2),
    "projected": _of_columns("FederatedPCA", "a b total y", solver="projected", n_components=1),
    "personalised": _of_columns("PersonalizedRegressor", "a b c total arm", "y", nonlinear=False),
    "classifier": _of_columns("PersonalizedClassifier", "a b arm dose", "event", nonlinear=False),
    "nonlinear": _of_columns("PersonalizedRegressor", "a b arm", "y", nonlinear=True),
}


def plan_of(*cases, **keys):
    return {"data": {"site": "site"}, "analysis": [{"name": c, **CASES[c]} for c in cases], **keys}


def run(folder, *cases, seed=0, replay=True, **keys):
    """The result of a study of these cases, whose failures say if a site refused."""
    table(seed).to_csv(file := folder / "rows.csv", index=False)
    with warnings.catch_warnings(action="ignore"):
        return Study(plan_of(*cases, **keys)).run(file, replay=replay)


class _Stopped(BaseException):
    pass


@contextmanager
def resuming():
    """The coordinator of a rehearsal is killed after each exchange, and goes on from its files."""
    usual = Fitting.run

    def run(fitting):
        exchanger = fitting.exchanger
        ask = exchanger.transport.ask

        def once(requests, timeout):
            if exchanger.count > before:
                raise _Stopped
            return ask(requests, timeout)

        with tempfile.TemporaryDirectory() as saved, patch.object(exchanger.transport, "ask", once):
            fitting.saved = Path(saved)
            while True:
                before = exchanger.count
                with suppress(_Stopped):
                    return usual(fitting)

    with patch.object(Fitting, "run", run):
        yield


@contextmanager
def rounding_otherwise(seed=0):
    """The coordinator of a rehearsal gets other last digits from its libraries than the sites do.

    Each factorisation is that of a matrix with other last digits, as rounding would make it, and
    each eigenvector has a sign at random. Exponentials and logarithms are off in the last place.
    """
    rng, at_sites, ask = np.random.default_rng(seed), [], LocalTransport.ask

    def nudged(values):
        if not (isinstance(values, np.ndarray | np.floating) and values.dtype == float):
            return values
        return values * (1 + np.finfo(float).eps * rng.integers(-1, 2, values.shape))

    def signed(name, found):
        if name == "eigh":
            signs = rng.choice([-1, 1], found[0].shape)
            return type(found)(found[0], found[1] * signs[..., None, :])
        if name == "svd" and isinstance(found, tuple) and found[0].shape[-1] == found[2].shape[-2]:
            signs = rng.choice([-1, 1], found[1].shape)
            return type(found)(
                found[0] * signs[..., None, :], found[1], found[2] * signs[..., None]
            )
        return found

    def other(name, usual):
        def factorised(matrix, *more, **keywords):
            if at_sites:
                return usual(matrix, *more, **keywords)
            return signed(name, usual(nudged(matrix), *more, **keywords))

        def elementary(*given, **keywords):
            found = usual(*given, **keywords)
            return found if at_sites or keywords else np.where(found == 1, 1, nudged(found))[()]

        return elementary if isinstance(usual, np.ufunc) else factorised

    def asked(transport, requests, timeout):
        at_sites.append(True)
        replies = list(ask(transport, requests, timeout))
        at_sites.clear()
        yield from replies

    names = {
        np.linalg: "cholesky eigh eigvalsh inv lstsq pinv qr slogdet solve svd",
        scipy.linalg: "solve_triangular",
        np: "exp log",
    }
    with ExitStack() as stack:
        stack.enter_context(patch.object(LocalTransport, "ask", asked))
        for module, own in names.items():
            for name in own.split():
                stack.enter_context(patch.object(module, name, other(name, getattr(module, name))))
        yield
