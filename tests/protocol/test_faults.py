"""Restarts, silence, lost state and bad replies, with the network replaced."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fedspan import Sites, connect, run
from fedspan.core.errors import FedspanWarning, NonFiniteError, SettingError, SiteError
from fedspan.protocol.transport import Message
from tests.support.in_memory import RehearsalInMemory, SitesInMemory
from tests.support.toy import Drift, TableRows, toy_data

#: Replies are ready before they are asked for, so only a lost one is waited for.
SHORT = 0.05


def drift(files, engine, checkpoint=None, participation=1.0):
    source = Sites(list(files.values()), target="y")
    with connect(source, engine, seed=1, checkpoint=checkpoint) as federation:
        federation.prepare(TableRows())
        result = run(Drift(), federation, rounds=4, participation=participation)
        return result.state["x"], federation.traffic


def at(site, round, change, step="move"):
    """Interference with one site's replies to one step of one round."""

    def interfere(sender, asked, reply):
        request = asked.details.get("request", {})
        hit = (sender, request.get("round"), request.get("step")) == (site, round, step)
        return change(reply) if hit else reply

    return interfere


def lose(reply):
    return None


def interrupt(reply):
    raise KeyboardInterrupt


def with_z(value):
    return lambda reply: replace(reply, arrays=reply.arrays | {"total/z": np.array(value)})


def test_the_order_of_replies_changes_no_bit(files):
    results = {drift(files, SitesInMemory(files, seed=seed))[0].tobytes() for seed in range(3)}
    assert len(results) == 1


def test_a_request_that_is_sent_again_is_counted_once(files):
    engine = SitesInMemory(files)
    with connect(Sites(list(files.values()), target="y"), engine, seed=1) as federation:
        ask = engine.channel.ask
        engine.channel = replace(engine.channel, ask=lambda asked: ask(asked) and ask(asked))
        federation.prepare(TableRows())
        twice = run(Drift(), federation, rounds=4).state["x"]
    np.testing.assert_allclose(twice, drift(files, "local")[0], rtol=1e-12)


@pytest.mark.parametrize("step", ["move", "look"])
def test_an_exact_fit_stops_with_a_silent_site_s_name_and_resumes(files, tmp_path, step):
    engine = SitesInMemory(files, SHORT, interfere=at("s1", 3, lose, step))
    with pytest.raises(SiteError, match=r"site 's1' did not answer within 0.05 s in round 3"):
        drift(files, engine, tmp_path / "checkpoint")
    resumed, traffic = drift(files, SitesInMemory(files), tmp_path / "checkpoint")
    unbroken, expected = drift(files, SitesInMemory(files))
    assert (resumed.tobytes(), traffic) == (unbroken.tobytes(), expected)


def test_a_sampled_fit_goes_on_without_a_silent_site_and_records_it():
    def deaf(site, asked, reply):
        return None if site == "s2" and asked.details["kind"] == "step" else reply

    with connect(toy_data(), RehearsalInMemory(SHORT, interfere=deaf)) as federation:
        with pytest.warns(FedspanWarning, match="site 's2' did not answer in round") as warned:
            result = run(Drift(), federation, rounds=3, participation=0.99)
        private = federation.collect()
    with connect(toy_data().select(np.array([0, 1, 2, 3, 5]))) as others:
        assert "s2" not in others.names
        expected = run(Drift(), others, rounds=3)
    np.testing.assert_allclose(result.state["x"], expected.state["x"], rtol=1e-12)
    assert federation.traffic.silent == {"s2": [1, 2, 3]}
    # It did the work, but its replies were not counted.
    assert not private.written["z"][private.index["s2"]]
    assert len(warned) == 1


@pytest.mark.parametrize("damage", ["deleted", "truncated"])
def test_a_site_whose_state_is_lost_is_named_and_not_reset(files, tmp_path, damage):
    with pytest.raises(KeyboardInterrupt):
        drift(files, SitesInMemory(files, interfere=at("s2", 3, interrupt)), tmp_path / "saved")
    shutil.copytree(tmp_path / "s1", tmp_path / "backup")
    for file in (tmp_path / "s1" / "state").rglob("*.safetensors"):
        file.unlink() if damage == "deleted" else file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(SiteError, match="site 's1': its private state from round 2 is lost"):
        drift(files, SitesInMemory(files), tmp_path / "saved")
    shutil.copytree(tmp_path / "backup", tmp_path / "s1", dirs_exist_ok=True)
    resumed, _ = drift(files, SitesInMemory(files), tmp_path / "saved")
    np.testing.assert_allclose(resumed, drift(files, "local")[0], rtol=1e-12)


def test_a_site_keeps_state_back_to_the_last_checkpoint_only(files, tmp_path, monkeypatch):
    drift(files, SitesInMemory(files), tmp_path / "often")
    assert sorted(path.name[:6] for path in tmp_path.glob("s0/state/*/round*")) == [
        "round3",
        "round4",
    ]
    monkeypatch.setattr("fedspan.core.checkpoint.Checkpoint.record", save_only_round_one)
    with pytest.raises(KeyboardInterrupt):
        drift(files, SitesInMemory(files, interfere=at("s2", 4, interrupt)), tmp_path / "once")
    resumed, _ = drift(files, SitesInMemory(files), tmp_path / "once")
    np.testing.assert_allclose(resumed, drift(files, "local")[0], rtol=1e-12)


def save_only_round_one(checkpoint, entry):
    if len(entry.details) == 1:
        checkpoint._entries = [entry]
        checkpoint.save()


def test_a_file_that_changes_during_the_run_is_noticed(files):
    def edit(reply):
        pd.read_csv(files["s0"])[1:].to_csv(files["s0"], index=False)
        return reply

    with pytest.raises(SiteError, match="site 's0': its data has changed"):
        drift(files, SitesInMemory(files, interfere=at("s0", 2, edit)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (with_z([1.0, np.nan]), NonFiniteError, r"sent a non-finite update \(z\) in round 2"),
        (with_z([np.inf, 0.0]), NonFiniteError, r"sent a non-finite update \(z\) in round 2"),
        (with_z([1.0]), SiteError, r"sent z of shape \(1,\) in round 2, where z of shape \(2,\)"),
        (lambda r: replace(r, arrays={}), SiteError, "sent no sites, no z in round 2"),
        (lambda r: Message({}), SiteError, "sent a reply that cannot be read"),
        (lambda r: Message(r.details | {"facts": {"s1": 1}}, r.arrays), SiteError, "sent a reply"),
        (lambda r: Message(r.details | {"tally": {"a": "b"}}, r.arrays), SiteError, "sent a reply"),
    ],
)
def test_a_bad_reply_is_rejected_by_site(files, change, error, message):
    with pytest.raises(error, match=f"^site 's0' {message}"):
        drift(files, SitesInMemory(files, interfere=at("s0", 2, change)))


def test_a_lone_sampled_reply_is_held_to_the_earlier_ones(files):
    def shrink(site, asked, reply):
        return with_z([1.0])(reply) if asked.details.get("request", {}).get("round") == 2 else reply

    with pytest.raises(SiteError, match=r"site 's.' sent z of shape \(1,\) in round 2"):
        drift(files, SitesInMemory(files, interfere=shrink), participation=0.3)


def test_of_two_sites_that_disagree_the_one_that_changed_is_named(files):
    del files["s2"]
    with pytest.raises(SiteError, match=r"^site 's0' sent z of shape \(1,\) in round 2, where"):
        drift(files, SitesInMemory(files, interfere=at("s0", 2, with_z([1.0]))))
    with pytest.raises(SiteError, match=r"site 's0' sent .* but site 's1' sent"):
        drift(files, SitesInMemory(files, interfere=at("s0", 1, with_z([1.0]))))


def test_a_rehearsal_resumes_from_a_checkpoint_that_holds_the_sites_state(files, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        drift(files, RehearsalInMemory(interfere=at("s2", 3, interrupt)), tmp_path / "saved")
    resumed, _ = drift(files, RehearsalInMemory(), tmp_path / "saved")
    assert resumed.tobytes() == drift(files, RehearsalInMemory())[0].tobytes()


def test_a_rehearsal_with_too_many_sites_is_refused_before_any_process_starts():
    with (
        pytest.raises(SettingError, match="each of the 5,000 sites, and this machine has room"),
        connect(toy_data([1] * 5000), "flower"),
    ):
        pass
