import warnings

import numpy as np
import pandas as pd
import pytest

import fedspan
from benchmarks.checks import findings, honest_sites
from fedspan import report
from fedspan.core.errors import DataError, SettingError
from fedspan.core.host import SiteHost
from fedspan.core.release import Floors
from fedspan.data.agreement import agree_schema
from fedspan.data.checks.findings import alike_levels
from fedspan.data.checks.profiles import Profile
from fedspan.data.checks.reporting import note_findings
from fedspan.data.encoding import Encoder
from fedspan.data.grouping import group_table
from tests.support.solo_engine import SoloEngine

pytestmark = pytest.mark.filterwarnings("ignore::fedspan.core.errors.FedspanWarning")


def hospitals(sites=4, rows=200):
    random = np.random.default_rng(0)
    site = np.repeat([f"s{number}" for number in range(sites)], rows)
    frame = pd.DataFrame(
        {
            "weight": np.round(random.normal(80, 12, len(site)), 1),
            "change": random.normal(size=len(site)),
            "sex": random.integers(0, 2, len(site)),
            "pain": random.integers(1, 5, len(site)),
            "smoker": random.choice(["never", "former", "current"], len(site)),
        }
    )
    return frame, site


def every(step, value):
    return lambda x: x.mask(np.arange(len(x)) % step == 0, value)


FAULTS = [
    ("weight", lambda x: x * 2.205, "unit", "times larger"),
    ("weight", lambda x: x * 1000, "unit", "times larger"),
    ("weight", lambda x: 2024 - x, "unit", "far from"),
    ("change", lambda x: x * 100, "unit", "times more"),
    ("sex", lambda x: x + 1, "coding", "1 and 2"),
    ("sex", lambda x: 2 * x - 1, "coding", "-1 and 1"),
    ("pain", lambda x: x - 1, "coding", "0, 1, 2 and 3"),
    ("smoker", lambda x: x.str[0].str.upper(), "spelling", "'C', 'F', 'N'"),
    ("smoker", lambda x: x.replace("former", "former smoker"), "spelling", "'former smoker'"),
    ("change", every(10, -99), "gap code", "-99 in 20 rows"),
    ("weight", every(10, 999), "gap code", "999 in 20 rows"),
    ("weight", every(10, 0), "gap code", "0 in 20 rows"),
    ("sex", every(10, 9), "gap code", "9 in 20 rows"),
    ("weight", lambda x: x * 0, "gap code", "0 in 200 rows"),
    ("weight", lambda x: x * np.nan, "empty", "is empty"),
    ("smoker", every(1, None), "empty", "is empty"),
    ("weight", every(1, 75), "constant", "always '75'"),
    ("smoker", every(1, "never"), "constant", "always 'never'"),
]


def spoiled(column, spoil, sites=4, at=("s1",)):
    frame, site = hospitals(sites)
    frame[column] = frame[column].where(~np.isin(site, at), spoil(frame[column]))
    return frame, site


@pytest.mark.parametrize("sites", [3, 120])
@pytest.mark.parametrize(("column", "spoil", "cause", "words"), FAULTS)
def test_a_fault_is_named_with_its_site_column_and_cause(column, spoil, cause, words, sites):
    (found,) = findings(*spoiled(column, spoil, sites))
    assert (found["column"], found["cause"], found["sites"]) == (column, cause, ["s1"])
    assert words in found["text"]


@pytest.mark.parametrize("fault", [0, 4, 7])
def test_half_of_the_sites_may_share_a_fault(fault):
    column, spoil, cause, _ = FAULTS[fault]
    (found,) = findings(*spoiled(column, spoil, at=("s0", "s1")))
    assert found["cause"] == cause
    assert found["sites"] in (["s0", "s1"], ["s2", "s3"])


# Totals do not show which of several codes the other sites use.
@pytest.mark.parametrize(("column", "spoil", "cause", "words"), FAULTS[:6] + FAULTS[7:])
def test_with_secure_sums_a_site_finds_its_own_fault(column, spoil, cause, words):
    data = group_table(*spoiled(column, spoil), {})
    with fedspan.connect(data) as federation:
        encoder = Encoder(agree_schema(federation))
    note_findings(host := SiteHost(data.select(np.array([1]))), encoder)
    (note,) = host.notes
    assert words in note
    assert note.startswith(f"column {column!r}")
    assert "site 's1'" in note


def test_totals_alone_show_codes_for_gaps_and_initials():
    class Withholding(SoloEngine):
        def exchange(self, request):
            answer = super().exchange(request)
            answer.facts = {}
            return answer

    frame, site = spoiled("change", every(10, -99))
    frame["smoker"] = frame["smoker"].where(site != "s2", frame["smoker"].str[0])
    with fedspan.connect(group_table(frame, site, {}), Withholding()) as federation:
        agree_schema(federation)
    found = [(f["column"], f["cause"], f["sites"]) for f in federation.findings]
    assert found == [("change", "gap code", []), ("smoker", "spelling", [])]


def spelled(usual, other):
    """The same people twice: as the sites write them, and with s1 writing as the others do."""
    frame, site = hospitals()
    alike, own = (np.array(labels)[frame["sex"]] for labels in (usual, other))
    frame["site"] = site
    return frame.assign(sex=np.where(site == "s1", own, alike)), frame.assign(sex=alike)


def glm(formula, frame, **settings):
    return fedspan.FederatedGLM(formula=formula, **settings).fit(frame, sites=frame["site"])


@pytest.mark.parametrize("other", [["F", "M"], ["Fem", "Mal"], ["F", "Male"], ["F", "F"]])
@pytest.mark.parametrize("term", ["sex", "factor(sex)", "I(sex == 'Female')"])
def test_a_regression_refuses_a_level_in_two_spellings(other, term):
    frame, _ = spelled(["Female", "Male"], other)
    with pytest.raises(DataError, match="'sex' has one level in two spellings") as refused:
        glm(f"change ~ {term}", frame)
    assert "Female" in str(refused.value) and "Female" not in refused.value.public


def test_a_misspelt_word_in_a_list_is_refused():
    frame, _ = spelled(["Female", "Male"], ["Female", "Male"])
    with pytest.raises(SettingError, match="has no level 'fromer'"):
        glm("change ~ I(smoker %in% c('current', 'fromer'))", frame)
    assert glm("change ~ I(sex %in% c('F', 'Female'))", frame).converged_


def test_a_regression_takes_spellings_that_are_all_listed_or_are_meant():
    frame, alike = spelled(["Female", "Male"], ["F", "M"])
    means = alike.groupby("sex")["change"].mean()
    found = glm("change ~ I(sex %in% c('M', 'Male'))", frame).coef_
    assert found == pytest.approx([means["Male"] - means["Female"]])
    assert len(glm("change ~ sex", frame, categorical=["sex"]).coef_) == 3


@pytest.mark.parametrize(
    ("usual", "other"), [(["eyes", "skin"], ["day", "bones"]), (["A", "North"], ["A", "Northeast"])]
)
def test_sites_that_may_truly_differ_get_only_a_warning(usual, other):
    with pytest.warns(UserWarning, match="spell them alike"):
        assert glm("change ~ sex", spelled(usual, other)[0]).converged_


def test_sites_that_each_answer_alone_give_the_same_findings():
    frame, site = spoiled("weight", lambda x: x * 2.205)
    with fedspan.connect(group_table(frame, site, {}), SoloEngine()) as federation:
        agree_schema(federation)
        assert federation.traffic.exchanges == 3
    assert federation.findings == findings(frame, site) != []


def test_honest_shifts_seldom_warn():
    random = np.random.default_rng(7)
    assert sum(bool(findings(*honest_sites(random, False))) for _ in range(50)) <= 1


def test_columns_that_describe_sites_do_not_warn():
    frame, site = hospitals(6)
    frame["beds"] = pd.factorize(site)[0] * 100
    frame["ward"] = site + frame["smoker"].to_numpy(object)
    assert findings(frame, site) == []


def test_a_profile_holds_no_count_under_the_floor():
    values = np.r_[np.zeros(40), np.ones(40), 2, 2, -99, -99]
    assert Profile.of_numbers(values).codes == {"-99": 2}
    assert Profile.of_numbers(values).levels == {"0": 40, "1": 40, "2": 2}
    assert not Profile.of_numbers(values, Floors().level_count).codes
    assert not Profile.of_numbers(values[:-2], Floors().level_count).levels


def test_levels_that_differ_by_a_number_or_letter_are_not_spellings():
    assert not list(alike_levels(["stage 1", "stage 2", "type A", "type B", "I", "III", "A", "AB"]))
    assert list(alike_levels(["male", "M", "hungarian", "hungarain"])) == [
        ("M", "male"),
        ("hungarian", "hungarain"),
    ]


def test_a_fit_warns_and_its_report_names_the_fault_and_accounts_for_all_rows():
    frame, site = spoiled("weight", lambda x: x * np.nan)
    frame.loc[[0, 1, 200], "pain"] = np.nan
    y = frame.pop("change").mask(frame.index == 1)
    with pytest.warns(UserWarning, match="'weight' is empty, or nearly so, at site 's1'"):
        record = fedspan.FederatedGLM().fit(frame, y, sites=site)._record
    assert report.summary(record)["dropped_by_site"] == {
        "s0": {"missing 'change'": 1, "missing 'pain'": 1},
        "s1": {"missing 'weight'": 200},
    }
    sections = {section.heading: section.blocks for section in report.page(record).sections}
    assert "'s1'" in sections["Warnings about the data"][0]
    assert [row[:4] for row in sections["Rows"][1].rows] == [
        ("s0", 200, 198, 2),
        ("s1", 200, 0, 200),
        ("s2", 200, 200, 0),
        ("s3", 200, 200, 0),
        ("All sites", 800, 598, 202),
    ]


def warnings_of(source, target):
    with warnings.catch_warnings(record=True) as caught, fedspan.connect(source) as federation:
        warnings.simplefilter("always")
        agree_schema(federation, target)
    return " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("folder", "words"),
    [
        ("sex-codes", "'sex' holds 1 and 2 at site 'hungarian'"),
        ("missing-codes", "'oldpeak' holds -99 in 56 rows at site 'va'"),
        ("units", "times smaller at site 'hungarian'"),
        ("spellings", "'sex' has 'female', 'male' at site 'va'"),
    ],
)
def test_the_altered_hospitals_are_named(shared_data, folder, words):
    files = sorted((shared_data.parent / "cases" / "unlike" / folder).glob("*.csv"))
    assert words in warnings_of(fedspan.Sites(files, target="disease"), "category")


def test_the_zero_cholesterols_are_named(shared_data):
    source = fedspan.Sites(shared_data / "tables" / "heart_disease.csv", site="site")
    assert "'chol' holds 0 in 172 rows at sites 'switzerland', 'va'" in warnings_of(source, None)


@pytest.mark.parametrize("other", [["Fem", "Mal"], ["F", "Male"]])
def test_a_secure_study_refuses_a_level_in_two_spellings(other, tmp_path):
    spelled(["Female", "Male"], other)[0].to_csv(path := tmp_path / "rows.csv", index=False)
    analysis = {"name": "a", "model": "FederatedGLM", "settings": {"formula": "change ~ sex"}}
    study = fedspan.Study({"data": {"site": "site"}, "analysis": [analysis]})
    assert "one level in two spellings" in study.run(path).failures["a"]
