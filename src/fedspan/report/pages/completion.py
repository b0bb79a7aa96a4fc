"""The report of a `MatrixCompletion`. It shows items and sums, and no user."""

from typing import Any

import numpy as np

from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array
from fedspan.report import sections
from fedspan.report.blocks import Block, Page, Plot, Section, Table, counted, format_cell

_MAX_FACTORS = 5
_LISTED = 10


def summary(record: RunRecord) -> dict[str, Any]:
    facts = record.facts
    return {
        **{name: facts[name] for name in ("solver", "users", "training_rmse")},
        "items": len(facts["items"]),
        "rank": record.settings["rank"],
        "factor_spreads": _factors(record)[0].tolist(),
        **({"test": facts["test"]} if "test" in facts else {}),
    }


def page(record: RunRecord) -> Page:
    facts, (spreads, loadings) = record.facts, _factors(record)
    users, items = counted(facts["users"], "user"), counted(len(facts["items"]), "item")
    filled = record.n_rows / (facts["users"] * len(facts["items"]))
    verdict = f"Fitted {users} and {items}"
    if test := facts.get("test"):
        verdict += (
            f". On {counted(test['rows'], 'test rating')} the RMSE is {format_cell(test['rmse'])}, "
            f"against {format_cell(test['rmse_of_mean'])} for the test ratings' own mean."
        )
    else:
        verdict += "; give --test to learn the error on new ratings."
    used = int(np.sum(spreads > 0.05 * facts["training_rmse"]))
    lead = [
        f"{sections.data_sentence(record)} They fill {100 * filled:.3g}% of the matrix.",
        f"The RMSE on the training rows is {format_cell(facts['training_rmse'])}. The ratings "
        f"support {used} of the {counted(len(spreads), 'factor')}. Solver: {facts['solver']}.",
    ]
    if not record.training["converged"]:
        lead.append(f"The solver did not converge: {record.training['reason']}.")
    curves = {"noise": "noise / spread of the ratings", "residual": "residual"}
    return Page(
        "Matrix completion",
        verdict,
        lead,
        [
            Section("Factors", [_scree(spreads), *_loadings(record, loadings[:, :used])]),
            Section("Items", [_favourites(record)]),
            sections.convergence_section(record, curves),
            sections.traffic_section(record),
            Section(
                "What an update reveals",
                [
                    "A site's update shows which items its users rated, and how often. Where a "
                    "site is one user, or an item has one rater there, it gives away the ratings "
                    "too. User ids are never sent, unless they are the sites' names."
                ],
            ),
        ],
    )


def _items(record: RunRecord) -> Array:
    """Each item's bias and factors."""
    return record.shared["items"][:, 1 : record.settings["rank"] + 2]


def _factors(record: RunRecord) -> tuple[Array, Array]:
    """The factors, turned to be uncorrelated: the spread of ratings from each, and its loadings."""
    values, axes = np.linalg.eigh(record.shared["user_covariance"])
    effects = _items(record)[:, 1:] @ (axes * np.sqrt(np.maximum(values, 0)))
    weights = record.shared["item_counts"] / record.shared["item_counts"].sum()
    effects = record.facts["scale"] * (effects - weights @ effects)
    variances, turn = np.linalg.eigh((effects.T * weights) @ effects)
    return np.sqrt(np.maximum(variances[::-1], 0)), effects @ turn[:, ::-1]


def _scree(spreads: Array) -> Plot:
    def draw(figure: Any) -> None:
        axes = figure.subplots()
        axes.bar(np.arange(1, len(spreads) + 1), spreads)
        axes.set(xlabel="factor", ylabel="standard deviation, in ratings")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)

    caption = "Scree plot: how much each factor moves the ratings, beyond users' and items' means."
    return Plot(caption, draw, (7.5, 2.8))


def _loadings(record: RunRecord, loadings: Array) -> list[Block]:
    if not loadings.size:
        return []
    names = record.facts["items"]
    count = max(1, min(4, len(names) // 2))

    def ends(column: Array) -> list[str]:
        order = np.argsort(column)
        return [
            ", ".join(f"{names[i]} ({column[i]:+.2f})" for i in end[:count])
            for end in (order[::-1], order)
        ]

    return [
        "The items that load most on each factor. A user who is one standard deviation along it "
        "rates them higher or lower by the amount shown.",
        Table(
            ("Factor", "One end", "The other end"),
            [(j + 1, *ends(column)) for j, column in enumerate(loadings.T[:_MAX_FACTORS])],
        ),
    ]


def _favourites(record: RunRecord) -> Table:
    facts, items, average = record.facts, _items(record), record.shared["user_average"]
    ratings = items[:, 0] + average[0] + items[:, 1:] @ average[1:]
    ratings = facts["center"] + facts["scale"] * ratings
    rows = [
        (facts["items"][i], record.shared["item_counts"][i], ratings[i])
        for i in np.argsort(-ratings, kind="stable")[:_LISTED]
    ]
    return Table(("Best-liked item", "Ratings", "An average user would give"), rows)
