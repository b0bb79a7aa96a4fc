"""Survival curves and cumulative incidence: exact without floors, and close to that under them."""

import json

import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan import FederatedCox, FedspanWarning, Sites, Study, report
from fedspan.core.errors import DataError, SettingError
from fedspan.models.cox.curves import estimation, grid
from fedspan.models.cox.curves.product_limit import ProductLimit
from tests.fixtures import saved_runs
from tests.fixtures.r_values import table
from tests.support.survival_cases import KINDS, by_definition, follow_up, model_of, telling_times

#: The event 2 competes with the event 1.
ROWS = table().assign(cause=lambda rows: rows.status * (1 + (rows.g == "c")))
TIMES = [5, 10, 20, 40]


def fit(formula, rows=ROWS, weight=None, **settings):
    model = FederatedCox(formula, **{"curves": True, "times": TIMES} | settings)
    return model.fit(rows, sample_weight=rows.get(weight), sites=rows["site"])


def in_a_study(rows, folder, settings, data=None, secure=True):
    rows.to_csv(path := folder / "rows.csv", index=False)
    analysis = {"name": "curves", "model": "FederatedCox", "settings": settings}
    plan = {"secure": secure, "data": data or {"site": "site"}, "analysis": [analysis]}
    results = Study(plan).run(path)
    assert not results.failures
    return results["curves"]


#: From summary(survfit(...), times = c(5, 10, 20, 40)): the estimates, then their errors.
FROM_R = {
    # Surv(exact, status) ~ 1, weights = weight. Such weights make R's errors robust.
    ("Surv(exact, status) ~ 1", "weight"): (
        [0.8640907, 0.7682075, 0.6207902, 0.4614973],
        [0.01485727, 0.01879462, 0.02264058, 0.02586312],
    ),
    # Surv(exact, status) ~ 1, weights = trials, which are whole numbers.
    ("Surv(exact, status) ~ 1", "trials"): (
        [0.8548786, 0.7633574, 0.6168819, 0.4368211],
        [0.006743033, 0.008198233, 0.009693735, 0.011075313],
    ),
    # Surv(start, time, status) ~ 1, cluster = id, robust = TRUE
    ("Surv(start, time, status) ~ cluster(id)", None): (
        [0.3902960, 0.2903075, 0.1999728, 0.1266373],
        [0.04012597, 0.03247572, 0.02527474, 0.01823715],
    ),
}


@pytest.mark.parametrize(("formula", "weight"), FROM_R)
def test_weights_and_clusters_are_survfits(formula, weight):
    with pytest.warns(FedspanWarning) if weight == "trials" else np.errstate():
        found = fit(formula, weight=weight).survival_table().iloc[1:]
    survival, errors = FROM_R[formula, weight]
    assert found["survival"].tolist() == pytest.approx(survival, abs=1e-7)
    assert found["std_err"].tolist() == pytest.approx(errors, rel=0.005)


def test_a_third_status_gives_the_cumulative_incidence_too():
    # survfit(Surv(time, factor(cause)) ~ 1), whose estimates are those of cuminc(time, cause).
    expected = [[0.1184075, 0.1949545, 0.2864474, 0.3803954]]
    expected += [[0.01319458, 0.01625405, 0.01904753, 0.02204022]]
    found = fit("Surv(time, cause) ~ 1", positive=1).survival_table().loc["all"].loc[TIMES]
    columns = ["incidence", "incidence_std_err"]
    assert pytest.approx(np.array(expected), abs=1e-7) == found[columns].to_numpy().T
    alone = fit("Surv(time, cause) ~ 1", positive=1, censored=[0, 2])
    alone = alone.survival_table().loc["all"].loc[TIMES]
    assert "incidence" not in alone
    assert found[alone.columns].equals(alone)
    defined = by_definition(ROWS[["time"]].assign(status=ROWS.cause), TIMES)
    assert defined["incidence"].tolist() == pytest.approx(expected[0], abs=1e-7)


@pytest.mark.parametrize(
    ("labels", "event", "may_compete"),
    [
        ([0, 1, 2], "cause == 1", True),
        (["alive", "relapse", "death"], "cause == 'relapse'", True),
        ([1, 2, 2], "cause == 2", False),
        ([9, 2, 2], "cause == 2", False),
        ([0, 1, 2], "cause %in% c(1, 2)", False),
        ([1, 2, 3], "cause > 1", False),
        (["alive", "relapse", "death"], "cause != 'alive'", False),
    ],
)
def test_a_condition_may_not_hide_a_competing_event(labels, event, may_compete):
    rows = ROWS.assign(cause=np.array(labels)[ROWS.cause])
    if may_compete:
        with pytest.raises(SettingError, match=r"several values of 'cause'.*--positive"):
            fit(f"Surv(time, {event}) ~ x", rows)
        assert fit(f"Surv(time, {event}) ~ x", rows, curves=False, times=None).converged_
    else:
        expected = fit("Surv(time, status) ~ 1").survival_table()
        assert fit(f"Surv(time, {event}) ~ 1", rows).survival_table().equals(expected)


def test_a_study_judges_the_weights_and_the_censorings(tmp_path):
    rows, data = ROWS.query("site > 's06'"), {"site": "site", "roles": {"weight": "weight"}}
    settings = {"formula": "Surv(time, cause > 0) ~ x", "curves": True}
    found = in_a_study(rows, tmp_path, settings, data).coef_table()["std_err"]
    expected = fit("Surv(time, status) ~ x", rows, "weight", cov_type="robust").coef_table()
    assert found.tolist() == pytest.approx(expected["std_err"].tolist(), rel=1e-4)


def test_a_row_that_lacks_its_group_stays_in_the_model():
    rows = ROWS.assign(h=ROWS.h.mask((ROWS.z > 7) | (ROWS.site == "s01")))
    model = fit("Surv(time, status) ~ x", rows, curves="h", times=[10, 40])
    # coxph(Surv(time, status) ~ x + strata(site)), survfit(... ~ h) and survdiff by site
    assert (model.n_obs_, *model.coef_) == pytest.approx((600, 0.4698396982))
    found = model.survival_table().drop(0, level="time")
    assert found["survival"].tolist() == pytest.approx([0.7247075, 0.4085593, 0.7628531, 0.4580872])
    errors = [0.03133052, 0.03939199, 0.02773379, 0.03778698]
    assert found["std_err"].tolist() == pytest.approx(errors)
    assert model.log_rank_test()["statistic"] == pytest.approx(2.162053668)
    with pytest.raises(DataError, match="'h' is empty"):
        fit("Surv(time, status) ~ x", rows.assign(h=None), curves="h")


@pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")
@pytest.mark.parametrize(("lacking", "used"), [(60, 497), (2, 495)])
def test_a_study_keeps_those_who_lack_a_group_unless_they_are_few(lacking, used, tmp_path):
    """The model's sums, less the curves', would be those few people's times and statuses."""
    rows = ROWS.query("site > 's06'").sample(frac=1, random_state=0)
    rows = rows.assign(h=rows.h.mask(np.arange(len(rows)) < lacking))
    settings = {"formula": "Surv(time, status) ~ x", "curves": "h", "times": TIMES}
    model = in_a_study(rows, tmp_path, settings)
    expected = fit(rows=rows.tail(used), **settings)
    assert (model.n_obs_, *model.coef_) == pytest.approx((used, *expected.coef_))
    assert model.log_rank_test() == pytest.approx(expected.log_rank_test())
    assert (model.survival_table() - expected.survival_table())["survival"].abs().max() < 0.025
    assert "left out of the curves" in report.page(model._record).methods


def test_the_reference_for_simulations_is_survfit():
    # survfit(Surv(start, time, factor(cause)) ~ 1, id = row, weights = weight)
    found = by_definition(ROWS.assign(status=ROWS.cause), TIMES)["incidence"]
    assert found.tolist() == pytest.approx([0.3960481, 0.4843995, 0.5650804, 0.6109477], abs=1e-7)
    found = by_definition(ROWS[["status", "weight"]].assign(time=ROWS.exact), TIMES)["survival"]
    assert found.tolist() == pytest.approx(FROM_R["Surv(exact, status) ~ 1", "weight"][0], abs=1e-7)


def test_an_influence_is_the_derivative_by_a_rows_weight():
    rng = np.random.default_rng(0)
    entry, status, weight = rng.integers(-1, 3, 40), rng.integers(0, 3, 40), rng.uniform(1, 2, 40)
    exit = entry + rng.integers(1, 6, 40)

    def limit(weight):
        bins = np.arange(8)[:, None]
        at_risk = ((entry < bins) & (bins <= exit)) @ weight
        events = (((exit == bins) & kind) @ weight for kind in (status == 1, status > 0))
        return ProductLimit(at_risk, *(own / at_risk for own in events))

    def estimates(weight):
        return np.array([np.log(limit(weight).survival[4]), limit(weight).incidence[4]])

    slopes = [(estimates(weight + h) - estimates(weight - h)) / 2e-6 for h in 1e-6 * np.eye(40)]
    assert limit(weight).influence(4, entry, exit, status) == pytest.approx(
        np.array(slopes), abs=1e-8
    )


def test_the_censoring_is_known_by_its_label_or_is_named():
    expected = fit("Surv(time, cause) ~ 1", positive=1).survival_table()

    def labelled(labels, **settings):
        rows = ROWS.assign(cause=np.array(labels)[ROWS.cause])
        return fit("Surv(time, cause) ~ 1", rows, positive=labels[1], **settings).survival_table()

    assert labelled(["Censored", "relapse", "death"]).equals(expected)
    assert labelled([3, 1, 2], censored=3).equals(expected)
    assert "incidence" not in labelled(["alive", "death", "lost to follow-up"])
    with pytest.raises(SettingError, match=r"another status.*--censored"):
        labelled([3, 1, 2])
    with pytest.raises(SettingError, match="1 cannot be the censoring"):
        labelled([3, 1, 2], censored=[1])
    with pytest.raises(SettingError, match="ask for curves too"):
        labelled([3, 1, 2], censored=3, curves=False, times=None)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("exact_rows", "within"), [(10_000, 1e-9), (100, 0.015)])
def test_without_floors_the_curves_are_exact(kind, exact_rows, within, monkeypatch):
    monkeypatch.setattr(estimation, "EXACT_ROWS", exact_rows)
    rows = follow_up(kind, 1000, 3)
    settings, _ = model_of(rows, times := telling_times(rows))
    model = FederatedCox(**settings, cov_type="robust" if "weight" in rows else "classical")
    found = model.fit(rows, sample_weight=rows.get("weight"), sites=rows.site).survival_table()
    found, expected = found.loc["all"].loc[times], by_definition(rows, times)
    compared = expected["rows"] >= (1 if exact_rows > 1000 else 100)
    for name in found.columns.intersection(["survival", "incidence"]):
        assert (found[name] - expected[name])[compared].abs().max(skipna=False) < within


def test_nothing_is_said_of_times_after_all_follow_up():
    rows = pd.DataFrame({"site": "a", "time": [0, 2, 4, 4, 9], "status": [1, 1, 0, 1, 0]})
    found = fit("Surv(time, status) ~ 1", rows, times=[3, 9, 10]).survival_table()
    assert found["survival"].tolist() == pytest.approx([0.8, 0.6, 0.4, np.nan], nan_ok=True)
    assert found[["at_risk", "events", "censored"]].to_numpy().T.tolist() == [
        [4, 3, 0, 0],
        [1, 1, 1, 0],
        [0, 0, 2, 0],
    ]
    all_die = fit("Surv(time, status) ~ 1", rows.assign(status=1), times=[10]).survival_table()
    assert all_die["survival"].tolist() == [0.8, 0]


@pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_under_floors_the_curves_are_close(kind, tmp_path):
    rows = follow_up(kind, 500, 8, seed=1)
    model = in_a_study(rows, tmp_path, *model_of(rows, times := telling_times(rows)))
    found, expected = model.survival_table().loc["all"].loc[times], by_definition(rows, times)
    for name in found.columns.intersection(["survival", "incidence"]):
        assert (found[name] - expected[name]).abs().max() < 0.025
        assert found[name][expected["rows"] >= 100].notna().all()
    intervals = model.survival_intervals()
    assert intervals["events"].min() >= 5
    assert intervals["events"].sum() == (rows.status == 1).sum()
    followed = (rows.time - rows.get("start", 0)) * rows.get("weight", 1)
    assert intervals["person_time"].sum() == pytest.approx(followed.sum())


@pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")
def test_the_times_change_no_estimate_and_the_masks_little(tmp_path):
    rows, settings = (
        ROWS.query("site > 's06'"),
        {"formula": "Surv(exact, status) ~ h", "curves": "h"},
    )
    usual = in_a_study(rows, tmp_path, settings).survival_table()
    # Without masks each site must reach the floor alone, so the same sums cannot be taken.
    for secure, within in [(True, 1e-6), (False, 0.025)]:
        few = in_a_study(rows, tmp_path, settings | {"times": [20, 33.3]}, secure=secure)
        found, expected = (t.xs(20, level="time") for t in (few.survival_table(), usual))
        assert found["survival"].tolist() == pytest.approx(
            expected["survival"].tolist(), abs=within
        )


@pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")
def test_what_the_floor_leaves_unknown_is_withheld_with_the_reason(tmp_path):
    parts = {"large": 400, "small": 20, "few events": 60, "no events": 30}
    rows = pd.concat(follow_up("days", n, 4).assign(arm=arm) for arm, n in parts.items())
    rows["status"] = rows.status.mask(rows.arm == "no events", 0)
    rows["status"] = rows.status.mask(rows.arm == "few events", 1 * (rows.index < 3))
    rows = pd.concat([rows.assign(used=1), rows[:1].assign(site="none", used=0)])
    rows = pd.concat([rows, rows[:1].assign(site="one")])
    settings = {"formula": "Surv(time, status) ~ 1", "curves": "arm", "times": [200, 5000]}
    model = in_a_study(rows, tmp_path, settings, {"site": "site", "where": "used == 1"})
    survival = model.survival_table()["survival"]
    assert survival.xs(200, level="time").dropna().index.tolist() == ["large", "no events"]
    assert survival["no events", 200] == 1
    assert survival.xs(5000, level="time").isna().all()
    assert "not given for 'few events' at 0, 200, 5000;" in " ".join(model.summary().split())
    assert "few events" not in model.survival_intervals().index


@pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")
def test_a_small_group_has_a_curve_whose_errors_allow_for_the_floor(tmp_path):
    rows = follow_up("continuous", 60, 3)
    settings, data = model_of(rows, times := telling_times(rows))
    found = in_a_study(rows, tmp_path, settings, data).survival_table().loc["all"].loc[times]
    pooled = fit(rows=rows, **settings).survival_table().loc["all"].loc[times]
    expected = by_definition(rows, times)
    assert found["survival"][expected["rows"] >= 20].notna().mean() > 0.9
    assert ((found["survival"] - expected["survival"]) ** 2).mean() ** 0.5 < 0.015
    # The doubt is about 0.013 beside a sampling error of about 0.06.
    assert 1.01 < (found["std_err"] / pooled["std_err"]).median() < 1.12


def test_small_intervals_join_a_neighbour():
    cells = grid.Candidates(np.full(7, 6), np.zeros(7, bool), floor=5, known=1)
    certain = np.array([3, 9, 4, -2, 5, 7, 2])
    assert np.flatnonzero(cells.grid(6 + certain)).tolist() == [3, 4, 6]
    assert not cells.grid(6 + np.array([1, 0, 2, -1, 0, 1, 0])).any()


def test_a_stored_life_table_is_still_read():
    # Its times are whole numbers on its grid, where a life table is Kaplan and Meier's estimate.
    stored = fedspan.load(saved_runs.RUNS / "v1-cox").survival_table()
    again = saved_runs.fit("v1-cox").survival_table()
    pd.testing.assert_frame_equal(stored, again)


def test_the_command_labels_the_incidence(cli, tmp_path):
    ROWS.assign(cause=ROWS.cause + 1).to_csv(path := tmp_path / "rows.csv", index=False)
    model = "--formula", "Surv(time, cause) ~ 1", "--positive", "2", "--censored", "1"
    run = "--site", "site", "--times", "5,40", "--json", "--out", tmp_path / "run"
    found = json.loads(cli("cox", path, *model, *run).out)
    assert found["competing_events"] == ["3"]
    assert found["survival"][-1]["incidence"] == pytest.approx(0.3803954)
    page = (tmp_path / "run" / "report.html").read_text()
    assert all(
        text in page for text in ("Cumulative incidence", "Cause-specific survival", "Aalen")
    )


def test_the_mgus_and_nhefs_cohorts(shared_data):
    folder = shared_data.parent / "cases" / "studies"
    model = FederatedCox("Surv(etime, event) ~ sex", positive="pcm", curves="sex", times=[360])
    women = model.fit(Sites(folder / "competing-risks" / "data.csv", site="site")).survival_table()
    found = women.loc[("F", 360), ["survival", "incidence"]]
    assert found.tolist() == pytest.approx([0.520, 0.157], abs=5e-4)

    rows = Sites(folder / "weighted-curves" / "data.csv", site="site", roles={"weight": "w"})
    model = FederatedCox("Surv(t, death) ~ qsmk", cov_type="robust", curves="qsmk").fit(rows)
    found = model.survival_table().xs(120, level="time")
    assert found["survival"].tolist() == pytest.approx([0.816, 0.812], abs=5e-4)
    assert found["std_err"].tolist() == pytest.approx([0.011844864, 0.020809407])
