"""Histograms, curves, bins of risk and items: each test tries to place a few people, and fails.

Each attempt is also made with the floor at 1, or on exact counts, where it succeeds.
"""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from fedspan import FederatedGLM, Study
from fedspan.algorithms.summaries import blurring
from fedspan.algorithms.summaries.blurring import Blur
from fedspan.core.cohort import Cohort
from fedspan.core.host import SiteHost
from fedspan.core.release import Floors
from fedspan.core.sitedata import SiteData
from fedspan.engines.local import LocalTransport

pytestmark = pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")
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
    found, ask, answer = {}, LocalTransport.ask, SiteHost.answer

    def answering(host, request):
        with patch.object(Blur, "draws", lambda self, label, size: np.zeros(size)):
            exact = answer(host, request).total
        sent = answer(host, request)
        key = id(host), request.label, request.exchange
        found[key] = Term(host.data.all_names[0], request, sent.total, exact, sent.tally)
        return sent

    def asking(transport, requests, timeout):
        with patch.object(SiteHost, "answer", answering):
            yield from ask(transport, requests, timeout)

    with patch.object(LocalTransport, "ask", asking):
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


@pytest.mark.slow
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


@pytest.mark.slow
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
