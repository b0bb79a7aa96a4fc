"""Histograms, curves, bins of risk and items: each test tries to place a few people, and fails.

Each attempt is also made with the floor at 1, or on exact counts, where it succeeds.
"""

from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from fedspan import FederatedGLM, FederatedSummary, Study
from fedspan.algorithms.summaries import blurring
from fedspan.algorithms.summaries.blurring import Blur
from fedspan.core.cohort import Cohort
from fedspan.core.errors import Refusal
from fedspan.core.host import SiteHost
from fedspan.core.release import Floors
from fedspan.core.sitedata import SiteData
from fedspan.core.studyfolder import StudyRecord
from fedspan.data.ratings import FEW_RATERS
from fedspan.models.completion.result import FittedCompletion
from fedspan.models.cox.curves.follow_up import FollowUp
from fedspan.protocol.site import Site
from fedspan.study import report
from fedspan.study.plan import Plan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SITES = ["east", "north", "south"]
BOTH = pytest.mark.parametrize("secure", [True, False])


def people(rows=180, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"site": np.resize(SITES, rows), "age": random.integers(30, 86, rows)})
    table["arm"] = random.choice(["drug", "placebo"], rows)
    table["smoker"] = random.choice(["no", "yes"], rows)
    table["bmi"] = random.normal(27, 4, rows).round(1)
    table["cd4"] = random.lognormal(6.3, 0.35, rows).round()
    table["days"] = np.ceil(random.exponential(400, rows))
    table["died"] = 1 * (random.random(rows) < table["age"] / 120)
    return table


@dataclass
class Term:
    """A site's reply before any mask, and what it would be without noise."""

    site: str
    request: object
    sent: dict
    exact: dict
    tally: dict


@contextmanager
def terms():
    """Yields a list that gains each reply that a site gives the coordinator."""
    found, step, answer = {}, Site._step, SiteHost.answer

    def answering(host, request):
        with patch.object(Blur, "draws", lambda self, label, size: np.zeros(size)):
            exact = answer(host, request).total
        sent = answer(host, request)
        key = id(host), request.label, request.exchange
        found[key] = Term(host.data.all_names[0], request, sent.total, exact, sent.tally)
        return sent

    def stepping(*arguments):
        with patch.object(SiteHost, "answer", answering):
            return step(*arguments)

    with patch.object(Site, "_step", stepping):
        yield (listed := [])
    listed += found.values()


def study(table, folder, *analyses, secure=True, **floors):
    """The results, and the sites' terms."""
    table.to_csv(path := folder / "rows.csv", index=False)
    named = [{"name": str(number)} | own for number, own in enumerate(analyses)]
    with terms() as heard:
        plan = {"secure": secure, "data": {"site": "site"}, "analysis": named}
        results = Study(plan).run(path, **floors)
    assert not results.failures
    return list(results.values()), heard


def published(model):
    return report.page(StudyRecord.of_run(model._record))


def views(heard, name, secure):
    """Each (received, exact) array that some party can form from an exchange's replies."""
    holding = [term for term in heard if name in term.sent]
    for exchange in sorted({term.request.exchange for term in holding}):
        own = np.array(
            [(t.sent[name], t.exact[name]) for t in holding if t.request.exchange == exchange]
        )
        assert len(own) == len(SITES)
        yield own.sum(axis=0)
        yield from own.sum(axis=0) - own if secure else own


def placed(heard, name, secure):
    """The most, in any party's view, of the bins of 1 to 4 people whose count it can read off."""
    shares = []
    for received, exact in views(heard, name, secure):
        few = (exact == exact.round()) & (exact > 0) & (exact < 5)
        if few.sum() >= 20:
            shares.append((received.round() == exact)[few].mean())
    return max(shares)


def test_to_the_best_linear_test_a_person_is_no_larger_than_the_noise():
    host = SiteHost(SiteData.from_sites({"a": {"x": np.arange(50.0)}}), Floors())
    blur, edges = Blur.of(Cohort(host, np.array([0]), 0, 0), None), np.arange(1.0, 40)
    draws = [blur.histogram(str(n), edges, np.arange(50.0), np.ones(50)) for n in range(1500)]
    counts = np.array(draws)[:, :-1]
    assert counts.sum(axis=1) == pytest.approx(50)
    assert counts.mean(axis=0) == pytest.approx([1] * 39 + [11], abs=0.2)
    covariance = np.cov(counts.T)
    assert covariance == pytest.approx(blurring.noise_covariance(draws[0]), abs=0.35)
    # A person's shift of the counts, in deviations of the statistic that shows it best.
    shifts = np.linalg.pinv(covariance, 1e-9).diagonal() ** 0.5
    assert shifts.mean() == pytest.approx(1, abs=0.05) and shifts.max() < 1.4
    assert counts.cumsum(axis=1)[:, 19].std() == pytest.approx(blurring.doubt(draws[0]), rel=0.15)


def test_the_noise_is_secret_repeatable_and_as_large_as_a_person():
    def noise(other, floor=5, people=None):
        columns = {"x": np.arange(40.0), "other": other}
        data = SiteData.group(columns, np.zeros(40, int), ["a"], people=people)
        cohort = Cohort(SiteHost(data, Floors(level_count=floor)), np.array([0]), 0, 0)
        assert cohort.secret != data.fingerprint()
        total = Blur.of(cohort, None).histogram("x", np.arange(1.0, 40), columns["x"], np.ones(40))
        return total[:-1] - 1

    usual = noise(np.zeros(40))
    assert (noise(np.zeros(40)) == usual).all()
    assert abs(np.corrcoef(noise(np.eye(40)[0]), usual)[0, 1]) < 0.5
    assert noise(np.zeros(40), floor=10) == pytest.approx(2 * usual)
    assert noise(np.zeros(40), people=np.arange(40) // 4) == pytest.approx(4 * usual)


@BOTH
def test_06_no_curve_places_a_death(tmp_path, secure):
    table, times = people(), np.arange(0, 700, 10)
    settings = {"formula": "Surv(days, died) ~ arm", "curves": "arm", "times": times.tolist()}
    analysis = {"model": "FederatedCox", "settings": settings}

    def lone_deaths(model):
        """Of the published intervals that seem to hold one death, the share that do."""
        right = []
        for arm, curve in model.survival_table().groupby(level="group"):
            survival, at_risk = curve[["survival", "at_risk"]].to_numpy(float).T
            seeming = (at_risk[:-1] * (1 - survival[1:] / survival[:-1])).round()
            days = table.days[(table.arm == arm) & (table.died == 1)]
            right += list(np.histogram(days, times + 0.5)[0][seeming == 1] == 1)
        return np.mean(right)

    (model,), heard = study(table, tmp_path, analysis, secure=secure)
    assert placed(heard, "histograms", secure) < 0.5 and lone_deaths(model) < 0.6
    assert model.survival_intervals()["events"].min() >= 5
    if secure:
        (model,), heard = study(table, tmp_path, analysis, min_level_count=1)
        assert placed(heard, "histograms", secure) == 1 and lone_deaths(model) == 1


@BOTH
@pytest.mark.parametrize("trouble", ["none", "large site", "early site", "visits", "repeated"])
def test_no_exact_count_by_time_rests_on_few_people(tmp_path, secure, trouble):
    table = people(480, seed=1).assign(id=np.arange(480))
    if trouble == "large site":
        table["site"] = table.site.where(table.id % 5 == 0, "east")
    elif trouble == "early site":
        table["site"] = table.site.mask(table.days.between(100, 250) & (table.id % 20 > 0), "east")
    elif trouble == "visits":
        table["days"] = table.days.where(table.id % 2 == 0, np.ceil(table.days / 200) * 200)
    elif trouble == "repeated":
        table["id"] = table.groupby("site").days.rank(method="first") // 2 * 3 + table.id % 3
    settings = {"formula": "Surv(days, died) ~ cluster(id)", "curves": True}
    heard = study(table, tmp_path, {"model": "FederatedCox", "settings": settings}, secure=secure)[
        1
    ]
    asked = [term.request.message for term in heard if "sums" in term.sent]
    # Without masks, some of these leave no interval that every site fills.
    assert asked or (not secure and trouble != "none")
    for message in asked[:1]:
        for status, grid in enumerate(message["grids"][0, :2]):
            rows, cuts = table[table.died == status], message["ends"][grid > 0][:-1]
            cells = rows.groupby([np.searchsorted(cuts, rows.days), "site"]).id.nunique()
            counts = cells.unstack(fill_value=0).to_numpy()
            hiding = counts.sum(axis=1) - counts.max(axis=1) if secure else counts.min(axis=1)
            assert not grid.any() or (hiding >= np.maximum(grid[grid > 0], 5)).all()


def two_sets_of_curves(**second):
    settings = {"formula": "Surv(days, died) ~ age", "curves": True}
    return [{"model": "FederatedCox", "settings": settings | own} for own in ({}, second)]


def test_two_sets_of_curves_show_no_few_deaths_between_two_close_times(tmp_path, monkeypatch):
    table = people(480, seed=1)
    analyses = two_sets_of_curves(formula="Surv(days, died) ~ bmi")
    deaths = table.days[table.died == 1]

    def recovered():
        """The true counts of 1 to 4 deaths between two times, from all exact running totals."""
        so_far = defaultdict(Counter)
        for term in study(table, tmp_path, *analyses)[1]:
            if term.request.label == "FollowUp.sum_intervals":
                ends, (grids,) = term.request.message["ends"], term.request.message["grids"]
                counts, sizes = np.zeros(grids.shape), grids[grids > 0]
                counts[grids > 0] = term.sent["sums"][0, np.cumsum(sizes) - sizes]
                cuts = zip(ends[grids[1] > 0], counts[1, grids[1] > 0].cumsum(), strict=True)
                so_far[grids.tobytes()].update(dict(cuts))
        known = sorted(cut for grid in so_far.values() for cut in grid.items())
        return [
            more - fewer
            for (start, fewer), (end, more) in pairwise(known)
            if 0 < more - fewer == deaths.between(start, end, "right").sum() < 5
        ]

    assert recovered() == []
    policy = Plan.policy
    monkeypatch.setattr(Plan, "policy", lambda *given: replace(policy(*given), barred=frozenset()))
    assert recovered()


def test_a_site_refuses_exact_counts_for_a_second_set_of_curves(tmp_path, monkeypatch):
    monkeypatch.setattr("fedspan.models.cox.curves.request.GRID_STEP", "another step")
    people().to_csv(path := tmp_path / "rows.csv", index=False)
    first, second = two_sets_of_curves(curves="arm")
    named = [first | {"name": "a"}, second | {"name": "b"}]
    failures = Study({"data": {"site": "site"}, "analysis": named}).run(path).failures
    assert list(failures) == ["b"] and "only an earlier analysis may ask" in failures["b"]


def test_curves_by_a_column_that_names_the_sites_need_the_plans_leave(tmp_path):
    people().assign(clinic=lambda rows: rows.site).to_csv(
        path := tmp_path / "rows.csv", index=False
    )
    settings = {"formula": "Surv(days, died) ~ 1", "curves": "clinic"}
    analyses = [
        {"name": by, "model": "FederatedCox", "settings": settings | {"curves": by}}
        for by in ("clinic", "arm")
    ]
    plan = {"data": {"site": "site"}, "analysis": analyses}
    failures = Study(plan).run(path).failures
    assert list(failures) == ["clinic"] and "names the sites" in failures["clinic"]
    assert not Study(plan | {"per_site": ["summaries"]}).run(path).failures


def test_a_lower_bound_is_certain_but_seldom_the_count():
    host = SiteHost(SiteData.from_sites({"a": {"x": np.arange(50.0)}}), Floors())
    bounds = Blur.of(Cohort(host, np.array([0]), 0, 0), None).at_most("x", np.full(4000, 3))
    assert bounds.max() == 3 and (bounds == 3).mean() < 0.4
    assert bounds.std() == pytest.approx(1, abs=0.05)


def test_a_site_refuses_plain_sums_on_a_grid_that_it_does_not_fill():
    rows = {"time": np.arange(12.0), "weight": np.ones(12)}
    rows |= {"status": np.ones(12, int), "group": np.zeros(12, int)}
    cohort = Cohort(SiteHost(SiteData.from_sites({"a": rows}), Floors()), np.array([0]), 0, 0)

    def counts(cut):
        grids = np.zeros((1, 4, 12), int)
        grids[0, 1, [cut, -1]] = 1
        message = grids, np.zeros((1, 2, 12)), np.array(False), np.array([5, 1])
        return FollowUp().sum_intervals(cohort, rows["time"], *message).send["sums"].tolist()

    assert counts(4) == [[5, 7]]
    with pytest.raises(Refusal, match="too few of its people"):
        counts(3)


@BOTH
def test_13_no_bin_of_risk_shows_its_events(tmp_path, secure):
    table = people()
    settings = {"formula": "died ~ age + bmi", "family": "binomial", "validate": "apparent"}
    analysis = {"model": "FederatedGLM", "settings": settings}
    (model,), heard = study(table, tmp_path, analysis, secure=secure)
    assert not any("risks" in term.sent for term in heard)
    assert placed(heard, "blurred_risks", secure) < 0.5
    found, exact = (
        model.validation_,
        FederatedGLM(**settings).fit(table, sites=table.site).validation_,
    )
    for point in found["curve"]:
        assert point["rows"] * min(point["observed"], 1 - point["observed"]) >= 5
    assert found["brier"] == pytest.approx(exact["brier"])
    assert found["observed"] == pytest.approx(exact["observed"])
    assert found["auc"] == pytest.approx(exact["auc"], abs=0.025)
    assert found["calibration_slope"] == pytest.approx(1, abs=0.05)
    if secure:
        assert placed(study(table, tmp_path, analysis, min_level_count=1)[1], "risks", True) == 1


def table_of(by, *features, **data):
    return {"model": "FederatedSummary", "data": {"target": by, "features": [*features]} | data}


@BOTH
def test_12_no_histogram_places_a_value(tmp_path, secure):
    table, analysis = people(), table_of("arm", "cd4", "bmi")
    (model,), heard = study(table, tmp_path, analysis, secure=secure)
    assert placed(heard, "histograms", secure) < 0.5
    exact = FederatedSummary().fit(table[["cd4", "bmi"]], table.arm, table.site).table_
    found, exact = (own.query("split != 'site'").reset_index() for own in (model.table_, exact))
    assert found[["mean", "sd"]].to_numpy() == pytest.approx(exact[["mean", "sd"]].to_numpy())
    errors = found.loc[:, "q1":"q3"] - exact.loc[:, "q1":"q3"]
    assert errors.abs().div(exact.q3 - exact.q1, axis=0).max(axis=None, skipna=False) < 0.3
    if secure:
        heard = study(table, tmp_path, analysis, min_level_count=1)[1]
        assert placed(heard, "histograms", secure) == 1


def test_two_tables_of_a_column_do_not_place_those_whom_one_leaves_out(tmp_path):
    table = people().assign(left_out=lambda rows: 1 * (rows.index < 15))
    table.loc[:14, "arm"] = "drug"  # so that the floors let the two tables differ by them
    analyses = table_of("arm", "cd4"), table_of("arm", "cd4", where="left_out == 0")

    def error(**floors):
        """Of the number left out below each value, as the difference of the tables gives it."""
        heard, below = study(table, tmp_path, *analyses, **floors)[1], []
        values = np.quantile(table.cd4, np.linspace(0.05, 0.95, 60), method="lower") + 0.5
        last = [term for term in heard if term.request.label == "Tabulation.tabulate"]
        for edges in {term.request.message["edges"].tobytes() for term in last}:
            own = [
                t.sent["histograms"] for t in last if t.request.message["edges"].tobytes() == edges
            ]
            edges, running = np.frombuffer(edges), np.sum(own, axis=(0, 1, 2)).cumsum()
            below.append(np.interp(values, edges, running[: len(edges)]))
        truth = np.searchsorted(np.sort(table.cd4[:15]), values)
        return np.sqrt(np.mean((np.abs(np.subtract(*below)) - truth) ** 2))

    assert error() > 2 and error(min_level_count=1) < 0.3


def test_knots_come_from_blurred_histograms(tmp_path):
    table = people()
    analysis = {"model": "FederatedGLM", "settings": {"formula": "bmi ~ ns(cd4, df=2)"}}
    (model,), heard = study(table, tmp_path, analysis)
    assert placed(heard, "histograms", True) < 0.5
    (knots,) = model._fitted.encoder.knots.values()
    assert [(table.cd4 < knot).mean() for knot in knots] == pytest.approx(
        [0.05, 0.5, 0.95], abs=0.05
    )


@BOTH
def test_17_a_small_cell_leaves_no_site_out_of_the_groups(tmp_path, secure):
    table = people()
    table["smoker"] = np.where((table.died == 1) & (table.index > 0), "yes", table.smoker)
    table.loc[0, ["died", "smoker"]] = 1, "no"
    (model,), _ = study(table, tmp_path, table_of("died", "smoker"), secure=secure)
    found = model.table_.query("split == 'group'").set_index(["part", "level"])["count"]
    counts = table.groupby([table.died.astype(str), "smoker"]).size()
    assert found.to_dict() == counts.to_dict() and found["1", "no"] == 1
    shown = {row[0].strip(): row[1:] for row in published(model).lead[0].rows}
    assert "<5" in shown["no"] and "†" not in str(shown)


def test_a_small_group_without_quartiles_still_hides_a_dominated_mean(tmp_path):
    table = people().assign(arm=lambda rows: np.where(rows.index < 15, "few", rows.arm))
    table.loc[0, "cd4"] = 987_654
    (model,), _ = study(table, tmp_path, table_of("arm", "cd4"))
    few = model.table_.query("part == 'few'").iloc[0]
    assert np.isnan(few.q3) and few["mean"] == pytest.approx(table.cd4[:15].mean())
    main = published(model).lead[0]
    assert "*" in main.rows[0][["few" in head for head in main.columns].index(True)]


#: By item, its raters at each site. One of the last item's raters gives it six ratings.
RATERS = {
    "popular": (20, 20, 20), "liked": (15, 9, 12), "local": (8, 0, 0), "nearly local": (8, 1, 0),
    "widespread": (5, 3, 3), "thin": (4, 4, 4), "hiv-test": (1, 0, 0), "repeated": (0, 1, 0),
}  # fmt: skip


@pytest.mark.parametrize(
    ("secure", "catalogue", "solver", "used"),
    [
        (True, None, "als", [60, 36, 8, 8, 11, 0, 0, 0]),
        (False, None, "projected", [60, 36, 8, 8, 5, 0, 0, 0]),
        (True, list(RATERS), "als", [60, 36, 8, 8, 11, 12, 0, 0]),
    ],
)
def test_16_an_item_with_few_raters_stays_at_its_site(tmp_path, secure, catalogue, solver, used):
    rows = [
        (site, f"{site}{user}", item)
        for item, raters in RATERS.items()
        for site, count in zip(SITES, raters, strict=True)
        for user in [*range(count)] * (6 if item == "repeated" else 1)
    ]
    table = pd.DataFrame(rows, columns=["site", "user", "item"])
    table["rating"] = np.random.default_rng(0).integers(1, 6, len(table))
    analysis = {
        "model": "MatrixCompletion",
        "data": {"target": "rating", "features": ["user", "item"]},
    }
    analysis["settings"] = {"rank": 1, "max_rounds": 2, "solver": solver}
    analysis["settings"] |= {"items": catalogue} if catalogue else {}

    (model,), heard = study(table, tmp_path, analysis, secure=secure)
    fit = FittedCompletion.of(model._record)
    counts = dict(zip(fit.item_ids, fit.item_counts, strict=True))
    assert [counts.get(item, 0) for item in RATERS] == used
    assert model._record.n_rows == sum(used)
    assert f"{len(table) - sum(used)} rows for {FEW_RATERS}" in published(model).lead[0]
    told = str(published(model)) + str([term.tally for term in heard])
    assert "popular" in told and "hiv-test" not in told and "repeated" not in told
    # No number that leaves any site depends on the lone rating.
    table.loc[table.item == "hiv-test", "rating"] = 40
    again = study(table, tmp_path, analysis, secure=secure)[1]
    for first, second in zip(heard, again, strict=True):
        assert first.tally == second.tally
        assert all((first.sent[name] == second.sent[name]).all() for name in first.sent)
