"""Risks by fixed times: what the counts of events that come with them give away."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan.algorithms.summaries.blurring import Blur
from tests.support.totals import rehearsed

FORMULA = "Surv(time, event) ~ arm + x"


@pytest.fixture
def table():
    """One patient's follow-up ends on each day, and the sites take turns."""
    rng, days = np.random.default_rng(0), np.arange(1, 241)
    columns = {"site": np.array(list("abc"))[days % 3], "time": days, "event": 1 * (days % 7 > 0)}
    return pd.DataFrame(columns | {"arm": rng.integers(2, size=240), "x": rng.normal(size=240)})


def risks(table, folder, horizon):
    """The fit, and the pooled counts of events by arm and time."""
    settings = {"formula": FORMULA, "effect": "arm", "horizon": list(horizon)}
    results, totals = rehearsed(table, folder, "FederatedCox", **settings)
    return results["fit"], next(t.sums["events"] for t in totals if t.step == "cox.standardise")


def exact_counts(table, horizon):
    events = table[table["event"] == 1]
    return np.array(
        [np.bincount(events["arm"][events["time"] <= t], minlength=2) for t in horizon]
    ).T


def test_counts_by_close_times_do_not_give_the_arm_of_the_patient_between_them(table, tmp_path):
    early, late = list(range(15, 21)), [200, 201]
    exact = exact_counts(table, early + late)
    with patch.object(Blur, "of", return_value=None):
        assert (risks(table, tmp_path, early + late)[1] == exact).all()
    assert np.diff(exact)[:, -1].argmax() == table["arm"][200]

    sent = risks(table, tmp_path, early + late)[1]
    assert (sent[:, -2:] == 30).all()
    # Under the cap, the noise is as large as one patient's part.
    errors = (np.diff(sent) - np.diff(exact))[:, : len(early) - 1]
    assert (sent <= exact).all() and np.sqrt(np.mean(errors**2)) >= 1


def test_risks_stay_exact_and_none_rests_on_few_events(table, tmp_path):
    # Only one site follows anyone for 240 days.
    horizon = [8, 100, 240]
    assert 0 < exact_counts(table, horizon)[:, 0].min() < 5
    direct = fedspan.FederatedCox(FORMULA, effect="arm", horizon=horizon).fit(
        table, sites=table["site"]
    )
    found = risks(table, tmp_path, horizon)[0]._fitted.standardised
    assert np.isnan(found[:, 0]).all()
    np.testing.assert_allclose(found[:, 1:], direct._fitted.standardised[:, 1:], 1e-6)
