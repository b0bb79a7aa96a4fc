"""Totals are right and show no term, a site's message is uniform, and no mask covers two values."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from scipy import stats

from fedspan import Reply, Sites, connect, run, site_step
from fedspan.core.aggregate import Answer
from fedspan.core.errors import NonFiniteError, SiteError
from fedspan.disclosure.gate import Passed
from fedspan.protocol.secure import ring
from fedspan.protocol.secure.masks import Masks
from fedspan.protocol.secure.terms import (
    ASYMMETRIC,
    COUNTS_TABLE,
    USUAL_TALLY,
    TermRequest,
    conceal,
)
from fedspan.protocol.secure.totals import TALLY_CELLS, Totals, layout_of
from tests.support.in_memory import SecureSitesInMemory
from tests.support.toy import Drift, TableRows


def masks_of(count):
    rng = np.random.default_rng(count)
    keys = {f"s{n}": X25519PrivateKey.from_private_bytes(rng.bytes(32)) for n in range(count)}
    public = {name: key.public_key().public_bytes_raw().hex() for name, key in keys.items()}
    return [Masks(name, key, public, "study") for name, key in keys.items()]


def secure_total(answers, secrets=False, **wanted):
    """The combined answer, and what the sites sent in each exchange."""
    masks, totals, sent = masks_of(len(answers)), Totals(TermRequest(**wanted)), []
    for own in () if secrets else masks:
        own.secret = b""
    while totals.wanted is not None:
        request = f"request {len(sent)}"
        pairs = zip(answers, masks, strict=True)
        sent.append([conceal(Passed(own), totals.wanted, mask, request) for own, mask in pairs])
        totals.add(sent[-1], layout_of(answers[0]), "now")
    return totals.answer, sent


def awkward(rng, sites, count):
    """Columns of terms: huge beside tiny, cancelling, subnormal, ties, and ordinary."""
    shape = (sites, count // 5)
    wide = rng.normal(size=shape) * 10.0 ** rng.integers(-320, 300, shape)
    cancelling = rng.normal(size=shape) * 10.0 ** rng.integers(-30, 30, shape)
    cancelling[-1] = -cancelling[:-1].sum(axis=0)
    subnormal = rng.integers(-9, 9, shape) * 5e-324
    ties = np.zeros(shape)
    ties[:3] = [[2.0**53], [1.0], [0.0]] * rng.choice([-1, 1], (3, shape[1]))
    ties[2] = rng.choice([0, 1, -1], shape[1]) * 2.0 ** rng.integers(-200, 0, shape[1])
    return np.c_[wide, cancelling, subnormal, ties, rng.normal(size=shape)]


@pytest.mark.parametrize(("sites", "count"), [(3, 2000), (4, 9000), (7, 500), (20, 200), (50, 50)])
def test_totals_equal_fsum(sites, count):
    terms = awkward(np.random.default_rng(sites), sites, count)
    answer, _ = secure_total([Answer({"x": own}) for own in terms])
    assert answer.total["x"].tolist() == [math.fsum(column) for column in terms.T]


def test_many_ordinary_values_take_one_exchange_and_at_most_32_bytes_each():
    terms = (
        np.random.default_rng(0).normal(size=(3, 10_001)) * 10.0 ** np.arange(-15, 15, 10)[:, None]
    )
    answer, (sent,) = secure_total([Answer({"x": own}) for own in terms])
    assert answer.total["x"].tolist() == [math.fsum(column) for column in terms.T]
    assert sum(array.nbytes for array in sent[0].values()) <= 32 * 10_001


def test_a_term_that_does_not_fit_is_noise_until_the_window_is_wider():
    terms = np.ones((3, 3000))
    terms[1, 0] = 1e200
    answer, sent = secure_total([Answer({"x": own}) for own in terms])
    assert (len(sent), answer.total["x"][:2].tolist()) == (2, [1e200, 3.0])


@pytest.mark.parametrize(("sites", "count"), [(3, 2000), (4, 9000), (20, 200)])
def test_with_secrets_each_term_moves_by_under_half_its_last_bit(sites, count):
    terms = awkward(np.random.default_rng(sites), sites, count)
    found = secure_total([Answer({"x": own}) for own in terms], secrets=True)[0].total["x"]
    exact = np.array([math.fsum(column) for column in terms.T])
    allowed = np.spacing(abs(terms)).sum(axis=0) / 2 + np.spacing(abs(exact))
    assert (abs(found - exact) <= allowed).all()


def test_with_secrets_counts_and_lone_terms_stay_exact_and_equal_totals_equal():
    terms = np.random.default_rng(0).normal(size=(3, 300))
    sums = {"counts": np.rint(2**40 * terms), "halves": np.rint(99 * terms) / 2, "x": terms}
    sums |= {"minus x": -terms, "lone": terms * [[0], [1], [0]]}
    answers = [Answer({name: own[site] for name, own in sums.items()}) for site in range(3)]
    total = secure_total(answers, secrets=True)[0].total
    for name in ("counts", "halves", "lone"):
        assert total[name].tolist() == sums[name].sum(axis=0).tolist()
    assert total["x"].tolist() == (-total["minus x"]).tolist()


@pytest.mark.parametrize("secrets", [False, True])
def test_a_total_s_lowest_bits_show_its_smallest_term_only_without_secrets(secrets):
    def last_bit(smallest):
        terms = np.random.default_rng(0).uniform(1, 2, (3, 500)) * [[1], [1], [smallest]]
        _, (sent,) = secure_total([Answer({"x": own}) for own in terms], secrets)
        units = ring.to_integers(ring.add([own["sums"] for own in sent]))
        return np.median([(total & -total).bit_length() for total in units])

    assert last_bit(2.0**-10) - last_bit(2.0**-30) == pytest.approx(0 if secrets else 20, abs=1)


@pytest.mark.parametrize("count", [10, 9000])
def test_the_next_window_does_not_show_the_largest_or_the_smallest_term(count):
    def sizes(term):
        terms = np.ones((3, count))
        terms[1, 0] = term
        _, sent = secure_total([Answer({"x": own}) for own in terms])
        flags = ring.add([own["header"] for own in sent[0]]).any(axis=0)
        return flags.tolist(), [exchange[0]["sums"].shape for exchange in sent]

    assert sizes(1e40) == sizes(1e300)
    assert sizes(1e-300) == sizes(1e-40) == sizes(1.0)


@pytest.mark.parametrize("size", [1e-300, 1e-45, 1e-30, 1e25, 1e40, 1e300])
def test_totals_of_any_size_keep_their_digits(size):
    terms = size * np.random.default_rng(0).uniform(1, 2, (3, 4))
    answers = [Answer({"x": own}, tally={"x": own[0]}) for own in terms]
    answer, sent = secure_total(answers, secrets=True, tally=64)
    np.testing.assert_allclose(answer.total["x"], terms.sum(axis=0), rtol=1e-15)
    np.testing.assert_allclose(answer.tally["x"], terms[:, 0].sum(), rtol=1e-15)
    assert len(sent) == (1 if size in (1e-30, 1e25) else 2)


@pytest.mark.parametrize("skew", [0, 1e-10])
def test_lower_triangles_are_read_only_if_a_matrix_is_not_symmetric(skew):
    rows = np.random.default_rng(0).normal(size=(3, 2, 30, 6))
    terms = (rows.swapaxes(2, 3) * rows[:, :, None, :, 0] ** 2) @ rows
    terms[1, 1, 4, 2] += skew
    answers = [Answer({"a": np.ones(2), "m": own, "z": np.ones((5, 6))}) for own in terms]
    answer, (sent,) = secure_total(answers)
    np.testing.assert_allclose(answer.total["m"], terms.sum(axis=0), rtol=0, atol=1e-12)
    assert answer.total["z"].tolist() == np.full((5, 6), 3).tolist()
    assert sent[0]["lower"].shape[1] == 2 * 15
    assert ring.add([own["header"] for own in sent])[:, ASYMMETRIC].any() == bool(skew)


@pytest.mark.parametrize(("keys", "most"), [(0, 16), (60, 250), (400, 670)])
def test_a_table_of_few_keys_is_read_from_its_first_rows(keys, most):
    entries, masks = dict.fromkeys(range(2**63, 2**63 + keys), 1), masks_of(3)
    terms = [COUNTS_TABLE.encode(entries, TALLY_CELLS, partial(own.noise, use="")) for own in masks]
    found, columns = COUNTS_TABLE.decode(total := ring.add(terms))
    assert found == dict.fromkeys(entries, 3) and columns <= most * COUNTS_TABLE.fields
    assert COUNTS_TABLE.decode(total[:, :columns]) == (found, columns)


@pytest.mark.parametrize("holders", [1, 3])
def test_a_table_does_not_show_how_many_sites_hold_a_key(holders):
    """A cell's weight is uniform, and but for its value the rest of it is that times the key."""
    table, weights = USUAL_TALLY.table, []
    entries = USUAL_TALLY.entries({"level": 6 // holders})
    for use in map(str, range(100)):
        noises = [partial(own.noise, use=use) for own in masks_of(3)[:holders]]
        total = ring.add([table.encode(entries, 1, noise) for noise in noises])
        assert USUAL_TALLY.tally(table.decode(total)[0]) == {"level": 6}
        weights.append(total[:, 0].tobytes())
    counts = np.bincount(np.frombuffer(b"".join(weights), np.uint8), minlength=256)
    assert stats.chisquare(counts).pvalue > 1e-3


def test_types_and_shapes_come_back():
    own = {"count": np.array(7), "weights": np.full((2, 3), 0.1, np.float32), "none": np.zeros(0)}
    total = secure_total([Answer(own)] * 3)[0].total
    assert {n: (a.dtype, a.shape) for n, a in total.items()} == {
        n: (a.dtype, a.shape) for n, a in own.items()
    }
    assert total["count"] == 21


def test_a_total_that_overflows_is_an_error():
    with pytest.raises(NonFiniteError, match="overflowed"):
        secure_total([Answer({"x": np.array(1e308)})] * 3)


@pytest.mark.parametrize("keys", [3, 3000])
def test_tallies_are_added_by_key(keys):
    rng, expected, answers = np.random.default_rng(keys), Answer(), []
    for _ in range(4):
        levels = {
            f"niveau é {n}" * (1 + n % 9): int(rng.integers(1, 9)) for n in rng.choice(keys, keys)
        }
        answers.append(Answer(tally={"levels": {"a": levels, "none": {}}, "sum": -0.25}))
        expected.add(answers[-1])
    assert secure_total(answers)[0].tally == expected.tally


def test_extremes_are_exact():
    values = np.random.default_rng(0).normal(size=(5, 6)) * [1, -1, 1e-300, 1e300, 0, 1]
    values[:, -1] = [np.inf, 1, -np.inf, 0, 2]
    answers = [Answer(low={"x": own}, high={"x": own, "n": np.array(3)}) for own in values]
    answer, _ = secure_total(answers)
    assert answer.low["x"].tolist() == values.min(axis=0).tolist()
    assert answer.high["x"].tolist() == values.max(axis=0).tolist()
    assert answer.high["n"] == 3


@pytest.mark.parametrize("value", [0.0, -1234.5])
def test_what_one_site_sends_is_uniform(value):
    own = Answer({"x": np.full(20_000, value)}, high={"x": np.array(value)}, tally={"a": 1})
    _, sent = secure_total([own] * 3)
    parts = [array for exchange in sent for array in exchange[0].values()]
    assert {name for exchange in sent for name in exchange[0]} == {
        "sums",
        "tally",
        "extremes",
        "header",
    }
    # Each digit of the sums by itself too, since a number leaves most of them zero.
    for array in [*parts, *sent[0][0]["sums"]]:
        counts = np.bincount(np.frombuffer(array.tobytes(), np.uint8), minlength=256)
        assert stats.chisquare(counts).pvalue > 1e-4


@dataclass(frozen=True)
class Own:
    """A user's step, with no declaration."""

    @site_step
    def everything(self, cohort):
        y = cohort.rows["y"].to_numpy(float)
        facts = dict.fromkeys(cohort.names, "mine")
        tally = {"sizes": {str(len(y)): 1}}
        return Reply(send={"y": y.sum()}, high={"rows": len(y)}, tally=tally, facts=facts)


def source(files):
    return Sites(list(files.values()), target="y")


def test_a_user_s_own_step_gets_it_free(files, tables):
    with connect(source(files), SecureSitesInMemory(files)) as federation:
        answer = federation.ask(Own().everything)
    assert (federation.rows, federation.n_rows) == (dict.fromkeys(files), 135)
    assert answer.total["y"] == pd.concat(tables)["y"].sum()
    assert (answer.high["rows"], answer.facts) == (60, {})
    assert answer.tally == {"sizes": {"30": 1, "45": 1, "60": 1}}


def test_no_mask_covers_two_values_through_retries_restarts_resumes_and_a_changed_file(
    files, tmp_path, monkeypatch
):
    """Every site is restarted for every request. The run keeps its name throughout."""
    covered, hide = {}, Masks.hide

    def watched(masks, digits, shape, use):
        hidden = hide(masks, digits, shape, use)
        covered.setdefault((masks._own, use), []).append(hidden)
        return hidden

    def drift(stop=None, checkpoint=None):
        def interfere(site, request, reply):
            if (site, request.details.get("request", {}).get("round")) == ("s2", stop):
                raise KeyboardInterrupt
            if "error" not in reply.details:
                left.setdefault((site, request.to_bytes()), set()).add(reply.to_bytes())
            return reply

        engine = SecureSitesInMemory(files, run="one", interfere=interfere if stop != 0 else None)
        with connect(source(files), engine, checkpoint=checkpoint) as federation:
            federation.prepare(TableRows())
            return run(Drift(), federation, rounds=4).state["x"]

    monkeypatch.setattr(Masks, "hide", watched)
    left = {}
    for stop in (2, 2, 3):
        with pytest.raises(KeyboardInterrupt):
            drift(stop, tmp_path / "saved")
    resumed = drift(-1, tmp_path / "saved")
    assert max(map(len, covered.values())) > 1  # requests did come again
    assert all(len({array.tobytes() for array in same}) == 1 for same in covered.values())
    assert drift(-1).tobytes() == resumed.tobytes()

    pd.read_csv(files["s0"])[1:].to_csv(files["s0"], index=False)
    with pytest.raises(SiteError, match="site 's0': it has answered this request before"):
        drift(-1)
    assert all(len(replies) == 1 for replies in left.values())
