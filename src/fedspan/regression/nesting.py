"""Likelihood-ratio tests between fitted models, of which one has all the other's terms."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedspan.core.errors import SettingError, listed
from fedspan.core.runfolder import RunRecord
from fedspan.data.schema import Column
from fedspan.regression.estimator import stored_fit
from fedspan.regression.fit import Likelihood


class LikelihoodRatio(NamedTuple):
    statistic: float
    df: int
    p_value: float
    #: The terms that only the larger model has.
    added: tuple[str, ...]


def likelihood_ratio_test(first: Any, second: Any) -> LikelihoodRatio:
    """The likelihood-ratio test of two nested models, as R's `anova(test="LRT")` gives it.

    Args:
        first, second: Fitted or loaded regressions, in either order.

    Returns:
        Its `statistic`, `df` and `p_value`, and the terms that the larger model has `added`.

    Raises:
        SettingError: With the reason, unless they are nested and fitted to the same rows.

    Examples:
        >>> table = pd.DataFrame({"x": [1, 2, 3, 4], "z": [0, 1, 1, 0], "y": [1, 4, 6, 5]})
        >>> small, large = (fedspan.FederatedGLM(formula=f) for f in ("y ~ x", "y ~ x + z"))
        >>> fedspan.likelihood_ratio_test(small.fit(table), large.fit(table)).added
        ('z',)
    """
    pair = (_likelihood(model) for model in (first, second))
    return _test(*sorted(pair, key=lambda model: model.parameters))


def nested_tests(records: Mapping[str, RunRecord]) -> tuple[pd.DataFrame, list[str]]:
    """The test of each model against each that lies next below it, and why others have none."""
    models = {}
    for name, record in records.items():
        with suppress(SettingError):
            models[name] = _likelihood(record)
    tests, notes = {}, []
    for (small, smaller), (large, larger) in permutations(models.items(), 2):
        if smaller.setup == larger.setup and _keys(smaller) < _keys(larger):
            try:
                tests[small, large] = _test(smaller, larger)
            except SettingError as error:
                notes.append(f"{small!r} is not tested against {large!r}: {error}.")
    rows = [
        (small, large, ", ".join(test.added), test.statistic, test.df, test.p_value)
        for (small, large), test in tests.items()
        if not any((small, middle) in tests and (middle, large) in tests for middle in models)
    ]
    return pd.DataFrame(
        rows, columns=["smaller", "larger", "added", "statistic", "df", "p_value"]
    ), notes


def _likelihood(model: Any) -> Likelihood:
    record = model if isinstance(model, RunRecord) else getattr(model, "_record", None)
    if record is None:
        raise SettingError(f"a likelihood-ratio test takes fitted models, not {model!r}")
    if (fit := stored_fit(record)) is None:
        raise SettingError(f"a {record.kind} has no likelihood to compare")
    if not record.training["converged"]:
        raise SettingError("a model that did not converge has no likelihood to compare")
    found = fit.likelihood()
    return replace(found, setup={"kind": record.kind, **found.setup})


def _test(smaller: Likelihood, larger: Likelihood) -> LikelihoodRatio:
    from scipy import stats

    if differing := [
        name for name, value in smaller.setup.items() if larger.setup.get(name) != value
    ]:
        raise SettingError(f"the models differ in their {differing[0]}")
    if own := [term for term in smaller.terms if _key(term) not in _keys(larger)]:
        raise SettingError(f"the models are not nested: only the smaller has {listed(own)}")
    if smaller.rows != larger.rows:
        raise SettingError(
            f"the models were fitted to {smaller.rows:,} and {larger.rows:,} rows; leave out the "
            "incomplete rows from both"
        )
    theirs = {column.name: column for column in larger.columns}
    for column in smaller.columns:
        if not _same(column, theirs.get(column.name, column)):
            raise SettingError(
                f"the models differ in their rows, or in how they read {column.name!r}"
            )
    for name, figure in smaller.risk_set_checks.items():
        if not np.isclose(figure, larger.risk_set_checks.get(name, figure), rtol=1e-9, atol=1e-6):
            raise SettingError(
                "the models differ in their sites, strata, times or weights, so they do not "
                "compare each event with the same rows"
            )
    if (df := larger.parameters - smaller.parameters) < 1:
        raise SettingError("the larger model has no more coefficients than the smaller")
    statistic = max(0.0, smaller.deviance - larger.deviance) / larger.dispersion
    added = tuple(term for term in larger.terms if _key(term) not in _keys(smaller))
    return LikelihoodRatio(statistic, df, float(stats.chi2.sf(statistic, df)), added)


def _key(term: str) -> frozenset[str]:
    """A term's set of factors, which is the same for a:b and b:a."""
    return frozenset(term.split(":"))


def _keys(model: Likelihood) -> set[frozenset[str]]:
    return set(map(_key, model.terms))


def _same(a: Column, b: Column) -> bool:
    close = np.allclose([a.mean, a.scale], [b.mean, b.scale], rtol=1e-12, atol=1e-10 * a.scale)
    return bool(close) and (a.kind, a.levels, a.counts) == (b.kind, b.levels, b.counts)
