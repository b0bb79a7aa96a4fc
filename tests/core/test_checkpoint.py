import numpy as np
import pytest

from fedspan import connect, run
from fedspan.core import private
from fedspan.core.errors import NonFiniteError, RunFolderError
from fedspan.engines.local import LocalEngine
from tests.support.toy import Drift, toy_data


class Interrupted(LocalEngine):
    """Stops as Ctrl-C does, just after the sites ran their nth exchange."""

    def __init__(self, at=None):
        self.at, self.count = at, 0

    def exchange(self, request):
        answer = super().exchange(request)
        self.count += 1
        if self.count == self.at:
            raise KeyboardInterrupt
        return answer


def program(engine, folder, data=None, settings=None, algorithm=None, seed=1):
    with connect(data or toy_data(), engine, seed=seed, checkpoint=folder, settings=settings) as f:
        first = run(algorithm or Drift(), f, rounds=3, participation=0.5)
        between = f.sum(Drift().look)
        second = run(Drift(), f, rounds=3, start={"x": between["z"]}, keep_private=True)
        kept = f.collect().values["z"]
        return first.history, second.history, second.state["x"].tobytes(), kept.tobytes(), f.traffic


@pytest.fixture(autouse=True)
def checkpoint_every_round(monkeypatch):
    monkeypatch.setenv("FEDSPAN_CHECKPOINT_SECONDS", "0")


@pytest.mark.parametrize("at", range(1, 14))
def test_resuming_from_any_exchange_gives_the_same_bits(tmp_path, at):
    with pytest.raises(KeyboardInterrupt):
        program(Interrupted(at), tmp_path)
    resumed = Interrupted()
    assert program(resumed, tmp_path, seed=99) == program("local", None)
    assert resumed.count <= 13 - at + 2


def test_changed_data_or_settings_are_refused(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        program(Interrupted(4), tmp_path, settings={"rank": 1})
    with pytest.raises(RunFolderError, match="data has changed"):
        program("local", tmp_path, toy_data(seed=1), settings={"rank": 1})
    with pytest.raises(RunFolderError, match=r"other settings \(rank\)"):
        program("local", tmp_path, settings={"rank": 2})


def test_the_last_good_round_is_saved_when_an_update_is_not_finite(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSPAN_CHECKPOINT_SECONDS", "1000")
    with connect(toy_data(), checkpoint=tmp_path) as federation, pytest.raises(NonFiniteError):
        run(Drift(poisoned_round=3), federation, rounds=4)
    engine = Interrupted()
    with connect(toy_data(), engine, checkpoint=tmp_path) as federation:
        resumed = run(Drift(), federation, rounds=4)
    with connect(toy_data()) as federation:
        assert run(Drift(), federation, rounds=4).history == resumed.history
    assert engine.count == 4


def test_a_checkpoint_rewrites_only_the_shards_that_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(private, "SHARD_BYTES", 16)
    with connect(toy_data(), checkpoint=tmp_path) as federation:
        state = run(Drift(), federation, rounds=1).state
        before = {path.stat().st_ino for path in tmp_path.glob("private-*")}
        run(Drift(), federation, rounds=1, participation=1 / 6, start=state, keep_private=True)
        after = {path.stat().st_ino for path in tmp_path.glob("private-*")}
    assert (len(after), len(before & after)) == (6, 5)


def test_fingerprints_of_shards_add_up():
    data = toy_data()
    parts = [data.select(np.array(sites)).fingerprint() for sites in ([0, 2, 5], [1, 3, 4])]
    assert sum(parts) % 2**128 == data.fingerprint()
