"""Plans whose totals give a person away without the floors, and do not with them."""

import tomllib
from contextlib import ExitStack, contextmanager
from itertools import combinations
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from fedspan import FederatedGLM, Study
from fedspan.data.accounting import SINGLED_OUT
from fedspan.protocol.coordinator import Coordinator
from tests.support.folder_study import FolderStudy
from tests.support.overhearing import overhearing

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CASES = Path(__file__).parents[1] / "fixtures" / "disclosure"
OFF = {"min_rows": 1, "min_level_count": 1}


def tables_of(case):
    return {file.stem: pd.read_csv(file) for file in sorted((CASES / case).glob("*.csv"))}


def rows_of(case):
    return pd.concat(tables_of(case), names=["site", None]).reset_index(level="site")


def run(case, change=None, **floors):
    (file,) = (CASES / case).glob("*.toml")
    plan = tomllib.loads(file.read_text()) | (change or {})
    return Study(plan).run(sorted(file.parent.glob("*.csv")), **floors)


@contextmanager
def sums_of(column):
    """Yields, by analysis, the total of this column that the coordinator first learns."""
    found, exchange = {}, Coordinator.exchange

    def listening(engine, request):
        answer, survey = exchange(engine, request), request.algorithm
        if request.step == "measure_spread":
            names = [key.partition(":")[2] for key in survey.number_keys]
            if column in names:
                total = answer.total["deviations"][names.index(column)]
                found.setdefault(engine.channel.analysis["name"], total)
        return answer

    with patch.object(Coordinator, "exchange", listening):
        yield found


@pytest.mark.parametrize(
    ("case", "column", "who"),
    [
        ("00-drafted-plan", "age", "bmi != bmi"),
        ("01-one-gap", "cd4", "bmi != bmi"),
        ("02-subgroups", "cd4", "sex != sex"),
    ],
)
def test_analyses_do_not_differ_by_one_person(case, column, who):
    (value,) = rows_of(case).query(who)[column]

    def difference(**floors):
        with sums_of(column) as sums:
            results = run(case, **floors)
        assert not results.failures
        first, *others = sums.values()
        return first - sum(others), results

    assert difference(**OFF)[0] == pytest.approx(value)
    found, results = difference()
    assert found == pytest.approx(0, abs=1e-6)
    assert next(iter(results.values())).dropped_rows_ == {SINGLED_OUT: 1}


def totals_of(case, derive, *data, **floors):
    """By a Table 1 of one column for each of `data`: its total, and the rows left out."""
    tables = [
        {"name": f"t{number}", "model": "FederatedSummary", "data": own}
        for number, own in enumerate(data)
    ]
    with ExitStack() as stack:
        sums = [stack.enter_context(sums_of(own["features"][0])) for own in data]
        results = run(case, {"analysis": tables, "data": {"derive": derive}}, **floors)
    assert not results.failures
    lost = results["t0"].dropped_rows_.get(SINGLED_OUT, 0)
    return [own[f"t{number}"] for number, own in enumerate(sums)], lost


def test_a_derived_column_is_shared_with_the_column_that_it_reads():
    (value,) = rows_of("01-one-gap").query("bmi != bmi")["days"]
    plan = "01-one-gap", {"years": "days / 365.25"}, {"features": ["days"]}
    plan += ({"features": ["years"], "where": "bmi > 0"},)
    (days, years), _ = totals_of(*plan, **OFF)
    assert days - 365.25 * years == pytest.approx(value)
    (days, years), lost = totals_of(*plan)
    assert (days - 365.25 * years, lost) == (pytest.approx(0, abs=1e-6), 1)


def test_filters_on_derived_columns_are_of_one_family():
    (value,) = rows_of("02-subgroups").query("sex != sex")["cd4"]
    plan = "02-subgroups", {"woman": "sex == 'F'"}, {"features": ["cd4"]}
    plan += tuple({"features": ["cd4"], "where": w} for w in ("woman == 1", "sex == 'M'"))
    (everyone, *parts), _ = totals_of(*plan, **OFF)
    assert everyone - sum(parts) == pytest.approx(value)
    (everyone, *parts), lost = totals_of(*plan)
    assert (everyone - sum(parts), lost) == (pytest.approx(0, abs=1e-6), 1)


def test_a_cap_does_not_give_away_the_one_value_above_it():
    cap, largest = rows_of("01-one-gap")["cd4"].sort_values().iloc[-2:]
    plan = "01-one-gap", {"capped": f"pmin(cd4, {cap})"}
    plan += {"features": ["cd4"]}, {"features": ["capped"]}
    (whole, capped), _ = totals_of(*plan, **OFF)
    assert largest > cap and whole - capped == pytest.approx(largest - cap)
    (whole, capped), lost = totals_of(*plan)
    assert (whole - capped, lost) == (pytest.approx(0, abs=1e-6), 1)


def test_the_results_are_exact_on_the_rows_that_are_left():
    results, rows = run("01-one-gap"), rows_of("01-one-gap").dropna()
    design = np.column_stack([np.ones(len(rows)), rows.arm == "placebo", rows.age, rows.sex == "M"])
    expected = np.linalg.lstsq(design.astype(float), rows["cd4"])[0]
    np.testing.assert_allclose(results["unadjusted"].coef_table()["coef"], expected, rtol=1e-9)


def test_the_rehearsal_names_the_column_to_impute():
    with pytest.warns(UserWarning, match="left out of every analysis: .* differ \\(see 'bmi'\\)"):
        run("01-one-gap")


def test_an_intercept_is_not_one_womans_value():
    assert run("03-reference-cell", **OFF)["model"].intercept_ == pytest.approx(187)
    with sums_of("cd4") as sums:
        results = run("03-reference-cell")
    assert not sums
    assert "a cell of 'sex:smoker' has fewer than 5 rows" in results.failures["model"]


@pytest.mark.parametrize("secure", [True, False])
def test_one_patients_visits_count_as_one(secure):
    rows = rows_of("07-one-patient")
    own = rows[rows["drug"] != "usual"]
    assert len(own) > 5 and own["patient"].nunique() == 1
    model = run("07-one-patient", {"secure": secure}, **OFF)["model"]
    assert model.predict(own)[0] == pytest.approx(own["cd4"].mean())
    with sums_of("cd4") as sums:
        results = run("07-one-patient", {"secure": secure})
    assert not sums and "'drug' has fewer than 5 people" in results.failures["model"]


def test_a_site_that_subtracts_its_own_term_is_left_with_nobody():
    rows = rows_of("08-other-site")
    own = rows["site"] == "north"

    def rest(**floors):
        with sums_of("cd4") as sums:
            run("08-other-site", **floors)
        return sums["table"] - rows.loc[own, "cd4"].sum()

    assert rest(**OFF) == pytest.approx(rows.loc[~own, "cd4"].sum())
    assert rest() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("case", ["09-plain-default", "10-saturated"])
def test_no_site_sends_its_own_sums_by_default(case):
    def unmasked(change, **floors):
        with overhearing() as heard:
            assert not run(case, change, **floors).failures
        arrays = (array for h in heard for array in h.reply.arrays.values())
        named = any(h.reply.details.get("facts") or h.reply.details.get("tally") for h in heard)
        return named or any(array.dtype != np.uint32 for array in arrays)

    assert unmasked({"secure": False}, **OFF)
    assert not unmasked({})


def test_ten_rows_do_not_answer_for_ten_coefficients():
    def own_fits(**floors):
        with overhearing() as heard:
            results = run("10-saturated", {"secure": False}, **floors)
        return results, [h for h in heard if (h.site, h.step) == ("east", "regression.start")]

    _, (sent,) = own_fits(**OFF)
    assert np.linalg.matrix_rank(sent.reply.arrays["total/information"]) == 10
    results, sent = own_fits()
    assert not sent and "three for each coefficient" in results.failures["model"]


def test_a_model_that_is_saturated_among_all_sites_is_refused(tmp_path):
    rows_of("10-saturated").groupby("site").head(9).to_csv(tmp_path / "rows.csv", index=False)
    plan = {"model": "FederatedGLM", "data": {"site": "site", "target": "cd4"}}
    with pytest.raises(Exception, match="needs 30 rows at all sites together"):
        Study(plan).run(tmp_path / "rows.csv")


def test_the_review_says_that_each_of_two_sites_learns_the_others_totals(cli, tmp_path):
    plan = {"model": "FederatedSummary", "data": {"features": ["age", "cd4"]}}
    study = FolderStudy(cli, tmp_path, tables_of("14-two-sites"), **plan)
    assert "north, will learn this site's own totals" in " ".join(study.review("east").out.split())


def study_of(rows, formulas, folder, **keys):
    rows.to_csv(folder / "rows.csv", index=False)
    models = [
        {"name": f"m{number}", "model": "FederatedGLM", "settings": {"formula": formula}}
        for number, formula in enumerate(formulas)
    ]
    return Study({"data": {"site": "site"}, "analysis": models, **keys}).run(folder / "rows.csv")


@pytest.fixture
def rows():
    rows = rows_of("09-plain-default").reset_index(drop=True)
    return rows.assign(site=rows.index % 12)


def test_missing_values_that_are_few_at_each_site_cost_nobody_if_they_are_many_in_all(
    rows, tmp_path
):
    rows.loc[:35, "bmi"] = np.nan
    results = study_of(rows, ["cd4 ~ age", "cd4 ~ age + bmi"], tmp_path)
    assert [model.n_obs_ for model in results.values()] == [180, 144]


def test_a_level_with_few_people_outside_one_site_loses_only_those(rows, tmp_path):
    rows["site"] %= 3
    rows["stage"] = np.where((rows["site"] == 0) & (rows.index < 60), "III", "II")
    rows.loc[[1, 2], "stage"] = "III"
    model = study_of(rows, ["cd4 ~ stage"], tmp_path)["m0"]
    expected = FederatedGLM(formula="cd4 ~ stage").fit(rows.drop(index=[1, 2]))
    np.testing.assert_allclose(model.coef_, expected.coef_, rtol=1e-9)


@pytest.mark.parametrize("formulas", [["cd4 ~ first + second"], ["cd4 ~ first", "cd4 ~ second"]])
def test_two_columns_do_not_differ_in_one_person(formulas, rows, tmp_path):
    rows["first"] = rows["second"] = rows["arm"]
    rows.loc[0, "second"] = {"drug": "placebo", "placebo": "drug"}[rows.loc[0, "first"]]
    assert {model.n_obs_ for model in study_of(rows, formulas, tmp_path).values()} == {179}


def test_a_row_that_breaks_a_relation_between_numbers_is_left_out(rows, tmp_path):
    rows["site"] %= 3
    rows["total"] = rows["age"] + rows["bmi"] + (rows.index == 7)
    assert study_of(rows, ["cd4 ~ age + bmi + total"], tmp_path)["m0"].n_obs_ == 179
    rows["total"] += (rows["site"] != 1) * np.random.default_rng(0).normal(size=len(rows))
    assert study_of(rows, ["cd4 ~ age + bmi + total"], tmp_path)["m0"].n_obs_ == 180


def test_leaving_people_out_never_uncovers_those_whom_they_hid(rows, tmp_path):
    """Stage III has 12 people at three sites, until 4 of them go for their missing values."""
    rows["site"] %= 3
    rows["stage"] = np.where(rows.index < 12, "III", "II")
    rows.loc[[0, 1, 3, 4], "bmi"] = np.nan
    results = study_of(rows, ["cd4 ~ stage", "cd4 ~ age + bmi"], tmp_path)
    assert set(results.failures) == {"m0"}


def test_an_analysis_that_opts_out_is_screened_with_the_others(tmp_path):
    (file,) = (CASES / "01-one-gap").glob("*.toml")
    analyses = tomllib.loads(file.read_text())["analysis"]
    for first, second in combinations([True, False, False], 2):
        changed = [analyses[0] | {"secure": first}, analyses[1] | {"secure": second}]
        results = run("01-one-gap", {"analysis": changed})
        assert [model.n_obs_ for model in results.values()] == [179, 179]


@pytest.fixture
def cohort():
    random = np.random.default_rng(1)
    columns = {name: random.integers(0, 2, 450) for name in ("arm", "smoker", "diabetic")}
    columns |= {"stage": random.choice(["I", "II", "III", "IV"], 450), "site": np.arange(450) % 3}
    columns |= {
        "age": 2 * random.integers(20, 45, 450),
        "cd4": random.normal(500, 120, 450).round(),
    }
    return pd.DataFrame(columns)


def table(group=None, where=None):
    data = {"features": ["cd4"], "target": group, "where": where}
    return {"model": "FederatedSummary", "data": {k: v for k, v in data.items() if v}}


def model(terms, where=None):
    data = {"where": where} if where else {}
    return {"model": "FederatedGLM", "data": data, "settings": {"formula": f"cd4 ~ {terms}"}}


def plan_on(rows, analyses, folder):
    """The results, and how many rows the first analysis has lost."""
    rows.to_csv(folder / "rows.csv", index=False)
    named = [{"name": f"a{number}", **each} for number, each in enumerate(analyses)]
    results = Study({"data": {"site": "site"}, "analysis": named}).run(folder / "rows.csv")
    return results, results["a0"].dropped_rows_.get(SINGLED_OUT, 0)


def test_four_analyses_do_not_add_up_to_the_one_person_who_lacks_two_values(cohort, tmp_path):
    cohort["smoker"] = cohort["smoker"].mask(cohort.index <= 60)
    cohort["diabetic"] = cohort["diabetic"].mask((cohort.index >= 60) & (cohort.index <= 120))
    analyses = [table(), model("smoker"), model("diabetic"), model("smoker + diabetic")]
    assert plan_on(cohort, analyses, tmp_path)[1] == 1


def test_a_level_and_a_filter_do_not_differ_in_the_one_person_on_the_boundary(cohort, tmp_path):
    cohort.loc[7, "age"] = 65
    assert plan_on(cohort, [model("I(age > 65)"), table(where="age >= 65")], tmp_path)[1] == 1


def test_a_column_is_not_the_union_of_two_levels_but_for_one_person(cohort, tmp_path):
    cohort["advanced"] = 1 * cohort["stage"].isin(["III", "IV"])
    cohort.loc[cohort["advanced"].idxmin(), "advanced"] = 1
    assert plan_on(cohort, [table("stage"), table("advanced")], tmp_path)[1] == 1


def test_filters_on_several_columns_do_not_leave_one_person_over(cohort, tmp_path):
    boxes = {f"box{j}": 1 * (cohort.index // 150 == j) * (cohort.index > 0) for j in range(3)}
    analyses = [table(), *(table(where=f"{box} == 1") for box in boxes)]
    assert plan_on(cohort.assign(**boxes), analyses, tmp_path)[1] == 1


def test_a_per_protocol_analysis_is_refused_rather_than_change_the_main_one(cohort, tmp_path):
    cohort["adhered"] = 1 * (cohort.index >= 27)
    cohort.loc[:26, "arm"] = 1 * (cohort.index[:27] >= 2)
    analyses = [model("arm + age"), model("arm + age", "adhered == 1")]
    results, lost = plan_on(cohort, analyses, tmp_path)
    assert not lost and "would change the other analysis" in results.failures["a1"]


def test_a_table_by_a_rare_outcome_is_refused_rather_than_delete_the_events(cohort, tmp_path):
    cohort["died"] = 1 * cohort.index.isin([0, 3, 6, 9, 1, 4, 2, 5])
    results, lost = plan_on(cohort, [table("arm"), table("died")], tmp_path)
    assert not lost and "a level of column 'died'" in results.failures["a1"]


def test_a_refused_analysis_costs_the_others_nobody(cohort, tmp_path):
    cohort["smoker"] = cohort["smoker"].mask(cohort.index < 3)
    cohort.loc[9, "stage"] = "V"
    results, lost = plan_on(cohort, [model("age"), model("age + smoker + stage")], tmp_path)
    assert not lost and list(results.failures) == ["a1"]


def test_a_cluster_that_is_the_site_is_no_person(cohort, tmp_path):
    cohort["centre"] = "centre " + cohort["site"].astype(str)
    results, lost = plan_on(cohort, [model("age + cluster(centre)")], tmp_path)
    assert not lost and not results.failures


def test_a_small_cell_between_two_models_terms_costs_only_its_people(cohort, tmp_path):
    cohort.loc[(cohort["stage"] == "IV") & (cohort.index != 0), "diabetic"] = 0
    cohort.loc[0, ["stage", "diabetic"]] = "IV", 1
    weighted = model("arm + stage")
    weighted["settings"]["propensity"] = "arm ~ diabetic + age"
    assert plan_on(cohort, [weighted], tmp_path)[1] == 1
