"""A small fit of every algorithm and estimator, as a function of the engine."""

from functools import partial

import numpy as np
import pandas as pd

import fedspan
from fedspan import Factory, SiteData, connect, neural, run
from fedspan.algorithms import convex, personal, riemannian

_rng = np.random.default_rng(0)
SITES = _rng.permutation(np.repeat(["north", "east", "south", "west"], [14, 20, 20, 31]))
_codes = pd.factorize(SITES)[0]
X = _rng.normal(size=(len(SITES), 4)) * [3, 2, 1, 0.5] + 0.3 * _rng.normal(size=(4, 4))[_codes]
_signal = np.einsum("ij,ij->i", X, 0.3 + 0.2 * _rng.normal(size=(4, 4))[_codes])
Y = _signal + _rng.normal(size=len(X))
CLASSES = np.digitize(Y, [-0.7, 0.7])
COUNTS = _rng.poisson(np.exp(_signal / 4))
#: With a category of which one site lacks a level, and missing cells.
TABLE = pd.DataFrame(X).add_prefix("x")
TABLE["ward"] = np.where(SITES == "north", "a", _rng.choice(["a", "b", "c"], len(X)))
TABLE.loc[[3, 40], "x1"] = np.nan
PAIRS = pd.DataFrame({"user": SITES + _rng.choice(["1", "2"], len(X)).astype(object)})
PAIRS["item"] = PAIRS.groupby("user").cumcount()


def algorithm(method, y, engine, participation=1.0):
    data = SiteData.group({"X": X, "y": y}, _codes, list(pd.unique(SITES)))
    with connect(data, engine, seed=5) as federation:
        result = run(method, federation, rounds=4, participation=participation)
        return _outcome(result.state, federation.collect(), history=result.history)


def estimator(kind, features, y, engine, **settings):
    model = getattr(fedspan, kind)(**settings, engine=engine).fit(features, y, sites=SITES)
    record = model._record
    outputs = model.transform(features) if y is None else model.predict(features, sites=SITES)
    return _outcome(
        record.shared,
        record.private,
        outputs=outputs,
        facts=record.facts,
        history=model.history_,
        census=[record.training["rows"], record.training["dropped"]],
    )


def summary(kind, engine):
    model = getattr(fedspan, kind)(engine=engine).fit(TABLE, Y > 0, sites=SITES)
    return {"table": model.table_.select_dtypes(float).to_numpy()}


def _outcome(shared, private, history, **others):
    kept = {
        name: {site: values[i] for site, i in private.index.items() if private.written[name][i]}
        for name, values in private.values.items()
    }
    # The length of a number's text, and so of a tally, changes with its last bit.
    history = [{key: line[key] for key in line if key != "bytes_up"} for line in history]
    return {"shared": shared, "private": kept, "history": history, **others}


_manifold = riemannian.KPCA(), riemannian.Stiefel(4, 2)
_inexact = convex.GradientProx(3, strong_convexity=1.0, smoothness=400.0)
_REGRESSIONS = {
    "linear FedRep": personal.FedRep(2, step=0.05, batch_size=8),
    "linear GDGD": personal.GDGD(2, step=0.05, head_step=0.02),
    "linear FedAvg": personal.FedAvg(0.02, local_steps=2, batch_size=8),
    "linear Local": personal.Local(),
    "FedGD": convex.FedGD(convex.LeastSquares(), 0.002, epochs=2),
    "FedProx": convex.FedProx(convex.LeastSquares(), 0.05),
    "FederatedNewton": convex.FederatedNewton(convex.LeastSquares()),
    "FedSplit inexact": convex.FedSplit(convex.LeastSquares(), 0.05, _inexact),
    "ProjectedGradient": riemannian.ProjectedGradient(*_manifold, step=0.01, batch_size=8),
    "RFedAvg": riemannian.RFedAvg(*_manifold, step=0.01),
    "RFedProx": riemannian.RFedProx(*_manifold, step=0.01, pull=0.5),
    "RFedSVRG": riemannian.RFedSVRG(*_manifold, step=0.01),
}
CASES = {name: partial(algorithm, method, Y) for name, method in _REGRESSIONS.items()}
CASES |= {
    f"{name} sampled": partial(algorithm, _REGRESSIONS[name], Y, participation=0.5)
    for name in ("linear FedRep", "ProjectedGradient")
}
CASES["FedSplit"] = partial(algorithm, convex.FedSplit(convex.Logistic(), 0.2), 1.0 * (Y > 0))

_glm = partial(estimator, "FederatedGLM", TABLE.fillna(0))
_pca = partial(estimator, "FederatedPCA", X, None, n_components=2)
_completion = partial(estimator, "MatrixCompletion", PAIRS, Y, rank=2, max_rounds=4)
CASES |= {
    "regressor": partial(
        estimator, "PersonalizedRegressor", TABLE, Y, nonlinear=False, max_rounds=5, holdout=0.25
    ),
    "classifier": partial(
        estimator, "PersonalizedClassifier", TABLE, CLASSES, nonlinear=False, max_rounds=6
    ),
    "nonlinear": partial(
        estimator,
        "PersonalizedClassifier",
        TABLE,
        Y > 0,
        nonlinear=True,
        max_rounds=3,
        holdout=0.25,
        validate="leave-site-out",
    ),
    "GLM newton": partial(_glm, Y > 0, family="binomial", solver="newton", cov_type="cluster"),
    "GLM fedsplit": partial(_glm, COUNTS, family="poisson", solver="fedsplit", site_effects=True),
    "GLM negbin by site": partial(_glm, COUNTS, family="negbin", by_site=TABLE.columns[0]),
    "GLM imputed": partial(estimator, "FederatedGLM", TABLE, Y, impute=2, impute_cycles=2),
    "GLM penalised": partial(_glm, Y, alpha=0.1, l1_ratio=0.5),
    "PCA covariance": partial(_pca, solver="covariance", scale=True),
    "PCA krylov": partial(_pca, solver="krylov"),
    "PCA projected": partial(_pca, solver="projected", max_rounds=6),
    "summary": partial(summary, "FederatedSummary"),
    "completion als": partial(_completion, solver="als"),
    "completion projected": partial(_completion, solver="projected"),
}

_times = TABLE.fillna(0).assign(time=1 + COUNTS + np.arange(len(X)) % 7)
CASES["Cox"] = partial(
    estimator,
    "FederatedCox",
    _times,
    CLASSES > 0,
    formula="Surv(time, y) ~ x0 * x1 + ns(x2, df=2)",
    curves="ward",
    by_site="x0",
)
_mixed = partial(estimator, "FederatedMixed", TABLE.fillna(0))
CASES["mixed linear"] = partial(_mixed, Y, formula="~ x0 + ward", random="x0")
CASES["mixed Poisson"] = partial(_mixed, COUNTS + 2 * _codes, formula="~ x0", family="poisson")

_network = partial(estimator, rounds=3, batch_size=8, lr=0.05, momentum=0.5, holdout=0.25)
_classifier = partial(_network, "NeuralClassifier", X, CLASSES, participation=0.75)
_mlp = Factory("tests.support.networks:mlp")
for _name in neural.METHODS:
    _head = {"head": "head"} if _name in ("FedRep", "FedPer", "LGFedAvg", "FedBABU", "Auto") else {}
    CASES[f"neural {_name}"] = partial(_classifier, module=_mlp, method={"name": _name, **_head})
_fedrep = neural.FedRep("head", head_epochs=2)
CASES["neural regressor"] = partial(
    _network, "NeuralRegressor", X, Y, module=Factory(_mlp.name, {"outputs": 1}), method=_fedrep
)
CASES["neural float32"] = partial(
    _classifier, module=Factory("fedspan.neural:MLP", {"classes": 3, "inputs": 4}), method=_fedrep
)
