"""No small count follows from all that a random plan exports, even by integer programming.

The reader knows nothing of the gate. Its unknowns are the people with each combination of values.
"""

from itertools import combinations, product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import LinearConstraint, milp

from fedspan import Study
from fedspan.report.blocks import Hidden, Table, format_cell
from fedspan.study import report

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

VALUES = {
    "sex": ["F", "M"],
    "age": [50, 70],
    "arm": ["drug", "placebo"],
    "stage": ["a", "b", "c", None],
    "died": ["0", "1"],
}
KINDS = pd.DataFrame(product(*VALUES.values()), columns=list(VALUES))
FILTERS = ["sex == 'F'", "sex != 'F'", "age >= 65", "age < 65", "sex == 'F' and age >= 65"]
RANGES = {"<5": (0, 4), "*": (5, np.inf)}


def random_study(seed, folder):
    random = np.random.default_rng(seed)
    shares = {"stage": [0.55, 0.25, 0.1, 0.1], "died": [0.85, 0.15]}
    rows = pd.DataFrame({c: random.choice(v, 240, p=shares.get(c)) for c, v in VALUES.items()})
    rows.assign(site=np.arange(240) % 3).to_csv(folder / "rows.csv", index=False)
    analyses = []
    for number, where in enumerate([None, *random.choice(FILTERS, 3, replace=False).tolist()]):
        data = {"features": ["stage", "died"]} | ({"where": where} if where else {})
        data |= {"target": str(random.choice(["arm", "sex"]))} if random.random() < 0.6 else {}
        analyses.append({"name": f"t{number}", "model": "FederatedSummary", "data": data})
    settings = {"formula": "died ~ stage", "family": "binomial"}
    analyses.append({"name": "model", "model": "FederatedGLM", "settings": settings})
    book = {"fields": [{"name": "stage", "categories": ["a", "b", "c"]}]}
    plan = {"data": {"site": "site", "codebook": book}, "analysis": analyses}
    return plan, Study(plan).run(folder / "rows.csv")


def exported_counts(plan, fitted):
    """Each count in the exports, as the kinds of people whom it counts and the text of its cell."""
    page = report.page(fitted._record)
    blocks = [block for section in page.sections for block in section.blocks]
    tables = {block.caption: block.exact for block in blocks if isinstance(block, Table)}
    for analysis in plan["analysis"][:-1]:
        if analysis["name"] not in fitted:
            continue
        data, exact = analysis["data"], tables[f"{analysis['name']}: Characteristics"]
        selected = KINDS.eval(data.get("where", "age > 0"))
        lines = [dict(zip(exact.columns, row, strict=True)) for row in exact.rows]
        for line in lines:
            column, is_group = KINDS[line["column"]], line["split"] == "group"
            part = selected & (KINDS[data["target"]] == line["part"] if is_group else True)
            named = [other["level"] for other in lines if other["column"] == line["column"]]
            others = column.notna() & ~column.isin(named)
            level = others if line["level"] == "(rare levels)" else column == line["level"]
            yield from [(part, line["rows"]), (part & column.isna(), line["missing"])]
            yield part & level, line["count"]
            if "(rare levels)" not in named:
                yield part & others, 0
    if "model" in fitted:
        # Odds ratios and their errors are taken to give all the cells that they compare.
        shown = report.summary(fitted._record, Path())
        counts = fitted["model"]._fitted.cell_counts
        yield KINDS["stage"].notna(), counts.sum()
        for place, line in enumerate(shown["analyses"]["model"]["coefficients"]):
            for level, died in product({0, place} if line["coef"] == line["coef"] else (), (0, 1)):
                cell = (KINDS["stage"] == "abc"[level]) & (KINDS["died"] == str(died))
                yield cell, counts[level, died]


def worked_out(counts):
    """The sets of up to three columns' values that must hold one and the same small number."""
    ranges = [RANGES[str(n)] if isinstance(n, Hidden) else (n, n) for _, n in counts]
    known = LinearConstraint(np.array([kinds for kinds, _ in counts], float), *np.array(ranges).T)

    def solution(aim):
        return milp(aim, integrality=1, constraints=known).x.round()

    sets = {
        tuple(zip(columns, values, strict=True)): (
            KINDS[list(columns)].fillna("") == [*values]
        ).all(axis=1)
        for size in (1, 2, 3)
        for columns in combinations(VALUES, size)
        for values in product(*([v or "" for v in VALUES[c]] for c in columns))
    }
    sets |= {
        f"cell {place}": kinds for place, (kinds, n) in enumerate(counts) if format_cell(n) == "<5"
    }
    matrix = np.array(list(sets.values()), float)
    first = matrix @ solution(np.zeros(len(KINDS)))
    # No one with a missing value is no secret.
    open_ = (first >= 5) | (first == 0) & [("stage", "") in name for name in map(list, sets)]
    for place, name in enumerate(sets):
        for sign in (-1, 1):
            if not open_[place]:
                open_ |= matrix @ solution(sign * matrix[place]) != first
        if not open_[place]:
            yield name, first[place]


@pytest.mark.parametrize("seed", [0, 3])
def test_no_small_count_follows_from_all_the_tables(seed, tmp_path):
    counts = list(exported_counts(*random_study(seed, tmp_path)))
    assert any(isinstance(n, Hidden) for _, n in counts)
    assert list(worked_out(counts)) == []


def test_the_same_reader_undoes_a_gate_that_hides_only_the_small_counts(tmp_path, monkeypatch):
    monkeypatch.setattr("fedspan.report.readers.suppression.Suppression.protect", lambda *_: [])
    assert any(worked_out(list(exported_counts(*random_study(0, tmp_path)))))
