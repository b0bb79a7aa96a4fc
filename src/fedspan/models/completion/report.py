"""The report of a `MatrixCompletion`. It shows items and sums, and no user."""

from typing import Any

import numpy as np

from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array
from fedspan.models.completion.result import FittedCompletion
from fedspan.report import sections
from fedspan.report.blocks import Block, Page, Plot, Section, Table, counted, format_cell

_MAX_FACTORS = 5
_LISTED = 10


def summary(record: RunRecord) -> dict[str, Any]:
    fit = FittedCompletion.of(record)
    return {
        **{name: getattr(fit, name) for name in ("solver", "users", "training_rmse")},
        "items": len(fit.item_ids),
        "rank": record.settings["rank"],
        "factor_spreads": _factors(fit)[0].tolist(),
        **({"test": fit.test} if fit.test else {}),
    }


def page(record: RunRecord) -> Page:
    fit = FittedCompletion.of(record)
    spreads, loadings = _factors(fit)
    # A study's report names no item that few have rated.
    named = np.flatnonzero(fit.item_counts >= record.training.get("readers", {}).get("floor", 0))
    users, items = counted(fit.users, "user"), counted(len(fit.item_ids), "item")
    filled = record.n_rows / (fit.users * len(fit.item_ids))
    verdict = f"Fitted {users} and {items}"
    if test := fit.test:
        verdict += (
            f". On {counted(test['rows'], 'test rating')} the RMSE is {format_cell(test['rmse'])}, "
            f"against {format_cell(test['rmse_of_mean'])} for the test ratings' own mean."
        )
    else:
        verdict += "; give --test to learn the error on new ratings."
    used = int(np.sum(spreads > 0.05 * fit.training_rmse))
    lead = [
        f"{sections.data_sentence(record)} They fill {100 * filled:.3g}% of the matrix.",
        f"The RMSE on the training rows is {format_cell(fit.training_rmse)}. The ratings "
        f"support {used} of the {counted(len(spreads), 'factor')}. Solver: {fit.solver}.",
    ]
    if not record.training["converged"]:
        lead.append(f"The solver did not converge: {record.training['reason']}.")
    curves = {"noise": "noise / spread of the ratings", "residual": "residual"}
    return Page(
        "Matrix completion",
        verdict,
        lead,
        [
            Section("Factors", [_scree(spreads), *_loadings(fit, named, loadings[named, :used])]),
            Section("Items", [_best_liked(fit, named)]),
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
        _methods(fit, record.settings),
    )


def _methods(fit: FittedCompletion, settings: dict[str, Any]) -> str:
    biases = ", plus a bias for the user and one for the item" if settings["biases"] else ""
    solver = "alternating least squares" if fit.solver == "als" else "projected gradient steps"
    shrinkage = "shrinkage learned by variational Bayes"
    if (ridge := settings["ridge"]) != "auto":
        shrinkage = f"a ridge penalty of {ridge:g}" if ridge else "no penalty"
    text = (
        f"A rating was modelled as the product of a user's and an item's factors, of rank at most "
        f"{settings['rank']}{biases}. The model was fitted by {solver}, with {shrinkage}."
    )
    if fit.test:
        text += f" Its error was measured on {counted(fit.test['rows'], 'test rating')}."
    return text


def _items(fit: FittedCompletion) -> Array:
    """Each item's bias and factors."""
    return fit.items[:, 1 : len(fit.user_average) + 1]


def _factors(fit: FittedCompletion) -> tuple[Array, Array]:
    """The factors, turned to be uncorrelated: the spread of ratings from each, and its loadings."""
    values, axes = np.linalg.eigh(fit.user_covariance)
    effects = _items(fit)[:, 1:] @ (axes * np.sqrt(np.maximum(values, 0)))
    weights = fit.item_counts / fit.item_counts.sum()
    effects = fit.scale * (effects - weights @ effects)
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


def _loadings(fit: FittedCompletion, named: Array, loadings: Array) -> list[Block]:
    if not loadings.size:
        return []
    names = [fit.item_ids[i] for i in named]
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


def _best_liked(fit: FittedCompletion, named: Array) -> Table:
    items, average = _items(fit), fit.user_average
    ratings = items[:, 0] + average[0] + items[:, 1:] @ average[1:]
    ratings = fit.center + fit.scale * ratings
    rows = [
        (fit.item_ids[i], fit.item_counts[i], ratings[i])
        for i in named[np.argsort(-ratings[named], kind="stable")[:_LISTED]]
    ]
    return Table(("Best-liked item", "Ratings", "An average user would give"), rows)
