"""What surrounds a request is checked too: its envelope, its run, and the site's earlier runs."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from fedspan.core.errors import Refusal, SiteError
from fedspan.protocol.coordinator import Channel
from fedspan.protocol.envelope import digest
from fedspan.protocol.exchange import Exchanger
from fedspan.protocol.replay.transcript import Transcript
from fedspan.protocol.transport import Message
from fedspan.study import fitting
from tests.protocol.test_replay import invent_table, tampering
from tests.support import replaying
from tests.support.amended import Amended, model, trial
from tests.support.folder_study import assert_all_succeed
from tests.support.replaying import run

PRIMARY = model("primary", "y ~ arm + age")


@pytest.fixture(autouse=True)
def no_pages(monkeypatch):
    monkeypatch.setattr("fedspan.study.amending.write_reports", lambda record, out: None)


def test_sites_that_are_told_different_things_give_no_total(tmp_path):
    """The heading and the pooled counts decide which rows a site uses."""

    def tell_otherwise(parts, details):
        details["heading"] = {"kept": {"linear": ""}}

    with tampering(tell_otherwise, ["east"]):
        assert "masks do not cancel" in run(tmp_path, "logistic").failures["logistic"]


def test_the_last_message_cannot_bring_invented_counts(tmp_path):
    """A site would take them to mean that no sum was complete, and forget what it has answered."""
    with (
        tampering(lambda parts, details: details.get("last") and invent_table(parts, details)),
        pytest.raises(SiteError, match="pooled counts that are not the total"),
    ):
        run(tmp_path, "logistic")


def test_one_analysis_cannot_be_given_the_private_state_of_another(tmp_path):
    other = replaying.glm("event ~ c + year", solver="fedsplit", **replaying.LOGISTIC)
    with (
        patch.dict(replaying.CASES, other=other),
        patch.object(fitting, "Channel", lambda *given: replace(Channel(*given), run="one")),
    ):
        results = run(tmp_path, "FedSplit", "other")
    assert list(results) == ["FedSplit"]
    assert "a run that belongs to another analysis" in results.failures["other"]


def test_a_result_from_before_a_correction_cannot_pass_for_the_new_one(cli, tmp_path):
    study, last, sent = Amended(cli, tmp_path, trial([60] * 3), [PRIMARY]), Exchanger.last, []

    def stale(exchanger, results, *more):
        sent.append(results)
        return last(exchanger, sent[0], *more)

    with patch.object(Exchanger, "last", stale):
        assert_all_succeed(study.finish())
        study.correct("a", study.tables["a"].assign(y=lambda own: own.y + 1))
        outcomes = study.redo()
    assert all("a run that belongs to another" in outcomes[site].err for site in study.sites)


def test_a_plain_analysis_can_be_tried_again_after_the_secure_ones_have_ended(cli, tmp_path):
    """That try has no screening, so its messages hold no pooled counts."""
    tables = trial([60, 60, 60])
    tables["a"].loc[2:, "sex"] = "F"
    tables["a"].loc[:1, "sex"] = "M"  # so that this site waits for the counts of all
    plain = model("plain", "age ~ bmi") | {"secure": False}
    study = Amended(cli, tmp_path, tables, [model("primary", "y ~ sex"), plain])
    honest = fitting.Fitting._fit

    def failing(own, analysis, ask):
        if analysis.name == "plain":
            raise SiteError("the disk is full")
        return honest(own, analysis, ask)

    with patch.object(fitting.Fitting, "_fit", failing):
        study.finish()
    assert list(study.record().failures) == ["plain"]
    assert_all_succeed(study.finish())
    assert list(study.record("a").runs) == ["primary", "plain"]


def test_a_detour_to_a_step_does_not_buy_more_roundings_of_it(tmp_path):
    """A coordinator can make one by passing on too few rows of a table."""
    transcript = Transcript(tmp_path, durable=False)

    def add(after, theta=None, **details):
        details |= {"kind": "step" if theta else "census", "run": "r", "sites": {}, "after": after}
        details |= {"request": {"step": "sums", "exchange": 1}} if theta else {}
        transcript.add("r", "fit", part := Message(details, {"theta": np.array(theta or 0.0)}))
        return digest(part)

    after = None
    for cells, theta in enumerate(1 + 1e-15 * np.arange(3)):
        after = add(after, wanted={"tally": cells})
        after = add(add(after, theta, wanted={"tally": 0}), theta, wanted={"tally": 9})
    with pytest.raises(Refusal, match="3 slightly different forms"):
        add(after, 1 + 1e-14, wanted={"tally": 0})
