"""The hand-overs that a review expects, against those of rehearsed studies.

Usage: python -m benchmarks.hand_overs
"""

import logging
import tempfile
import warnings
from pathlib import Path

import pandas as pd

from benchmarks.measure import print_table
from fedspan import Study
from fedspan.experiments import demo_study
from fedspan.study.hand_overs import usual_hand_overs
from fedspan.study.plan import Plan
from tests.support import heart

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


def analyses(event: str, number: str, gappy: str) -> dict[str, dict[str, object]]:
    def regression(model: str, formula: str, **settings: object) -> dict[str, object]:
        return {"model": f"Federated{model}", "settings": {"formula": formula, **settings}}

    def logistic(terms: str = "age + sex", model: str = "GLM", **settings: object):
        return regression(model, f"{event} ~ {terms}", family="binomial", **settings)

    def other(model: str, target: str | None, features: list[str], **settings: object):
        data = {"target": target, "features": features}
        return {"model": model, "data": data, "settings": settings}

    def personal(**settings: object) -> dict[str, object]:
        return other("PersonalizedClassifier", event, ["age", "sex"], **settings)

    def network(method: str, **settings: object) -> dict[str, object]:
        arguments = {"classes": 2, "inputs": 1, "hidden": [4]}
        settings["module"] = {"factory": "fedspan.neural:MLP", "arguments": arguments}
        settings["method"] = {"name": method, "head": "head"}
        return other("NeuralClassifier", event, ["age"], rounds=12, **settings)

    survival, plain = f"Surv({number}, {event}) ~ sex", {"secure": False}
    return {
        "Table 1": other("FederatedSummary", event, ["age", "sex"]),
        "Linear": regression("GLM", f"{number} ~ age + sex"),
        "Logistic": logistic(),
        "Logistic, plain sums": logistic() | plain,
        "With a spline": logistic("ns(age, df=3)"),
        "With `by_site`": logistic(by_site="age"),
        "With `impute`": logistic(f"age + {gappy}", impute=3),
        "With leave-site-out": logistic("age", validate="leave-site-out") | plain,
        "With `effect`": logistic(effect="sex"),
        "With `subgroups`": logistic(effect="sex", subgroups="I(age > 55)"),
        "With `propensity`": logistic("sex", propensity="sex ~ age"),
        "Cox": regression("Cox", survival),
        "With curves": regression("Cox", survival, curves="sex"),
        "With `horizon`": regression("Cox", survival, horizon=150),
        "Linear mixed": regression("Mixed", f"{number} ~ age + sex"),
        "Logistic mixed": logistic(model="Mixed"),
        "PCA": other("FederatedPCA", None, ["age", number]),
        "Personalised": personal(),
        "With `nonlinear = false`": personal(nonlinear=False),
        "With `holdout`": personal(holdout=0.25),
        "Network, 12 rounds": network("FedRep", lr=1e-4, holdout=0.25),
        "With `Auto`": network("Auto", lr=1e-4),
        "And a search for `lr`": network("Auto"),
    }


def hand_overs(plan: dict[str, object], table: pd.DataFrame) -> int:
    with tempfile.TemporaryDirectory() as folder:
        files = heart.write_files(dict(iter(table.groupby(level=0))), Path(folder))
        return Study(plan).run(files).n_exchanges + 1


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable()
    hospitals = pd.concat(heart.hospitals(SHARED)).query("chol != 0")
    demo = pd.concat(demo_study.hospital_tables(0))
    demo["cholesterol"] = demo["cholesterol"].mask(demo["patient_id"] % 9 == 0)
    for_demo, rows = analyses("died", "days", "cholesterol"), []
    for name, given in analyses("disease", "thalach", "chol").items():
        plan = Plan.parse(given)
        fewest, most = usual_hand_overs(plan, plan.analyses[0])
        taken = hand_overs(given, hospitals), hand_overs(for_demo[name], demo)
        rows.append((name, f"{fewest} to {most}", *taken))
    print_table(("Analysis", "Expected", "Heart disease", "Demo"), rows)


if __name__ == "__main__":
    main()
