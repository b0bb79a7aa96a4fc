"""What a reader can recover from a study's reports and exports. Each case tries, and fails."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from fedspan import FederatedGLM, Sites, Study
from fedspan.core.runfolder import read_run, write_run
from fedspan.models.summary.publishing import is_dominated
from tests.support.folder_study import FolderStudy, assert_all_succeed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def people():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "site": np.tile(["east", "north", "south"], 60),
            "age": random.integers(30, 85, 180),
            "sex": random.choice(["F", "M"], 180),
            "arm": random.choice(["drug", "placebo"], 180),
            "cd4": random.normal(600, 150, 180).round(),
            "days": random.exponential(400, 180).round() + 1,
            "died": random.integers(0, 2, 180),
        }
    )


def table(name="table", **data):
    return {"name": name, "model": "FederatedSummary", "data": data}


def model(formula, name="model", kind="FederatedGLM", **settings):
    return {"name": name, "model": kind, "settings": {"formula": formula, **settings}}


def logistic(formula, **settings):
    return model(formula, family="binomial", **settings)


class Reader:
    """Runs a study, and reads what `fedspan report` gives of it."""

    def __init__(self, cli, folder):
        self.cli, self.folder, self.out = cli, folder, folder / "run"

    def run(self, rows, *analyses, floor=5, codebook=None, **plan):
        rows.to_csv(self.folder / "rows.csv", index=False)
        data = {"site": "site"} | ({"codebook": codebook} if codebook else {})
        study = Study({"data": data, "analysis": list(analyses), **plan})
        fitted = study.run(self.folder / "rows.csv", self.out, min_level_count=floor)
        assert not fitted.failures
        return fitted

    def report(self, *options, folder=None):
        done = self.cli("report", folder or self.out, *options)
        assert done.code == 0, done.err
        return done.out

    def json(self, name):
        return json.loads(self.report("--json"))["analyses"][name]

    def csv(self, caption, folder=None):
        path = self.folder / "table.csv"
        self.report("--table", caption, "--out", path, "--overwrite", folder=folder)
        return pd.read_csv(path, dtype=str, keep_default_na=False)

    def cells(self, name="table", folder=None):
        found = self.csv("1" if folder else f"{name}: Characteristics", folder)
        return found.set_index(["column", "part", "level"])

    def all_text(self):
        """Every page, and the text of every export that has text."""
        texts = [path.read_text() for path in self.out.rglob("report.html")]
        texts += [self.report(), self.report("--json"), self.report("--list")]
        for suffix in (".docx", ".xlsx", ".tex"):
            self.report("--out", path := self.folder / f"paper{suffix}", "--overwrite")
            if suffix == ".tex":
                texts.append(path.read_text())
                continue
            with zipfile.ZipFile(path) as archive:
                parts = [name for name in archive.namelist() if name.endswith(".xml")]
                texts += [re.sub("<[^>]*>", " ", archive.read(name).decode()) for name in parts]
        return re.sub(r"base64,[^\"]*", "", "\n".join(texts)).replace(str(self.folder), "")


@pytest.fixture
def reader(cli, tmp_path):
    return Reader(cli, tmp_path)


def with_one_death_among_non_smokers(people):
    smoker = (people["died"] == 1) | (people.index % 3 == 0) & (people.index % 2 == 0)
    smoker |= people.index % 7 == 0
    smoker[people["died"].idxmax()] = False
    return people.assign(smoker=np.where(smoker, "yes", "no"))


@pytest.mark.parametrize(
    "merged",
    [
        "factor(stage, levels=1:4, labels=c('early', 'early', 'late', 'late'))",
        "cut(stage, c(0, 2, Inf), labels=c('early', 'late'))",
        "ifelse(stage <= 2, 'early', 'late')",
    ],
)
def test_merged_levels_do_not_give_back_a_hidden_one(reader, people, merged):
    people["stage"] = np.repeat([1, 2, 3, 4], [3, 80, 40, 57])
    data = {"features": ["stage", "when"], "categorical": ["stage"], "derive": {"when": merged}}
    late = table("late", features=["sex"], derive={"when": merged}, where="when != 'early'")
    reader.run(people, table(**data), late)
    counts = reader.cells().xs("all", level="part")["count"]
    assert counts["stage"].tolist().count("<5") == 1
    # Every page of the other analysis says that 97 are late, so the early ones are known.
    assert counts["stage", "2"] == "*"


def test_a_group_of_five_has_no_quartiles_to_solve_for_its_values(reader, people):
    people["hiv"] = np.where(people.index < 5, "yes", "no")
    people.loc[:4, "site"] = "east"
    people.loc[:4, "cd4"] = values = [143, 211, 287, 379, 503]
    fitted = reader.run(people, table(target="hiv", features=["cd4"]))
    own = reader.cells().loc["cd4", "yes", ""]
    # Three quartiles are the middle values, and the mean and SD would then give the other two.
    assert own[["q1", "median", "q3"]].tolist() == ["*"] * 3
    assert own[["mean", "sd"]].astype(float).tolist() == [305, 141]
    assert not re.findall(
        rf"(?<![\d.])({'|'.join(map(str, values[1:4]))})(\.0)?\b", reader.all_text()
    )
    assert fitted["table"].table_.set_index("part").loc["yes", "mean"] == pytest.approx(304.6)


@pytest.mark.parametrize(("size", "shown"), [(9, ""), (10, "median"), (20, "q1 median q3")])
def test_a_quartile_has_a_floors_worth_of_people_on_each_side(reader, people, size, shown):
    people["hiv"] = np.where(people.index < size, "yes", "no")
    reader.run(people, table(target="hiv", features=["cd4"]))
    own = reader.cells().loc["cd4", "yes", ""][["q1", "median", "q3"]]
    assert list(own.index[own != "*"]) == shown.split()


def test_a_models_intercept_does_not_give_back_the_tables_hidden_cell(reader, people):
    rows = with_one_death_among_non_smokers(people)
    plan = table(target="died", features=["smoker"]), logistic("died ~ smoker")
    exact = reader.run(rows, *plan)["model"].coef_table().loc["intercept"]

    def deaths(intercept, error):
        return (1 + np.exp(intercept)) / error**2

    assert deaths(exact["coef"], exact["std_err"]) == pytest.approx(1, abs=0.01)
    counts = reader.cells()["count"]["smoker"]
    assert counts["1"].tolist() == ["<5", "*"] and "*" in (counts["0"]["no"], counts["all"]["no"])
    shown = reader.json("model")
    figures = [value for line in shown["coefficients"] for value in list(line.values())[1:]]
    assert set(figures) | {shown[name] for name in ("deviance", "aic", "log_likelihood")} == {None}
    text = reader.all_text()
    assert "Withheld: 'intercept', 'smoker=yes'" in text.replace("&#39;", "'")
    assert "An estimate is withheld where it rests on too few people" in text
    assert f"{-exact['coef']:.5f}"[:4] not in text and f"{exact['std_err']:.5f}"[:5] not in text


@pytest.mark.parametrize("deaths", [0, 2])
def test_only_the_coefficient_of_a_small_unpublished_cell_is_withheld(reader, people, deaths):
    people["ward"] = np.where(people.index < 30, "c", np.where(people.index % 2, "a", "b"))
    people.loc[:29, "died"] = 1 * (np.arange(30) < deaths)
    reader.run(people, logistic("died ~ ward + age"))
    shown = reader.json("model")
    found = pd.DataFrame(shown["coefficients"]).set_index("term")["coef"]
    assert shown["withheld"] == ["intercept", "ward=c"] == list(found.index[found.isna()])
    wanted = smf.logit("died ~ ward + age", people).fit(disp=0, maxiter=20).params
    assert found.dropna().tolist() == pytest.approx(wanted[["ward[T.b]", "age"]].tolist(), 1e-3)
    # A warning of separation would say that no one in that ward died.
    assert "separation" not in reader.all_text()
    own = FederatedGLM(formula="died ~ ward + age", family="binomial")
    assert (
        own.fit(Sites(reader.folder / "rows.csv", site="site")).coef_table()["coef"].notna().all()
    )


@pytest.mark.parametrize("kind", ["FederatedGLM", "FederatedMixed"])
def test_a_wide_interval_alone_withholds_nothing_and_costs_no_digits(reader, people, kind):
    people["ward"] = np.where(people.index < 12, "c", "a")
    people.loc[:11, "died"] = np.arange(12) % 2
    exact = reader.run(people, logistic("died ~ ward", kind=kind))["model"].coef_table()
    assert exact["std_err"]["ward=c"] > 0.5
    assert [line["coef"] for line in reader.json("model")["coefficients"]] == list(exact["coef"])


def test_a_hazard_ratio_of_two_deaths_is_withheld(reader, people):
    people["ward"] = np.where(people.index < 30, "c", "a")
    people.loc[:29, "died"] = 1 * (np.arange(30) < 2)
    reader.run(people, model("Surv(days, died) ~ ward + age", kind="FederatedCox"))
    shown = reader.json("model")
    assert shown["withheld"] == ["ward=c"]
    assert [test["p_value"] is None for test in shown["proportional_hazards"]] == [
        True,
        False,
        True,
    ]


def test_a_mean_and_sd_do_not_give_the_one_cost_that_dominates_them(reader, people):
    people["cost"] = people["cd4"] * 3
    people.loc[7, "cost"] = 2_400_000
    mean, sd = people["cost"].agg(["mean", "std"])
    assert mean + sd * 179 / 180**0.5 == pytest.approx(2_400_000, rel=1e-4)
    reader.run(people, table(target="arm", features=["cost", "age"]), model("cost ~ age"))
    cells = reader.cells().droplevel("level")
    for part in ("all", people["arm"][7]):
        assert cells.loc[("cost", part), ["mean", "sd"]].tolist() == ["*", "*"]
        assert float(cells.loc[("cost", part), "median"]) == pytest.approx(1800, abs=150)
    assert "*" not in set(cells.loc["age", "mean"])
    assert reader.json("model")["withheld"] == ["intercept", "age"]


def test_dominance_tells_an_outlier_from_a_long_tail():
    def dominated(values):
        quartiles = np.quantile(values, [0.25, 0.5, 0.75]).tolist()
        return is_dominated(len(values), values.mean(), values.std(ddof=1), quartiles)

    random = np.random.default_rng(0)
    usual = [random.normal(size=200), random.lognormal(size=200), random.poisson(0.2, 200)]
    assert not any(map(dominated, usual))
    for outliers in ([300], [300, 400], [300, -300]):
        assert all(dominated(np.append(values, outliers)) for values in usual)


@pytest.mark.parametrize("selected", [False, True])
def test_a_table_does_not_say_that_a_whole_group_injects(reader, people, selected):
    people["hiv"] = np.where(people.index < 18, "yes", "no")
    people["injects"] = np.where(people.index < 42, "yes", "no")
    if selected:
        reader.run(people, table(features=["injects", "hiv"], where="hiv == 'yes'"))
        cells = reader.cells()["count"]
        assert cells["injects"]["all"].to_dict() == {"yes": "*", "(rare levels)": "<5"}
        assert cells["hiv"]["all"].to_dict() == {"yes": "18.0"}  # the filter says so
    else:
        reader.run(people, table(target="hiv", features=["injects"]))
        counts = reader.cells()["count"]["injects"]
        assert counts["yes"].tolist() == ["<5", "*"] and counts["no"].tolist() == ["*", "*"]
        assert "100" not in " ".join(reader.cells()["share"])


@pytest.mark.parametrize("declared", [False, True])
def test_a_rare_level_fails_no_table_and_is_named_only_by_the_codebook(reader, people, declared):
    people["birth"] = np.where(people.index % 5, "live", "lost")
    people.loc[[1, 2], "birth"] = "elective"
    book = {"fields": [{"name": "birth", "categories": ["live", "lost", "elective"]}]}
    plan = table(target="arm", features=["birth", "age"])
    fitted = reader.run(people, plan, codebook=book if declared else None)
    counts = reader.cells()["count"]["birth"]["all"]
    assert counts["elective" if declared else "(rare levels)"] == "<5"
    # With one other count hidden, the total leaves the rare one open.
    assert counts[["live", "lost"]].tolist() == ["142.0", "*"]
    drafted = json.dumps(fitted["table"].codebook_)
    assert ("elective" in reader.all_text() + drafted) == declared
    assert "rare levels" not in drafted


def test_one_analysiss_folder_is_reported_with_its_whole_plan_in_view(reader, people):
    people["smoker"] = np.where(people.index % 2, "yes", "no")
    men = people.index[people["sex"] == "M"]
    people.loc[men[2:], "smoker"] = "no"
    people.loc[men[:2], "smoker"] = "yes"
    women = table("women", features=["smoker"], where="sex == 'F'")
    reader.run(people, table("all", features=["smoker"]), women)
    # Neither table has a small count, but their difference has.
    alone = [reader.cells(folder=reader.out / name)["count"].tolist() for name in ("all", "women")]
    assert alone == [reader.cells(name)["count"].tolist() for name in ("all", "women")]
    assert alone[1] == ["*", "*"] and "*" not in alone[0]
    assert (
        json.loads(reader.report("--json", folder=reader.out / "women"))["table"][0]["count"]
        is None
    )


def test_few_people_left_out_cannot_be_counted_from_the_rest_of_the_flow(reader, people):
    people.loc[:2, "age"] = 17
    people.loc[10:21, "cd4"] = np.nan
    reader.run(people, model("cd4 ~ arm") | {"data": {"where": "age >= 18"}})
    line = reader.csv("model: Rows used").set_index("Site").loc["All sites"]
    assert line[["Rows", "Used", "Left out"]].tolist() == ["178 to 181", "165", "13 to 16"]
    assert line["Why"] == "missing 'cd4': 12; not age >= 18: <5"
    assert not re.findall(r"\b(3|15|180) rows|18: 3\b", reader.all_text())


def test_a_failure_is_reported_without_the_count_that_caused_it(reader, people):
    people["ward"] = np.where(people.index % 3 + people.index // 6, "a", "locked")
    people.to_csv(rows := reader.folder / "rows.csv", index=False)
    plan = {"secure": False, "data": {"site": "site"}}
    plan["analysis"] = [table(features=["age"]), model("age ~ ward")]
    assert "'locked' has 2" in Study(plan).run(rows, reader.out).failures["model"]
    text = reader.all_text()
    assert "fewer than 5" in text and "locked" not in text


def test_the_highest_floor_is_stored_and_an_earlier_study_has_the_default(reader, people):
    people["ward"] = np.where(people.index < 27, "c", "a")
    people.loc[:26, "arm"] = np.where(np.arange(27) < 7, "drug", "placebo")
    reader.run(people, table(target="arm", features=["ward"]), floor=10)
    assert reader.cells()["count"]["ward"]["drug"]["c"] == "<10"
    record = read_run(reader.out / "table")
    del record.training["floor"]
    write_run(reader.out / "table", record, overwrite=True)
    assert reader.cells()["count"]["ward"]["drug"]["c"] == "7.0"


def test_the_copy_that_a_site_gets_passes_the_gate_too(cli, tmp_path, people):
    rows = with_one_death_among_non_smokers(people)
    tables = {site: own.drop(columns="site") for site, own in rows.groupby("site")}
    plan = table(target="died", features=["smoker"])
    study = FolderStudy(cli, tmp_path, tables, model=plan["model"], data=plan["data"])
    assert_all_succeed(study.finish())
    reader = Reader(cli, tmp_path)
    for folder in (study.out, study.home("east") / "run"):
        assert reader.cells(folder=folder)["count"]["smoker"]["1"].tolist() == ["<5", "*"]
        assert "&lt;5" in Path(folder, "report.html").read_text()


def test_a_curves_table_counts_no_single_death(reader, people):
    reader.run(people, model("Surv(days, died) ~ arm", kind="FederatedCox", curves="arm"))
    for lines in (pd.DataFrame(reader.json("model")["survival"]), reader.csv("model: Survival")):
        counts = lines[["at_risk", "events", "censored"]].apply(pd.to_numeric, errors="coerce")
        assert counts["at_risk"].max() > 80 and not (counts < 5).any(axis=None)


def test_no_bin_of_risk_and_no_site_shows_few_events(reader, people):
    people.loc[people["site"] == "east", "died"] = 1 * (np.arange(60) < 3)
    reader.run(people, logistic("died ~ age + cd4", validate="apparent"), per_site=["scores"])
    found = reader.json("model")["validation"]
    assert len(found["curve"]) > 1
    for point in found["curve"]:
        assert point["rows"] * min(point["observed"], 1 - point["observed"]) > 4.99
    assert not found["sites"].get("east", {}).get("auc") and found["sites"]["north"]["auc"]
    assert {own["observed"] for own in found["sites"].values()} == {None}


def test_an_item_with_one_rater_is_not_named(reader):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(
        [(f"u{u}", f"item{i}", f"s{u % 3}") for u in range(60) for i in range(6)],
        columns=["user", "item", "site"],
    ).assign(rating=random.integers(1, 6, 360))
    rows.loc[360] = "u0", "abortion clinic", "s0", 5
    data = {"target": "rating", "features": ["user", "item"]}
    reader.run(rows, {"name": "model", "model": "MatrixCompletion", "data": data})
    text = reader.all_text()
    assert "item3" in text and "abortion" not in text


@pytest.mark.parametrize(
    "where", ["hiv == 'yes' or tb == 'yes'", "not (hiv == 'no' and tb == 'no')"]
)
def test_a_filter_for_either_of_two_levels_does_not_give_back_those_with_both(
    reader, people, where
):
    people["hiv"] = np.where(people.index < 60, "yes", "no")
    people["tb"] = np.where((people.index >= 58) & (people.index < 100), "yes", "no")
    both = table(target="hiv", features=["tb"])

    def margins(*others):
        reader.run(people, both, *others)
        found = reader.cells()
        assert found["count"]["tb", "yes", "yes"] == "<5"
        groups = found.loc["tb"].xs("yes", level="level")["rows"].drop("all")
        return found["count"]["tb", "all"].tolist(), groups.tolist()

    assert np.array(margins(), float).tolist() == [[138, 42], [120, 60]]
    # The other analysis has 100 people, and 60 + 42 - 100 have both.
    shutil.rmtree(reader.out)
    assert ["*", "*"] in margins(table("either", features=["age"], where=where))
