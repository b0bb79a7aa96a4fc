"""Sites refuse a coordinator that departs from the plan, and none that only rounds otherwise."""

import re
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest

from fedspan.algorithms.subspace import eigenpairs
from fedspan.core.errors import SiteError
from fedspan.engines.local import LocalTransport
from fedspan.protocol.envelope import digest, unwrap, wrap
from fedspan.protocol.exchange import SCREENING
from fedspan.protocol.replay.comparison import difference
from fedspan.protocol.replay.coordinator import CheckedCoordinator
from fedspan.protocol.replay.replica import Replica
from fedspan.protocol.secure.signing import SIGNED
from fedspan.protocol.transport import Message
from fedspan.study.fitting import Fitting
from fedspan.study.plan import Plan
from tests.support import replaying
from tests.support.replaying import plan_of, resuming, rounding_otherwise, run


@contextmanager
def tampering(change, sites=("north", "east", "south")):
    """`change(parts, details)` may alter each message to these sites.

    Yields the parts of all that they send from then on.
    """
    sent, changed, ask = [], set(), LocalTransport.ask

    def altered(transport, requests, timeout):
        requests = dict(requests)
        for site in sites:
            own = Message.from_bytes(requests[site].to_bytes())
            parts, details = unwrap(own), {k: v for k, v in own.details.items() if k != "parts"}
            change(parts, details)
            if digest(other := wrap(parts, **details)) != digest(requests[site]):
                requests[site] = other
                changed.add(site)
        for site, reply in ask(transport, requests, timeout):
            sent.extend(unwrap(reply).values() if site in changed else ())
            yield site, reply

    with patch.object(LocalTransport, "ask", altered):
        yield sent


def in_part(case, change):
    return lambda parts, details: case in parts and change(parts[case])


def in_round(part, number):
    return part.details.get("request", {}).get("round") == number


def move_point(part, by=1e-8):
    if in_round(part, 2):
        part.arrays["theta"] = part.arrays["theta"] * (1 + by)


def move_edge(part):
    if "edges" in part.arrays:
        edges = part.arrays["edges"] = part.arrays["edges"].copy()
        edges[0, 100] = np.nextafter(edges[0, 100], np.inf)


def lessen_noise(part):
    if "edges" in part.arrays:
        part.arrays["blur"] = part.arrays["blur"] * [1, 1000]


def inflate_count(part):
    if in_round(part, 1):
        part.details["pooled"] = [*part.details["pooled"], [7, 1000]]


def narrow_window(part):
    if in_round(part, 1):
        part.details["wanted"]["window"] = [33, 34]


def shift_column(part):
    """The preparer says how rows become columns, and so shapes every sum."""

    def shifted(value):
        if isinstance(value, dict):
            return {k: v + 1e-6 if k == "mean" else shifted(v) for k, v in value.items()}
        return list(map(shifted, value)) if isinstance(value, list) else value

    if in_round(part, 1):
        part.details["request"]["preparer"] = shifted(part.details["request"]["preparer"])


def skip_back(part):
    if in_round(part, 2):
        part.details["after"] = None


@pytest.mark.parametrize(
    ("case", "change", "why"),
    [
        ("logistic", move_point, r"'theta' is -?\d.*, where this site finds -?\d"),
        ("separated", move_point, "'theta' is"),
        ("table", move_edge, "'edges' is"),
        ("table", lessen_noise, "'blur' is 2000, where this site finds 2"),
        ("logistic", inflate_count, r"'pooled' is \[\[7, 1000\]\], where this site finds \[\]"),
        ("logistic", narrow_window, "'wanted.window' is"),
        ("logistic", shift_column, "mean' is"),
        ("logistic", skip_back, "'kind' is 'step', where this site finds 'census'"),
    ],
)
def test_a_request_that_does_not_follow_is_refused(case, change, why, tmp_path):
    with tampering(in_part(case, change), ["east"]) as sent:
        failure = run(tmp_path, case).failures[case]
    assert re.match(f"site 'east': it refuses a request that does not follow.*{why}", failure)
    assert sent and not any(reply.arrays for reply in sent)


def test_a_coordinator_cannot_steer_through_the_state_that_sites_adopt(tmp_path):
    honest = CheckedCoordinator.settled

    def steering(engine, state):
        if not isinstance(engine, Replica):
            state = state | {"x": state["x"] * (1 + 1e-8)}
        return honest(engine, state)

    with patch.object(CheckedCoordinator, "settled", steering):
        assert "totals: the fit's 'x' is" in run(tmp_path, "logistic").failures["logistic"]


def test_a_site_answers_only_a_few_roundings_of_one_step(tmp_path):
    """Each would get fresh noise, and their differences would give derivatives."""
    replies, ask = [], LocalTransport.ask

    def repeating(transport, requests, timeout):
        parts = unwrap(message := requests["east"])
        details = {key: value for key, value in message.details.items() if key != "parts"}
        yield from ask(transport, requests, timeout)
        while "logistic" in parts and in_round(parts["logistic"], 2) and len(replies) < 3:
            move_point(parts["logistic"], 1e-15)
            ((_, reply),) = ask(transport, {"east": wrap(parts, **details)}, timeout)
            replies.append(unwrap(reply)["logistic"])

    with patch.object(LocalTransport, "ask", repeating):
        assert not run(tmp_path, "logistic").failures
    assert [bool(reply.arrays) for reply in replies] == [True, True, False]
    assert "answered this step in 3 slightly different forms" in replies[2].details["error"]


def invent_table(parts, details):
    details["pooled"] = [*details["pooled"], [[7, 1000]]]


def enlarge_screening(parts, details):
    if SCREENING in parts:
        parts[SCREENING].details["wanted"]["counts"] *= 2


def withhold_replies(parts, details):
    parts.pop(SIGNED, None)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (invent_table, "pooled counts that are not the total of the sites' replies"),
        (enlarge_screening, "a step of the screening that does not follow the last"),
        (withhold_replies, "to go on without all sites' replies to its last request"),
    ],
)
def test_a_message_that_does_not_rest_on_the_replies_is_refused(change, why, tmp_path):
    with tampering(change) as sent:
        assert f"it refuses {why}" in run(tmp_path, "logistic").failures["logistic"]
    assert sent and not any(reply.arrays for reply in sent)


def test_the_screening_s_true_counts_pass_and_inflated_ones_do_not(tmp_path):
    rows = replaying.table(0)
    rows.loc[[3, 130], "a"] = np.nan  # so that two analyses differ by two people

    def inflate(parts, details):
        details["pooled"] = [[[key, 9 * count] for key, count in own] for own in details["pooled"]]

    with patch.object(replaying, "table", lambda seed: rows):
        honest = run(tmp_path, "logistic", "balanced")
        with tampering(inflate) as sent:
            failures = run(tmp_path, "logistic", "balanced").failures
    assert not honest.failures and honest["balanced"].n_obs_ == len(rows) - 2
    assert "pooled counts that are not the total" in failures["balanced"]
    assert sent and not any(reply.arrays for reply in sent)


def alter_coefficient(parts, details):
    if details.get("last"):
        arrays = parts["logistic"].arrays
        arrays["coefficients"] = arrays["coefficients"] * (1 + 1e-6)


def alter_count(parts, details):
    if details.get("last"):
        parts["logistic"].details["record"]["facts"]["n_obs"] += 1


def suppress_result(parts, details):
    if details.get("last"):
        details["study"]["failed"] = ["logistic"]
        del parts["logistic"]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (alter_coefficient, "a result that does not follow .*'coefficients' is"),
        (alter_count, "a result .*'facts.n_obs' is 361, where this site finds 360"),
        (suppress_result, "that 'logistic' failed, since the totals give a result"),
    ],
)
def test_false_results_are_refused(change, why, tmp_path):
    with tampering(change, ["east"]), pytest.raises(SiteError, match=f"'east': it refuses {why}"):
        run(tmp_path, "logistic", per_site=["rows", "effects"] if change is alter_count else [])


def test_a_failure_that_the_sites_cannot_see_does_not_cost_them_the_other_results(tmp_path):
    honest = Fitting._fit

    def failing(fitting, analysis, ask):
        if analysis.name == "linear":
            raise MemoryError
        return honest(fitting, analysis, ask)

    with patch.object(Fitting, "_fit", failing):
        assert list(run(tmp_path, "logistic", "linear")) == ["logistic"]


@pytest.mark.parametrize(
    "case",
    [
        "table",
        "ill-conditioned logistic",
        "partly separated",
        "imputed",
        "Cox",
        "no variance",
        "PCA",
        "classifier",
    ],
)
def test_a_coordinator_that_rounds_otherwise_is_never_refused(case, tmp_path):
    """`benchmarks/replay.py` does this for all the cases, over many seeds."""
    with rounding_otherwise():
        assert run(tmp_path, case).failures == {}


def test_nor_is_one_that_is_resumed_at_every_exchange(tmp_path):
    with resuming():
        assert run(tmp_path, "imputed").failures == {}


def test_values_by_site_steer_no_request(tmp_path):
    groups = ["rows", "scores", "effects", "summaries", "checks"]
    results = run(tmp_path, "validated", "table", per_site=groups)
    assert not results.failures and len(results["validated"].by_site_table()) == 3


def test_replay_changes_no_result_and_takes_no_exchange(tmp_path):
    checked, trusted = (run(tmp_path, "logistic", replay=replay) for replay in (True, False))
    assert checked.n_exchanges == trusted.n_exchanges
    assert np.array_equal(checked["logistic"].coef_, trusted["logistic"].coef_)


def request(**arrays):
    return Message({"kind": "step", "sites": {}}, {k: np.array(v) for k, v in arrays.items()})


def test_a_number_may_be_off_by_a_few_times_its_own_spread():
    replicas = [request(x=[1.0, 1e-20, 5.0]), request(x=[1.0, 1e-20 + 1e-34, 5.001])]
    assert difference(request(x=[1 + 1e-12, 1e-20, 4.993]), replicas) is None
    for other in ([1 + 1e-10, 1e-20, 5.0], [1.0, 2e-20, 5.0], [1.0, 1e-20, 5.01], [np.nan] * 3):
        assert "'x' is" in difference(request(x=other), replicas)


def test_a_count_must_be_that_of_one_replica():
    replicas = [request(rank=2), request(rank=4)]
    assert difference(request(rank=4), replicas) is None
    assert difference(request(rank=3), replicas) == "'rank' is 3, where this site finds 2"
    assert difference(request(), replicas) == "'rank' is missing"
    assert difference(request(rank=2, more=1), replicas) == "'more' does not belong"


def test_eigenvectors_of_equal_eigenvalues_do_not_depend_on_rounding():
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(6, 6))).Q
    matrix = (axes * [0, 0, 1, 1, 1, 3]) @ axes.T
    values, vectors = eigenpairs(matrix)
    np.testing.assert_allclose((vectors * values) @ vectors.T, matrix, atol=1e-14)
    nudged = matrix * (1 + 1e-15 * rng.normal(size=matrix.shape))
    np.testing.assert_allclose(eigenpairs(nudged)[1], vectors, atol=1e-12)


def test_the_plan_alone_says_where_the_coordinator_is_trusted():
    given = plan_of("logistic", "linear")
    given["analysis"][1]["secure"] = False
    ratings = {"features": ["user", "item"], "target": "rating"}
    given["analysis"].append({"name": "ratings", "model": "MatrixCompletion", "data": ratings})
    plan = Plan.parse(given)

    def checked(plan, sites):
        plan = plan.for_sites([f"site {number}" for number in range(sites)])
        return [each.name for each in plan.analyses if plan.is_checked(each)]

    assert checked(plan, 3) == checked(plan, 50) == ["logistic"]
    assert checked(plan, 2) == checked(plan, 51) == []
    assert checked(Plan.parse(given | {"secure": True}).with_former_defaults(), 3) == []
