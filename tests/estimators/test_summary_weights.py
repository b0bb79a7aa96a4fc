"""A weighted Table 1 against R's survey package."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan import FederatedSummary, Sites, Study, report
from fedspan.core.errors import DataError, SettingError

ROWS = pd.read_csv(Path(__file__).parents[1] / "fixtures" / "formulas" / "gaps.csv")
ROWS["w"] = ROWS["age"] % 7 * ROWS["dose"] / 3 + 0.25 * (ROWS["k"] == 1)
USED = ROWS[ROWS["w"] > 0]
DATA = {"site": "site", "target": "yn", "features": ["xm", "gm"], "roles": {"weight": "w"}}

#: For each subset p of svydesign(~1, weights = ~w, data = d[d$w > 0, ]), less the column's gaps:
#: svymean(~xm, p), sqrt(svyvar(~xm, p)), svyquantile(~xm, p, 1:3 / 4) and svymean(~gm, p).
FROM_SURVEY = {
    "all": [-0.143043315, 1.016925998, -0.958, -0.28, 0.71, 0.279032897, 0.37098692, 0.349980182],
    "no": [-0.14456723, 0.89609125, -0.941, -0.306, 0.724, 0.219312602, 0.346972177, 0.433715221],
    "yes": [-0.1414405, 1.136611751, -0.958, -0.28, 0.667, 0.335126826, 0.393543428, 0.271329746],
    "a": [-0.2939582, 0.833686519, -0.981, -0.365, 0.203, 0.242647059, 0.371848739, 0.385504202],
}


def figures(model, part):
    lines = model.table_[model.table_["part"] == part]
    return [*lines.iloc[0]["mean":"q3"], *lines["share"][1:]]


def in_memory(rows=ROWS, **settings):
    model = FederatedSummary(**settings)
    return model.fit(rows[["xm", "gm"]], rows["yn"], rows["site"], sample_weight=rows["w"])


@pytest.fixture
def path(tmp_path):
    ROWS.to_csv(tmp_path / "rows.csv", index=False)
    return tmp_path / "rows.csv"


def test_the_figures_are_those_of_survey_and_the_counts_of_people(path):
    model = in_memory(min_level_count=1)
    for part, expected in FROM_SURVEY.items():
        assert figures(model, part) == pytest.approx(expected, abs=2e-3)
        assert figures(model, part)[:2] == pytest.approx(expected[:2], rel=1e-6)
        assert figures(model, part)[5:] == pytest.approx(expected[5:], rel=1e-6)
    assert model.n_exchanges_ == 4
    levels = model.table_.query("column == 'gm' and part == 'all'")
    assert levels["count"].tolist() == USED.groupby("gm").size().tolist()
    assert levels["weighted_count"].tolist() == pytest.approx(
        USED.groupby("gm")["w"].sum().tolist()
    )
    assert set(levels["rows"]) == {181}
    # tableone's formulas, applied in R to those means, deviations and shares.
    smd = (0.14456723 - 0.141440495) / np.sqrt((0.89609125**2 + 1.136611751**2) / 2)
    assert model.differences_["groups"].tolist() == pytest.approx([smd, 0.365163421], rel=1e-6)
    from_file = FederatedSummary(min_level_count=1).fit(Sites(path, **DATA))
    pd.testing.assert_frame_equal(from_file.table_, model.table_)


def test_a_weighted_quartile_is_the_least_value_that_reaches_its_share():
    # svyquantile(~x, svydesign(~1, weights = ~rep(1, 8), data = data.frame(x = 3:10)), 1:3 / 4)
    model = FederatedSummary().fit(pd.DataFrame({"x": range(3, 11)}), sample_weight=[0.1] * 8)
    assert model.table_[["q1", "median", "q3"]].to_numpy().tolist() == [[4, 6, 8]] * 2


@pytest.mark.parametrize("secure", [False, True])
def test_a_study_gives_the_direct_table(path, secure):
    copies = [f"copy{number}" for number in range(4)]
    ROWS.assign(**dict.fromkeys(copies, ROWS["xm"])).to_csv(path, index=False)
    data = DATA | {"target": None, "features": ["xm", "gm", *copies]}
    (model,) = (
        Study({"model": "FederatedSummary", "data": data, "secure": secure}).run([path]).values()
    )
    found, expected = figures(model, "all"), FROM_SURVEY["all"]
    assert found[:2] + found[5:8] == pytest.approx(expected[:2] + expected[5:], rel=1e-6)
    # Blurring moves a quartile by a few of the 150 or so ranks. Each copy has noise of its own.
    drawn = model.table_.query("part == 'all' and column != 'gm'").loc[:, "q1":"q3"]
    assert drawn.median().tolist() == pytest.approx(expected[2:5], abs=0.25)


@pytest.mark.filterwarnings("ignore::fedspan.core.errors.FedspanWarning")
@pytest.mark.parametrize("roles", [{}, {"weight": "w"}])
def test_sites_with_one_row_no_row_or_no_group_add_what_they_have(tmp_path, roles):
    rows = ROWS.copy()
    rows.loc[rows.index[rows["w"] > 0][0], "site"] = "one row"
    rows.loc[rows.index[rows["w"] == 0][:1], "site"] = "no weight"
    rows.loc[rows.query("yn == 'no' and gm == 'u'").index[-6:], "site"] = "one level"
    rows.loc[rows["age"] > 80, "site"] = "no row"
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    data = DATA | {"where": "age <= 80", "roles": roles}
    (model,) = (
        Study({"model": "FederatedSummary", "data": data, "secure": True}).run([path]).values()
    )
    direct = FederatedSummary(min_level_count=1).fit(Sites(path, **data))
    expected = direct.table_.query("split != 'site'").reset_index(drop=True)
    quartiles = ["q1", "median", "q3"]
    assert (model.table_[quartiles] - expected[quartiles]).abs().max(axis=None) < 0.5
    pd.testing.assert_frame_equal(
        model.table_.drop(columns=quartiles), expected.drop(columns=quartiles)
    )


def test_floors_count_people_whatever_they_weigh():
    rare = np.arange(60) < 3
    rows = pd.DataFrame({"heavy": np.where(rare, "a", np.tile(["b", "c"], 30))})
    model = FederatedSummary().fit(rows, sample_weight=np.where(rare, 1000, 0.001))
    lines = model.table_.query("split == 'overall'").set_index("level")
    hidden = lines[["count", "share", "weighted_count"]].isna()
    assert hidden.all(axis=1).tolist() == hidden.any(axis=1).tolist() == [True, True, False]
    assert "3000.0," not in json.dumps(model._record.facts["columns"][0]["overall"]["weighted"])


def test_the_command_the_report_and_the_exports_say_that_it_is_weighted(cli, path, tmp_path):
    options = ("--site", "site", "--by", "yn", "--features", "xm,gm", "--weight", "w")
    shown = cli("describe", path, *options, "--out", tmp_path / "run")
    assert "weighted by 'w'" in shown.out and "All (n = 181)" in shown.out
    model = fedspan.load(tmp_path / "run")
    pd.testing.assert_frame_equal(model.table_, in_memory().table_)
    page = report.page(model._record)
    assert page.lead[0].caption == "Characteristics, weighted by w"
    assert "weighted by 'w'" in page.methods
    assert cli("report", tmp_path / "run", "--out", tmp_path / "table.csv").code == 0
    assert set(pd.read_csv(tmp_path / "table.csv")["weighted_by"]) == {"w"}


@pytest.mark.parametrize(("weight", "words"), [(-1, "cannot be negative"), (0, "0 in every row")])
def test_weights_that_describe_nothing_are_refused(weight, words):
    with pytest.raises(DataError, match=words):
        in_memory(ROWS.assign(w=weight))


@pytest.mark.parametrize("role", ["cluster", "offset", "weights"])
def test_any_other_role_is_refused(path, role):
    with pytest.raises(SettingError, match=role):
        FederatedSummary().fit(Sites(path, "site", roles={role: "w"}))
