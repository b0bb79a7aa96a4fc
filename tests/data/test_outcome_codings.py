"""Sites that write a status differently, and scores whose ends are no codes for gaps."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits

import fedspan
from benchmarks.checks import findings
from fedspan.core.errors import DataError, FedspanWarning
from fedspan.data.checks.profiles import Profile


def patients(*codings, rows=(60, 60, 60, 60)):
    """Each site draws its status from its own list of values."""
    random = np.random.default_rng(0)
    parts = [
        pd.DataFrame({"x": random.normal(size=n), "t": random.exponential(size=n)}).assign(
            s=random.choice(coding, n), site=f"s{number}"
        )
        for number, (coding, n) in enumerate(zip(codings, rows, strict=False))
    ]
    return pd.concat(parts, ignore_index=True)


def cox(frame, positive=1):
    model = fedspan.FederatedCox("Surv(t, s) ~ x", positive=positive)
    return model.fit(frame, sites=frame["site"])


@pytest.mark.parametrize(
    ("codings", "positive", "words"),
    [
        ([[0, 1], [0, 1], [1, 2]], 1, "holds 1 and 2 at site 's2', but 0 and 1 elsewhere"),
        ([[0, 1], [0, 1], [-1, 1]], 0, "holds -1 and 1 at site 's2'"),
        ([["alive", "dead"], ["alive", "died"]], "dead", "alive and (dead|died)"),
        ([["alive", "dead"], ["0", "1"]], "dead", "'alive', 'dead'"),
    ],
)
def test_a_status_with_two_codings_stops_a_cox_model(codings, positive, words):
    with pytest.warns(FedspanWarning, match=words), pytest.raises(DataError, match=words):
        cox(patients(*codings), positive)


def test_a_binomial_model_names_the_two_codings():
    frame, model = patients([0, 1], [1, 2]), fedspan.FederatedGLM(family="binomial", positive=1)
    with pytest.warns(FedspanWarning, match="coded otherwise"), pytest.raises(DataError):
        model.fit(frame[["x"]], frame["s"], sites=frame["site"])


@pytest.mark.filterwarnings("error")
def test_a_small_site_may_lack_a_status():
    frame = patients([0, 1, 2], [0, 1], [1, 2], rows=(100, 12, 12))
    assert cox(frame)._record.training["findings"] == []


def test_a_large_site_that_lacks_a_status_is_named_and_the_fit_goes_on():
    with pytest.warns(FedspanWarning, match="holds 1 and 2 at site 's1', but also 0 elsewhere"):
        assert cox(patients([0, 1, 2], [1, 2])).converged_


@pytest.mark.parametrize("secure", ["true", "false"])
def test_two_codings_stop_a_study(tmp_path, cli, secure):
    for site, rows in patients([0, 1], [0, 1], [1, 2], [1, 2]).groupby("site"):
        rows.to_csv(tmp_path / f"{site}.csv", index=False)
    (tmp_path / "plan.toml").write_text(
        f'secure = {secure}\n[[analysis]]\nname = "a"\nmodel = "FederatedCox"\n'
        'settings = {formula = "Surv(t, s) ~ x", positive = 1}\n'
    )
    files = sorted(tmp_path.glob("*.csv"))
    outcome = cli("study", tmp_path / "plan.toml", *files, "--out", tmp_path / "run")
    assert outcome.code == 1
    assert "it seems to be coded otherwise" in outcome.err


@pytest.mark.filterwarnings("ignore::fedspan.core.errors.FedspanWarning")
def test_no_pixel_of_the_digits_marks_a_gap():
    pixels, digit = load_digits(return_X_y=True)
    frame, random = pd.DataFrame(pixels).add_prefix("x"), np.random.default_rng(0)
    for site in (digit, digit // 2, random.integers(0, 50, len(digit))):
        assert [found for found in findings(frame, site) if found["cause"] == "gap code"] == []


@pytest.mark.parametrize(
    ("counts", "codes"),
    [
        # A cognitive test out of 30, an index in tens, and a score that piles up at 100.
        ({0: 3, 22: 10, 25: 30, 27: 60, 28: 50, 30: 40}, {}),
        ({0: 4, 60: 5, 70: 20, 80: 70, 90: 70, 100: 30}, {}),
        ({0: 3, 55: 2, 71: 5, 83: 20, 94: 40, 100: 120}, {}),
        # A count's long tail.
        ({0: 140, 1: 14, 2: 7, 3: 2, 9: 3}, {}),
        # An oxygen saturation, and the answers to a question.
        ({0: 3, 88: 2, 93: 5, 96: 20, 98: 40, 100: 120}, {"0": 3}),
        ({1: 50, 2: 60, 3: 40, 9: 3}, {"9": 3}),
        ({0: 140, 1: 14, 2: 7, 3: 2, 9: 20}, {"9": 20}),
    ],
)
def test_the_end_of_a_score_or_count_is_no_code_for_a_gap(counts, codes):
    values = np.repeat(list(counts), list(counts.values())).astype(float)
    assert Profile.of_numbers(values).codes == codes
