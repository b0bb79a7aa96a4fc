"""A fit in words and as a printable table, for `summary()`, the terminal and the report."""

import math

import pandas as pd

from fedspan.core.runfolder import RunRecord
from fedspan.estimators.glm.cautions import cautions
from fedspan.estimators.glm.inference import coefficient_table

_ERRORS = {"classical": "classical", "robust": "robust (HC0)", "cluster": "clustered by site"}
_SOLVERS = {"newton": "federated Newton", "fedsplit": "FedSplit"}
#: Counts that vary this much more than a Poisson model allows deserve a remark.
OVERDISPERSED = 1.5


def model_sentence(record: RunRecord) -> str:
    facts, settings = record.facts, record.settings
    outcome = repr(facts["schema"]["target"]["name"])
    if facts["classes"]:
        outcome += f" = {facts['classes'][1]!r}"
    extras = [f"{role} {name!r}" for role, name in facts["roles"].items()]
    extras += ["site effects"] * settings["site_effects"]
    if settings["alpha"]:
        kind = {0: "ridge", 1: "lasso"}.get(settings["l1_ratio"], "elastic net")
        share = f", l1_ratio {settings['l1_ratio']:g}" * (kind == "elastic net")
        extras.append(f"{kind} penalty (alpha {settings['alpha']:g}{share})")
    text = f"{settings['family'].capitalize()} regression of {outcome}, {facts['link']} link"
    return ", ".join([text, *extras]) + "."


def fit_sentences(record: RunRecord) -> list[str]:
    facts, settings, training = record.facts, record.settings, record.training
    figures = [f"Deviance {_number(facts['deviance'], 7)}"]
    if facts["df_resid"] >= 0:
        figures[0] += f" on {facts['df_resid']:,} degrees of freedom"
    if facts["aic"] is not None:
        figures.append(f"AIC {_number(facts['aic'], 7)}")
    if facts["dispersion"] not in (None, 1):
        figures.append(f"dispersion {_number(facts['dispersion'])}")

    if facts["cov_type"]:
        errors = f"Standard errors are {_ERRORS[facts['cov_type']]}."
    else:
        errors = f"No standard errors: {facts['no_standard_errors']}."
    spread = facts["pearson_ratio"] or 0
    if (settings["family"], facts["cov_type"]) == (
        "poisson",
        "classical",
    ) and spread > OVERDISPERSED:
        errors += (
            f" The counts vary {spread:.1f} times as much as a Poisson model allows, so these are"
            " too small: robust ones allow for that."
        )

    rounds = len(training["history"])
    solver = f"Solver: {_SOLVERS[facts['solver']]}"
    if settings["solver"] == "auto":
        width = len(facts["terms"])
        solver += f" (the cheaper for {width:,} coefficient{'s' * (width != 1)})"
    if facts["finished_by"] != facts["solver"]:
        solver += ", then Newton where the loss became flat"
    outcome = "converged in" if training["converged"] else "did not converge in"
    solver += f"; {outcome} {rounds:,} round{'s' * (rounds != 1)}."
    return ["; ".join(figures) + ".", errors, solver]


def printable_table(record: RunRecord, table: pd.DataFrame, level: float = 0.95) -> pd.DataFrame:
    """A table of estimates as text, without the columns that are empty."""
    facts, interval = record.facts, f"{100 * level:g}% interval"

    def between(low: str, high: str) -> list[str]:
        pairs = zip(table[low], table[high], strict=True)
        return ["–" if math.isnan(a) else f"{_number(a)} to {_number(b)}" for a, b in pairs]

    columns = {table.index.name: list(table.index), "coef": [_number(x, 5) for x in table["coef"]]}
    if inferred := table["std_err"].notna().any():
        columns |= {
            "std err": [_number(x) for x in table["std_err"]],
            "z" if facts["degrees_of_freedom"] is None else "t": [
                f"{x:.2f}" if abs(x) < 1e6 else _number(x, 3) for x in table["statistic"]
            ],
            "p": ["<1e-300" if p < 1e-300 else _number(p, 3) for p in table["p_value"]],
            interval: between("ci_low", "ci_high"),
        }
    if "ratio" in table:
        columns[facts["ratio"]] = [_number(x) for x in table["ratio"]]
        if inferred:
            columns[f"its {interval}"] = between("ratio_low", "ratio_high")
    return pd.DataFrame(columns)


def reference_levels(record: RunRecord) -> dict[str, str]:
    """The level that each categorical column's coefficients compare with."""
    terms = set(record.facts["terms"])
    return {
        column["name"]: level
        for column in record.facts["schema"]["columns"]
        for level in column["levels"]
        if f"{column['name']}={level}" not in terms
    }


def reference_sentence(record: RunRecord) -> list[str]:
    references = [f"{name}={level}" for name, level in reference_levels(record).items()]
    return [f"Reference levels: {', '.join(references)}."] if references else []


def as_text(record: RunRecord, level: float) -> str:
    table = printable_table(record, coefficient_table(record, level), level)
    rows, dropped = record.training["rows"], record.training["dropped"]
    used = f"Rows used: {record.facts['n_obs']:,}; dropped: {sum(dropped.values()):,}"
    lines = [
        model_sentence(record),
        f"{used}; sites: {len(rows):,}.",
        "",
        table.set_index("term").rename_axis(None).to_string(),
        "",
        *reference_sentence(record),
        *fit_sentences(record),
        *(f"Warning: {message}." for message in cautions(record)),
    ]
    return "\n".join(lines)


def _number(value: float, digits: int = 4) -> str:
    return "–" if math.isnan(value) else f"{value + 0.0:.{digits}g}"
