"""The tables and sentences that compare an effect across the sites."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NotRequired, TypedDict

import numpy as np
import pandas as pd

from fedspan.core.errors import SettingError
from fedspan.data.cells import sort_labels
from fedspan.data.columns import find_column, match_column
from fedspan.data.formula import Formula
from fedspan.regression.tables import coefficient_table, number, p_clause

#: By site and then by coefficient, the site's own estimate and standard error.
SiteEstimates = Mapping[str, Mapping[str, Sequence[float]]]


class Heterogeneity(TypedDict):
    #: How many sites could estimate the effect alone.
    sites: int
    #: The inverse-variance mean of their estimates, and its standard error.
    mean: float | None
    std_err: float | None
    #: Cochran's Q.
    q: float
    #: The variance of the sites' true effects, and the random-effects mean. Older runs lack them.
    tau_squared: NotRequired[float]
    random_mean: NotRequired[float | None]
    random_std_err: NotRequired[float | None]


def find_coefficients(
    wanted: str | Sequence[str], names: Sequence[str], terms: Mapping[str, Sequence[int]]
) -> list[int]:
    """The positions of coefficients that are asked for by their own name or by their term's."""
    known = {name: [place] for place, name in enumerate(names)} | dict(terms)
    asked = [wanted] if isinstance(wanted, str) else wanted
    labels = (label for name in asked for label in _labels(name, known))
    return list(dict.fromkeys(place for label in labels for place in known[label]))


def _labels(name: str, known: Collection[str]) -> list[str]:
    """The model's labels for a term as a formula has it: "I(age > 65)" for I(age>65)."""
    if match_column(known, name) is None:
        by_factors = {frozenset(label.split(":")): label for label in known}
        with suppress(SettingError, KeyError):
            if terms := Formula(name).terms:
                return [by_factors[frozenset(f.label for f in term)] for term in terms]
    return [find_column(list(known), name, "the model")]


def by_site_table(
    estimates: SiteEstimates, name: str, level: float = 0.95, ratio: bool = False
) -> pd.DataFrame:
    """One coefficient at each site that is not withheld; NaN where it has no estimate."""
    sites = sort_labels(list(estimates))
    pairs = np.array([estimates[site].get(name, (np.nan, np.nan)) for site in sites], float)
    values, errors = pairs.reshape(-1, 2).T
    index = pd.Index(sites, name="site")
    return coefficient_table(index, values, errors, level, ratio=ratio)


def heterogeneity_table(found: Mapping[str, Heterogeneity]) -> pd.DataFrame:
    """One row a coefficient, as `Regression.heterogeneity` lists it."""
    from scipy import stats

    table = pd.DataFrame.from_dict(dict(found), orient="index").rename_axis("term")
    random = table.reindex(columns=["tau_squared", "random_mean", "random_std_err"]).astype(float)
    table = table[["sites", "mean", "std_err", "q"]].astype({"mean": float, "std_err": float})
    table["q"] = table["q"].where(table["sites"] > 1)
    table["df"] = (table["sites"] - 1).clip(lower=0)
    table["p_value"] = stats.chi2.sf(table["q"], table["df"])
    table["i_squared"] = (1 - table["df"] / table["q"]).clip(lower=0)
    # Where a new site's effect should lie (Higgins, Thompson and Spiegelhalter 2009).
    spread = np.sqrt(random["tau_squared"] + random["random_std_err"] ** 2)
    reach = stats.t.isf(0.025, table["sites"] - 2) * spread
    random["prediction_low"] = random["random_mean"] - reach
    random["prediction_high"] = random["random_mean"] + reach
    return table.join(random.where(table["sites"] > 1))


def heterogeneity_sentences(found: Mapping[str, Heterogeneity], n_sites: int) -> list[str]:
    if not found:
        return []
    sentences = []
    for row in heterogeneity_table(found).itertuples():
        if row.sites < 2:
            sentences.append(f"Fewer than two sites can estimate {row.Index!r} alone.")
            continue
        among = f"the {row.sites:,} of {n_sites:,} sites that can estimate it alone"
        sentences.append(
            f"Heterogeneity of {row.Index!r} over "
            f"{among if row.sites < n_sites else f'{n_sites:,} sites'}: Q {number(row.q)} on "
            f"{row.df:,} df, {p_clause(row.p_value)}, I² {row.i_squared:.0%}."
        )
        if not np.isnan(row.prediction_low):
            sentences[-1] += (
                f" With random effects, τ² is {number(row.tau_squared, 3)}, and the 95% prediction "
                f"interval for a new site's coefficient is {number(row.prediction_low, 3)} to "
                f"{number(row.prediction_high, 3)}."
            )
    return sentences
