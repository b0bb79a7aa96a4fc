"""The four heart-disease hospitals as separate commands over Flower, against the local engine.

Usage: PYTHONPATH=. python benchmarks/flower_hospitals.py DATA_FOLDER [STUDY ...]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from measure import print_table

import fedspan
from tests.support import glm_cases
from tests.support.consortium import Consortium

GLM = {"model": "FederatedGLM", "settings": {"family": "binomial"}}
NETWORK = {
    "factory": "fedspan.neural:MLP",
    "arguments": {"classes": 2, "inputs": 10, "hidden": [16]},
}
STUDIES = {
    "glm": GLM,
    "personalised": {
        "model": "PersonalizedClassifier",
        "settings": {"nonlinear": False, "holdout": 0.25},
    },
    "neural": {
        "model": "NeuralClassifier",
        "settings": {
            "module": NETWORK,
            "method": {"name": "FedRep", "head": "head"},
            "rounds": 20,
            "lr": 0.05,
            "holdout": 0.25,
        },
    },
    "resumed": GLM | {"settings": {"family": "binomial", "solver": "fedsplit"}},
}
KILLED_IN_ROUND = 5


def deploy(name: str, case: glm_cases.Case, folder: Path) -> list[object]:
    X = (case.X - case.X.mean()) / case.X.std() if name == "neural" else case.X
    tables = dict(iter(X.assign(disease=case.y).groupby(case.sites)))
    with Consortium(folder, tables, data={"target": "disease"}, **STUDIES[name]) as study:
        started = time.perf_counter()
        study.run()
        for site in tables:
            study.join(site, "--min-level-count", 1)
        if name == "resumed":
            study.wait_for_round(study.sites[0], KILLED_IN_ROUND)
            study.kill("coordinator")
            study.start("coordinator", "resume", "run")
        study.finish()
        elapsed = time.perf_counter() - started
        print(study.output("coordinator"), file=sys.stderr)

    files = {site: folder / site / "data.csv" for site in tables}
    plan = fedspan.Study(study.coordinator / "study.toml")
    (local,) = plan.run(list(files.values()), min_level_count=1).values()
    gaps = []
    for site, file in files.items():
        rows = pd.read_csv(file).drop(columns="disease")
        own = fedspan.load(study.home(site) / "run").predict_proba(rows)
        gaps.append(np.abs(own - local.predict_proba(rows, sites=site)).max())
    shared = fedspan.load(study.coordinator / "run")
    pooled = ""
    if STUDIES[name]["model"] == "FederatedGLM":
        pooled = f"{glm_cases.disagreement(shared.coef_table(), case.pooled())[0]:.0e}"
    sent = max(sum(line["bytes"] for line in study.sent(site)) for site in tables)
    return [
        name,
        shared.n_exchanges_,
        f"{elapsed:.0f}",
        f"{sent / 1e3:.0f}",
        f"{max(gaps):.0e}",
        pooled,
    ]


def main(data: Path, names: list[str]) -> None:
    case = glm_cases.real(data, "heart_disease")
    columns = ["Study", "Exchanges", "Seconds", "kB from a site", "Gap to local", "Gap to pooled"]
    with tempfile.TemporaryDirectory() as folder:
        print_table(columns, (deploy(name, case, Path(folder, name)) for name in names or STUDIES))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
