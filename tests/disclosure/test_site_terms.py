"""Values by site: a term that names the sites, a mixed model's totals, and a site's own fit."""

import re
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import fedspan
from fedspan.data.accounting import SINGLED_OUT
from fedspan.disclosure import naming
from fedspan.protocol.coordinator import Coordinator
from fedspan.protocol.secure import screening
from fedspan.protocol.secure.guess import GUESS, read_guesses
from tests.support.overhearing import overhearing
from tests.support.totals import rehearsed


def clinics(sizes=(50, 60, 70)):
    rng, number = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    x, arm = rng.normal(size=len(number)), np.arange(len(number)) % 2
    table = pd.DataFrame({"site": np.array(list("abcd"))[number], "x": x, "arm": arm})
    return table.assign(
        clinic=np.array(["north", "south", "east", "west"])[number],
        teaching=1 * (number == 0),
        y=rng.normal(number + x),
        event=1 * (rng.random(len(x)) < expit(x)),
        time=rng.exponential(size=len(x)),
    )


def means_by_clinic(totals):
    """What the first sums give for the mean outcome of each column's rows, in any clinic."""
    start = next(total for total in totals if total.step == "regression.start")
    encoder, sums = start.preparer.encoder, start.sums
    products = sums["score"] * encoder.scales + sums["score"][0] * encoder.centers
    means = products / (sums["rows"] * encoder.centers + 1e-300) + start.preparer.shift
    return dict(zip(encoder.feature_names, means, strict=True))


@pytest.mark.parametrize(("term", "column"), [("clinic", "clinic=north"), ("teaching", "teaching")])
def test_a_term_that_names_a_site_gives_its_mean_only_if_the_plan_lists_it(tmp_path, term, column):
    table, formula = clinics(), f"y ~ x + {term}"
    totals = rehearsed(table, tmp_path, plan={"per_site": ["effects"]}, formula=formula)[1]
    assert means_by_clinic(totals)[column] == pytest.approx(table["y"][:50].mean())

    results, totals = rehearsed(table, tmp_path, formula=formula)
    assert list(means_by_clinic(totals)) == ["x"]
    adjusted = fedspan.FederatedGLM(formula="y ~ x + clinic").fit(table).coef_table()
    pd.testing.assert_frame_equal(results["fit"].coef_table(), adjusted.loc[["x"]])
    assert f"in place of '{term}'" in results["fit"].summary()


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"formula": "y ~ site"}, "nothing but their own means"),
        ({"formula": "y ~ x * clinic"}, "'x:clinic' would give estimates by site"),
        ({"formula": "event ~ x + clinic", "family": "binomial", "link": "probit"}, "cannot give"),
    ],
)
def test_what_would_still_give_values_by_site_is_refused_before_any_sum(tmp_path, settings, why):
    results, totals = rehearsed(clinics(), tmp_path, **settings)
    assert why in results.failures["fit"]
    assert 'per_site = ["effects"]' in results.failures["fit"]
    assert {total.step for total in totals} <= {"SpreadSurvey.measure_spread"}


def test_a_cox_model_needs_no_term_for_the_sites(tmp_path):
    fit = rehearsed(clinics(), tmp_path, "FederatedCox", formula="Surv(time, event) ~ x + clinic")[
        0
    ]
    assert fit["fit"].coef_names_ == ["x"]


def test_a_value_that_several_sites_share_stays_a_term(tmp_path):
    table = clinics((40, 40, 40, 40))
    table["teaching"] = 1 * (table.index < 80)
    assert rehearsed(table, tmp_path, formula="y ~ teaching")[0]["fit"].coef_names_ == ["teaching"]


def test_a_site_of_three_is_no_rare_level_where_it_gets_a_baseline_of_its_own(tmp_path):
    table, formula = clinics((50, 60, 70, 3)), "y ~ x + site"
    results, totals = rehearsed(table, tmp_path, formula=formula)
    adjusted = fedspan.FederatedGLM(formula=formula).fit(table).coef_table()
    pd.testing.assert_frame_equal(results["fit"].coef_table(), adjusted.loc[["x"]])
    assert list(means_by_clinic(totals)) == ["x"]

    # With coefficients for the sites, the sums would give those three people's mean.
    results, totals = rehearsed(table, tmp_path, plan={"per_site": ["effects"]}, formula=formula)
    assert "a level of column 'site' has fewer than 5" in results.failures["fit"]
    assert not totals


@pytest.mark.parametrize(("by", "group"), [("clinic", "north"), ("teaching", "1")])
def test_a_table_whose_groups_name_a_site_gives_its_mean_only_if_the_plan_lists_it(
    tmp_path, by, group
):
    table = clinics()

    def described(*per_site):
        asked = {"data": {"target": by, "features": ["y"]}, "plan": {"per_site": list(per_site)}}
        return rehearsed(table, tmp_path, "FederatedSummary", **asked)

    shown = described("summaries")[0]["fit"].table_
    mean = shown.loc[shown["part"].str.endswith(group), "mean"].item()
    assert mean == pytest.approx(table["y"][:50].mean())

    results, totals = described("effects")
    assert 'per_site = ["summaries"]' in results.failures["fit"]
    assert not any("tabulate" in total.step for total in totals)


def test_totals_that_give_sites_means_leave_out_a_site_of_two(tmp_path):
    fit = rehearsed(clinics((50, 60, 70, 2)), tmp_path, "FederatedMixed", formula="y ~ x")[0]["fit"]
    assert (fit.n_obs_, fit._record.training["dropped"]) == (180, {SINGLED_OUT: 2})


def test_a_sites_own_estimate_does_not_rest_on_one_person(tmp_path):
    table = clinics()
    table.loc[:49, "arm"] = 1 * (table.index[:50] == 0)

    def guess(floor):
        # With three sites, the published mean of their estimates, less two sites' own, is hers.
        sums = rehearsed(table, tmp_path, floor=floor, formula="y ~ arm", by_site="arm")[1]
        return next(total for total in sums if total.step == "regression.by_site").sums["sites"]

    assert (guess(floor=1), guess(floor=5)) == (3, 2)


def test_an_odds_ratio_on_few_events_is_not_given_under_a_sites_name(tmp_path):
    table = clinics()
    table.loc[:49, "event"] = 1 * ((table.index[:50] == 1) | (table.index[:50] % 4 == 0))
    settings = {"family": "binomial", "formula": "event ~ arm", "by_site": "arm"}
    fit = rehearsed(table, tmp_path, plan={"per_site": ["effects"]}, **settings)[0]["fit"]
    assert list(fit.by_site_table().dropna().index) == ["b", "c"]
    assert fit.heterogeneity().loc["arm", "sites"] == 3


@pytest.mark.parametrize(
    ("model", "data", "settings"),
    [
        ("FederatedGLM", {}, {"formula": "y ~ x + clinic"}),
        ("FederatedGLM", {}, {"formula": "y ~ x * teaching"}),
        ("FederatedSummary", {"target": "clinic", "features": ["y"]}, {}),
        ("FederatedCox", {}, {"formula": "Surv(time, event) ~ x", "curves": "clinic"}),
    ],
)
def test_a_column_that_names_the_sites_does_not_give_their_sizes(tmp_path, model, data, settings):
    def shows_the_size(*per_site):
        seen, exchange = [], Coordinator.exchange

        def listening(engine, request):
            answer = exchange(engine, request)
            seen.append(repr([answer.tally, {k: v.tolist() for k, v in answer.total.items()}]))
            return answer

        plan = {"per_site": list(per_site)}
        with patch.object(Coordinator, "exchange", listening):
            rehearsed(clinics((57, 60, 70)), tmp_path, model, data=data, plan=plan, **settings)
        return bool(re.search(r"(?<![\d.])57(\.0)?[,\]}]", "".join(seen)))

    assert shows_the_size("effects", "summaries")
    assert not shows_the_size()


def wards(sizes=(114, 120, 140)):
    table = clinics(sizes)
    number = table["site"].map(ord) * 10 + table["arm"]
    return table.assign(ward=table["clinic"] + table["arm"].astype(str), number=number)


@contextmanager
def levels_read():
    """The counts of levels that the coordinator can read, also in answers that come unasked."""
    seen, exchange = [], Coordinator.exchange

    def note(answer):
        seen.extend(n for own in answer.tally.get("levels", {}).values() for n in own.values())
        return answer

    listening = patch.object(Coordinator, "exchange", lambda *asked: note(exchange(*asked)))
    with listening, overhearing() as heard:
        yield seen
    ahead = [own.reply.arrays[GUESS] for own in heard if GUESS in own.reply.arrays]
    for exchanged in range(0, len(ahead), sites := len({own.site for own in heard})):
        for answer in read_guesses(ahead[exchanged : exchanged + sites]).values():
            note(answer)


@pytest.mark.parametrize(
    ("model", "data", "settings", "group"),
    [
        ("FederatedGLM", {}, {"formula": "y ~ ward"}, "effects"),
        ("FederatedGLM", {}, {"formula": "y ~ factor(number)"}, "effects"),
        ("FederatedSummary", {"target": "ward", "features": ["y"]}, {}, "summaries"),
        ("FederatedCox", {}, {"formula": "Surv(time, event) ~ x", "curves": "ward"}, "summaries"),
    ],
)
def test_wards_that_are_each_at_one_site_are_refused_before_they_are_counted(
    tmp_path, model, data, settings, group
):
    def counts():
        with levels_read() as seen:
            why = rehearsed(wards(), tmp_path, model, data=data, **settings)[0].failures["fit"]
        assert "names the sites" in why and f'per_site = ["{group}"]' in why
        return seen

    assert 57 not in counts()
    for rule, without in [("nested_refusals", []), ("held_levels", "")]:
        with patch.object(naming, rule, return_value=without):
            assert 57 in counts()


def test_wards_are_not_counted_beside_a_small_site_or_when_the_counts_overflow(tmp_path):
    small_table = partial(screening.Progress, cells=16)
    for sizes, progress in [
        ((114, 120, 140, 3), screening.Progress),
        ((114, 120, 140), small_table),
    ]:
        with levels_read() as seen, patch.object(screening, "Progress", progress):
            assert rehearsed(wards(sizes), tmp_path, formula="y ~ ward")[0].failures
        assert not seen


def test_only_sites_whose_levels_differ_take_an_exchange_for_that(tmp_path):
    def exchanges(*levels):
        table = wards()
        table["ward"] = np.array(levels)[table["site"].map("abc".index), table["arm"]]
        results = rehearsed(table, tmp_path, formula="y ~ ward")[0]
        assert results["fit"].n_obs_ == len(table)
        return results.n_exchanges

    assert exchanges(["p", "q"], ["q", "r"], ["s", "t"]) == exchanges(*[["p", "q"]] * 3) + 1


@pytest.mark.parametrize(
    ("model", "formula"),
    [("FederatedCox", "Surv(time, event) ~ x + strata(ward)"), ("FederatedGLM", "y ~ x")],
)
def test_wards_that_are_no_term_do_no_harm(tmp_path, model, formula):
    assert not rehearsed(wards(), tmp_path, model, formula=formula)[0].failures


def test_a_plan_that_lists_summaries_has_each_clinics_curve_beside_its_baseline(tmp_path):
    settings = {"formula": "Surv(time, event) ~ x + relevel(clinic, 'south')", "curves": "clinic"}
    plan = {"per_site": ["summaries"]}
    fit = rehearsed(clinics(), tmp_path, "FederatedCox", plan=plan, **settings)[0]["fit"]
    assert fit.coef_names_ == ["x"]
    assert all(name in fit.survival_table().to_string() for name in ("north", "south", "east"))
