"""Several regressions in one table, as a paper prints them."""

from collections.abc import Mapping

import pandas as pd

from fedspan.core.runfolder import RunRecord
from fedspan.regression.estimator import stored_fit
from fedspan.regression.nesting import nested_tests
from fedspan.regression.tables import rounded_p, with_interval
from fedspan.report.blocks import Block, Section, Table


def side_by_side(records: Mapping[str, RunRecord]) -> Section:
    """A row for each term, and for each model its estimate, interval and p-value."""
    fits = {name: fit for name, record in records.items() if (fit := stored_fit(record))}
    tables = {name: fit.table() for name, fit in fits.items()}
    terms = list(dict.fromkeys(term for table in tables.values() for term in table.index))
    counts = {name: _counts(record) for name, record in records.items()}
    counted = [c for c in ("Rows", "Events", "Sites") if any(c in own for own in counts.values())]
    text = pd.DataFrame({"Term": [*terms, *counted]})
    heads = ["Term"]
    for name, table in tables.items():
        estimate = fits[name].ratio or "coefficient"
        cells = {term: _cells(row) for term, row in table.iterrows()}
        column = [cells.get(term, ("", "")) for term in terms]
        column += [(counts[name].get(what, ""), "") for what in counted]
        text = pd.concat([text, pd.DataFrame(column)], axis=1)
        heads += [f"{name}: {estimate} (95% CI)", "p"]
    wide = pd.concat(tables, axis=1).reindex(terms)
    exact = Table(
        ["term", *(f"{name}: {column}" for name, column in wide.columns)],
        [[term, *row] for term, row in zip(terms, wide.to_numpy().tolist(), strict=True)],
    )
    blocks: list[Block] = [Table(heads, text.to_numpy().tolist(), heads[1:], exact)]
    if len({record.n_rows for record in records.values()}) > 1:
        blocks.append("The models use different rows, so their estimates differ for that too.")
    tests, notes = nested_tests(records)
    if len(tests):
        rows = [(*test[:-1], rounded_p(test[-1])) for test in tests.to_numpy().tolist()]
        columns = ("Smaller model", "Larger model", "Added terms", "χ²", "df", "p")
        numbers = Table(list(tests.columns), tests.to_numpy().tolist())
        blocks.append(
            Table(columns, rows, ["p"], numbers, "Likelihood-ratio tests of nested models")
        )
    return Section("The models side by side", [*blocks, *notes])


def _counts(record: RunRecord) -> dict[str, str]:
    events = record.facts.get("n_events")
    counts = {"Rows": record.n_rows, "Events": events, "Sites": record.n_sites}
    return {what: f"{count:,}" for what, count in counts.items() if count is not None}


def _cells(row: pd.Series) -> tuple[str, str]:
    names = (
        ["ratio", "ratio_low", "ratio_high"] if "ratio" in row else ["coef", "ci_low", "ci_high"]
    )
    return with_interval(row[names], "ratio" in row), rounded_p(row["p_value"])
