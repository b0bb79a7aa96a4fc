"""The coefficient table that every regression gives, as numbers and as text."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from fedspan.core.checks import check_number
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array
from fedspan.report.blocks import Table


def coefficient_table(
    index: pd.Index,
    estimates: Array,
    errors: Array,
    level: float = 0.95,
    freedom: float | Array | None = None,
    ratio: bool = False,
) -> pd.DataFrame:
    """Wald tests and intervals: by t with `freedom`, else by z. `ratio` adds their exponentials."""
    from scipy import stats

    check_number("level", level, above=0, below=1)
    distribution = stats.norm() if freedom is None else stats.t(freedom)
    with np.errstate(all="ignore"):
        statistics = estimates / errors
        half_width = distribution.isf((1 - level) / 2) * errors
        table = {
            "coef": estimates,
            "std_err": errors,
            "statistic": statistics,
            "p_value": 2 * distribution.sf(np.abs(statistics)),
            "ci_low": estimates - half_width,
            "ci_high": estimates + half_width,
        }
        if ratio:
            sources = {"ratio": "coef", "ratio_low": "ci_low", "ratio_high": "ci_high"}
            table |= {name: np.exp(table[source]) for name, source in sources.items()}
    return pd.DataFrame(table, index=index)


def joint_tests(
    estimates: Array,
    covariance: Array | None,
    terms: Mapping[str, Sequence[int]],
    freedom: float | None = None,
    test: Callable[[Array], tuple[float, float]] | None = None,
) -> pd.DataFrame:
    """For each term of several columns, Wald's test that all its coefficients are 0.

    It is by χ², or with `freedom` by F. A coefficient that is NaN is left out. `test` may give
    the F statistic and its denominator's degrees of freedom for the columns at some positions.
    """
    from scipy import stats

    rows = {}
    for term, columns in terms.items():
        places = np.array([place for place in columns if not np.isnan(estimates[place])], int)
        if covariance is None or len(columns) < 2 or not len(places):
            continue
        df, block = len(places), covariance[np.ix_(places, places)]
        statistic, denominator = np.nan, freedom or np.inf
        if (block.diagonal() > 0).all():
            errors = np.sqrt(block.diagonal())
            correlations, z = block / np.outer(errors, errors), estimates[places] / errors
            # Fewer clusters than columns leave the covariance singular.
            if np.linalg.eigvalsh(correlations)[0] > 1e-13:
                own = z @ np.linalg.solve(correlations, z) / df, denominator
                statistic, denominator = test(places) if test else own
        if np.isinf(denominator):
            rows[term] = df, np.nan, df * statistic, stats.chi2.sf(df * statistic, df)
        else:
            rows[term] = df, denominator, statistic, stats.f.sf(statistic, df, denominator)
    names = ["df", "df_denominator", "statistic", "p_value"]
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="term"), names)


def joint_sentences(tests: pd.DataFrame) -> list[str]:
    def test(df: int, denominator: float, statistic: float, p: float) -> str:
        name = f"χ²({df})" if math.isnan(denominator) else f"F({df}, {denominator:.0f})"
        return f"{name} {number(statistic)}, {p_clause(p)}"

    found = tests.dropna(subset="statistic").itertuples()
    return [f"Joint test of {term!r}: {test(*figures)}." for term, *figures in found]


def printable_table(
    table: pd.DataFrame, ratio: str | None = None, statistic: str = "z", level: float = 0.95
) -> pd.DataFrame:
    """A coefficient table as text, without empty columns. `ratio` is what exp(coef) is called."""
    interval = f"{100 * level:g}% interval"

    def between(low: str, high: str) -> list[str]:
        pairs = zip(table[low], table[high], strict=True)
        return ["–" if math.isnan(a) else f"{number(a)} to {number(b)}" for a, b in pairs]

    columns = {table.index.name: list(table.index), "coef": [number(x, 5) for x in table["coef"]]}
    if inferred := table["std_err"].notna().any():
        columns |= {
            "std err": [number(x) for x in table["std_err"]],
            statistic: [f"{x:.2f}" if abs(x) < 1e6 else number(x, 3) for x in table["statistic"]],
            "p": [p_value(p) for p in table["p_value"]],
            interval: between("ci_low", "ci_high"),
        }
    if ratio:
        columns[ratio] = [number(x) for x in table["ratio"]]
        if inferred:
            columns[f"its {interval}"] = between("ratio_low", "ratio_high")
    return pd.DataFrame(columns)


def summary_text(
    record: RunRecord,
    description: str,
    n_obs: int,
    table: pd.DataFrame,
    remarks: Sequence[str],
    further: Sequence[Table] = (),
) -> str:
    """What a regression's `summary()` returns, around its `printable_table`."""
    dropped, sites = sum(record.training["dropped"].values()), record.n_sites
    lines = [
        description,
        f"Rows used: {n_obs:,}; dropped: {dropped:,}; sites: {sites:,}.",
        "",
        *([table.set_index("term").rename_axis(None).to_string(), ""] if len(table) else []),
        *(f"{pd.DataFrame(t.rows, columns=t.columns).to_string(index=False)}\n" for t in further),
        *dict.fromkeys(note for each in further for note in each.notes),
        *remarks,
    ]
    return "\n".join(lines)


def number(value: float, digits: int = 4) -> str:
    return "–" if math.isnan(value) else f"{value + 0.0:.{digits}g}"


def with_interval(figures: Iterable[float], is_ratio: bool) -> str:
    """An estimate and its interval's two ends, as a paper prints them."""
    estimate, low, high = figures
    if not 0 < high - low < math.inf:
        return number(estimate, 3)
    # Enough places to show the interval's width to two digits, and a small bound to two.
    places = max(2, 1 - math.floor(math.log10(min(high - low, low if is_ratio else 1) or 1)))
    form = f",.{places}f" if places <= 5 and max(abs(low), abs(high)) < 1e6 else ".3g"
    return f"{estimate:{form}} ({low:{form}} to {high:{form}})"


def rounded_p(p: float) -> str:
    return "–" if math.isnan(p) else "<0.001" if p < 0.001 else f"{p:.3f}"


def p_clause(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {rounded_p(p)}"


def p_value(p: float) -> str:
    return "<1e-300" if p < 1e-300 else number(p, 3)
