"""Every site gets every signed reply, nothing else of other sites', and notices any change."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest

from fedspan import Study
from fedspan.core.errors import SiteError
from fedspan.engines.local import LocalTransport
from fedspan.protocol.envelope import digest, unwrap, wrap
from fedspan.protocol.secure.signing import SIGNED
from fedspan.protocol.site_state import Heard
from fedspan.protocol.transport import Message
from tests.support.folder_study import FolderStudy, assert_all_succeed
from tests.support.overhearing import overhearing

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LINEAR = {"model": "FederatedGLM", "data": {"target": "x0", "drop": ["y"]}}


@contextmanager
def passing_on(change=lambda signed, earlier: None):
    """Yields the replies that s0 is shown, by request. `change` may alter them on their way."""
    shown, ask = {}, LocalTransport.ask

    def altered(transport, requests, timeout):
        message = requests["s0"]
        if SIGNED in (parts := unwrap(message)):
            signed = {key: unwrap(replies) for key, replies in unwrap(parts[SIGNED]).items()}
            for replies in signed.values():
                change(replies, list(shown.values()))
            shown.update(signed)
            parts[SIGNED] = wrap({key: wrap(replies) for key, replies in signed.items()})
            details = {key: value for key, value in message.details.items() if key != "parts"}
            requests = {**requests, "s0": wrap(parts, **details)}
        return ask(transport, requests, timeout)

    with patch.object(LocalTransport, "ask", altered):
        yield shown


def test_a_site_is_shown_every_reply_but_no_value_under_another_site_s_name(files):
    with passing_on() as shown, overhearing() as heard:
        Study(LINEAR | {"per_site": ["rows"]}).run(list(files.values()), replay=True)
    assert any(each.reply.details["facts"] for each in heard)
    assert shown.keys() == {digest(each.request) for each in heard}
    for replies in shown.values():
        assert list(replies) == ["s0", "s1", "s2"]
        assert not any(reply.details["facts"] for reply in replies.values())


def test_neither_a_refusal_nor_a_sum_that_a_site_waited_with_is_passed_on(tables, files):
    for site, table in tables.items():
        table.assign(z=[int(site == "s0")] + [0] * (len(table) - 1)).to_csv(
            files[site], index=False
        )
    plan = {"analysis": [LINEAR | {"name": "rare"}]}
    plan["analysis"].append({**LINEAR, "name": "fine", "data": {"target": "x0", "drop": ["z"]}})
    with passing_on() as shown, overhearing() as heard:
        assert list(Study(plan).run(list(files.values()), replay=True).failures) == ["rare"]
    asked = {digest(h.request): h.request.details for h in heard}
    refusals = {key for key, details in asked.items() if details["wanted"]["refusals"]}
    assert refusals and shown.keys() == asked.keys() - refusals
    of_rare = [key for key in shown if (asked[key]["analysis"] or {}).get("name") == "rare"]
    assert of_rare and all(list(shown[key]["s1"].arrays) == ["header"] for key in of_rare)


def drop(replies, earlier):
    del replies["s1"]


def swap(replies, earlier):
    replies["s1"], replies["s2"] = replies["s2"], replies["s1"]


def add(replies, earlier):
    replies["s3"] = replies["s1"]


def alter(replies, earlier):
    replies["s1"].arrays["header"] = replies["s1"].arrays["header"] + 1


def raise_floor(replies, earlier):
    replies["s1"].details["floor"] = 50


def reuse(replies, earlier):
    if earlier:
        replies["s1"] = earlier[0]["s1"]


def leave_sums_out(replies, earlier):
    for reply in replies.values():
        reply.arrays.pop("sums", None)


def garble(replies, earlier):
    replies["s1"] = Message({"signed": 1})


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (drop, "there is none from 's1'"),
        (swap, "that of 's1' does not bear its signature"),
        (add, "one is from a site that is not in the invitation"),
        (alter, "that of 's1' was altered"),
        (raise_floor, "that of 's1' does not bear its signature"),
        (reuse, "that of 's1' answers another request"),
        (leave_sums_out, "they cannot be read"),
        (garble, "they cannot be read"),
    ],
)
def test_a_site_refuses_replies_that_were_changed(change, why, files):
    with passing_on(change), pytest.raises(SiteError, match=f"site 's0': .*since {why}"):
        Study(LINEAR).run(list(files.values()), replay=True)


def test_every_reply_reaches_every_site_though_all_stop_at_each_exchange(tables, tmp_path, cli):
    study = FolderStudy(cli, tmp_path, tables, shared=False, **LINEAR)
    assert_all_succeed(study.finish())
    for site in study.sites:
        lines = [line["json"] for line in study.sent(site) if line["step"] != "result"]
        answered = [line["signed"]["request"] for line in lines]
        assert len(set(answered)) == len(answered) > 2
        assert all(list(Heard(study.home(site)).replies(key)) == study.sites for key in answered)


def test_a_site_is_shown_only_the_rows_of_a_table_that_it_needs(files):
    with passing_on() as shown, overhearing() as heard:
        Study(LINEAR).run(list(files.values()), replay=True)
    census = next(each for each in heard if each.step == "census" and each.site == "s1")
    sent, seen = census.reply.arrays["tally"], shown[digest(census.request)]["s1"].arrays["tally"]
    assert seen.size < sent.size / 5 and (seen == sent[:, : seen.shape[1]]).all()
