"""A model uses each role that it is given, or refuses it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan import Reply, Sites, Study, site_step
from fedspan.core.errors import FedspanWarning, SettingError
from fedspan.estimators import ESTIMATORS

NETWORK = {"module": {"factory": "fedspan.neural:MLP", "arguments": {"classes": 2, "inputs": 2}}}
SETTINGS = {
    "NeuralClassifier": NETWORK,
    "NeuralRegressor": NETWORK,
    "FederatedCox": {"formula": "Surv(days, y) ~ x + z"},
}
COLUMNS = {"site": "site", "target": "y", "features": ["x", "z"]}
WEIGHTED = ("FederatedGLM", "FederatedCox", "FederatedMixed", "FederatedSummary")
TABLE = {"name": "table", "model": "FederatedSummary"}
LINE = {"name": "line", "model": "FederatedGLM", "settings": {"formula": "y ~ x"}}


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(150, 3)), columns=["x", "z", "y"])
    number = np.arange(150)
    return rows.assign(w=rng.integers(1, 5, 150), patient=number % 75, site=number % 3)


@pytest.fixture
def path(table, tmp_path):
    table.to_csv(tmp_path / "rows.csv", index=False)
    return tmp_path / "rows.csv"


def plan(model, settings=None, **data):
    if model.startswith("Neural"):
        pytest.importorskip("torch")
    settings = SETTINGS.get(model, {}) | (settings or {})
    return Study({"model": model, "data": COLUMNS | data, "settings": settings})


@pytest.mark.parametrize("model", ESTIMATORS)
@pytest.mark.parametrize("role", ["wieght", "y", "site"])
def test_every_model_refuses_a_role_that_none_has(model, role):
    with pytest.raises(SettingError, match=f"cannot use the role '{role}'"):
        plan(model, roles={role: "w"})


@pytest.mark.parametrize("model", [name for name in ESTIMATORS if name not in WEIGHTED])
def test_a_model_without_weights_refuses_them(model):
    with pytest.raises(SettingError, match="cannot use the role 'weight': it has no roles"):
        plan(model, roles={"weight": "w"})


@pytest.mark.parametrize("model", WEIGHTED[:3])
def test_imputing_is_refused_where_incomplete_rows_are_dropped(model):
    plan(model, complete=True, roles={"weight": "w"})
    with pytest.raises(SettingError, match="complete drops the rows that impute would fill"):
        plan(model, {"impute": 5}, complete=True)


@pytest.mark.parametrize(
    ("model", "setting"),
    [
        ("FederatedPCA", "scale"),
        ("MatrixCompletion", "biases"),
        ("PersonalizedRegressor", "baselines"),
        ("NeuralClassifier", "shuffle"),
    ],
)
def test_the_text_false_is_not_taken_for_true(model, setting):
    with pytest.raises(SettingError, match=f"{setting} must be true or false, not 'false'"):
        plan(model, {setting: "false"})


@dataclass(frozen=True)
class Weights:
    @site_step("weights.add", sends={"weight": fedspan.Sum()})
    def add(self, cohort):
        return Reply(send={"weight": float(cohort.rows["weight"].sum())})


@dataclass
class TotalWeight(fedspan.CustomAnalysis):
    roles = ("weight",)

    def compute(self, federation):
        return federation.sum(Weights().add)


def test_an_analysis_of_ones_own_declares_its_roles(table, path):
    fitted = TotalWeight().fit(Sites(path, site="site", roles={"weight": "w"}))
    assert fitted.result_["weight"] == table["w"].sum()
    with pytest.raises(SettingError, match="'cluster': its roles are weight"):
        TotalWeight().fit(Sites(path, site="site", roles={"cluster": "patient"}))


@pytest.mark.parametrize("secure", [False, True])
def test_a_table_takes_only_the_weight_of_a_plans_roles(table, path, secure):
    data = {"site": "site", "roles": {"weight": "w", "cluster": "patient"}}
    results = Study({"data": data, "analysis": [TABLE, LINE], "secure": secure}).run(path)
    means = results["table"].table_.query("part == 'all'").set_index("column")["mean"]
    assert list(means.index) == ["x", "z", "y"]
    np.testing.assert_allclose(means, np.average(table[means.index], 0, table["w"]))
    direct = fedspan.FederatedGLM(formula="y ~ x").fit(Sites(path, **data))
    np.testing.assert_allclose(results["line"].coef_table(), direct.coef_table())


def test_a_shared_role_is_never_lost_in_silence():
    pca = {"name": "pca", "model": "FederatedPCA"}
    weighted = {"roles": {"weight": "w"}}
    with pytest.raises(SettingError, match=r"'pca'.* cannot use the role 'weight'"):
        Study({"data": weighted, "analysis": [LINE, pca]})
    Study({"data": weighted, "analysis": [LINE, pca | {"data": {"roles": {}}}]})
    for analyses in ([TABLE], [TABLE, LINE], [TABLE, LINE | {"data": weighted}]):
        with pytest.raises(SettingError, match="cannot use the role 'wieght'"):
            Study({"data": {"roles": {"wieght": "w"}}, "analysis": analyses})
    with pytest.warns(FedspanWarning, match="'line' is not weighted by 'w'"):
        Study({"data": weighted, "analysis": [LINE | {"data": {"roles": {"cluster": "id"}}}]})


def test_roles_are_a_table():
    data = {"roles": ["weight"]}
    for given in ({"data": data, "analysis": [LINE]}, {"analysis": [LINE | {"data": data}]}):
        with pytest.raises(SettingError, match="roles must be a table"):
            Study(given)


def test_a_rehearsal_cannot_depart_from_its_plan(path):
    with pytest.raises(SettingError, match=r"a keyword for reading files .* not 'where'"):
        Study({"analysis": [LINE]}).run(path, where="x > 0")
