"""A real Ray on this machine, started by the engine itself."""

import os
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import ray
import torch
from sklearn.base import clone

from fedspan import NeuralClassifier, Sites, connect, run
from fedspan.core.errors import FedspanWarning, NonFiniteError, SettingError, SiteError
from fedspan.core.private import PrivateState
from fedspan.core.storage import ArrayStore
from fedspan.engines import RayEngine
from fedspan.engines.ray import cluster, shard
from fedspan.engines.ray import engine as ray_engine
from tests.support.consortium import listening_hosts
from tests.support.dying import Fragile, Inspect
from tests.support.networks import assert_same_models, built, mlp, site_rows
from tests.support.toy import Drift, TableRows, toy_data


class Jittered(torch.utils.data.Dataset):
    def __init__(self, X, y):
        self.X, self.y = torch.tensor(X), y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.X[row] + torch.randn(4), self.y[row]


def drift(engine, algorithm=None, checkpoint=None, rounds=6):
    with connect(toy_data(), engine, seed=2, checkpoint=checkpoint) as federation:
        state = run(algorithm or Drift(), federation, rounds=rounds).state
        return np.vstack([state["x"], federation.collect().values["z"]])


@pytest.mark.parametrize("replay_bytes", [1 << 20, 20], ids=["from the start", "from a snapshot"])
def test_a_killed_worker_is_replaced_and_no_bit_changes(tmp_path, monkeypatch, replay_bytes):
    monkeypatch.setattr(ray_engine, "REPLAY_BYTES", replay_bytes)
    (tmp_path / "fuse").touch()
    with pytest.warns(FedspanWarning, match="worker was lost"):
        survived = drift(RayEngine(workers=2), Fragile(fuse=tmp_path / "fuse"))
    assert not (tmp_path / "fuse").exists()
    assert survived.tobytes() == drift(RayEngine(workers=2)).tobytes()


def test_a_worker_killed_after_the_last_round_still_gives_its_state():
    with connect(toy_data(), RayEngine(workers=2), seed=2) as federation:
        run(Drift(), federation, rounds=6)
        os.kill(federation.facts(Inspect().process)["s3"], signal.SIGKILL)
        with pytest.warns(FedspanWarning, match="worker was lost"):
            kept = federation.collect().values["z"]
    assert kept.tobytes() == drift(RayEngine(workers=2))[1:].tobytes()


@pytest.mark.filterwarnings("ignore:a Ray worker was lost")
def test_a_step_that_always_kills_its_worker_ends_the_run(monkeypatch):
    monkeypatch.setattr(shard, "MAX_REPLACEMENTS", 1)
    with (
        connect(toy_data(), RayEngine(workers=1)) as federation,
        pytest.raises(SiteError, match="lost 2 times in a row"),
    ):
        federation.ask(Inspect().die)


@pytest.mark.parametrize(("first", "second"), [(2, 2), (2, 1), (2, None), (None, 2)])
def test_a_failed_round_is_undone_and_any_number_of_workers_resumes(tmp_path, first, second):
    first, second = (RayEngine(workers=n) if n else "local" for n in (first, second))
    with pytest.raises(NonFiniteError, match=r"^site 's4' .* in round 3"):
        drift(first, Drift(poisoned_round=3), tmp_path)
    np.testing.assert_allclose(drift(second, checkpoint=tmp_path), drift("local"), rtol=1e-12)


def test_a_checkpoint_taken_up_by_other_workers_holds_no_stale_entry(tmp_path, monkeypatch):
    def one_site_a_round(engine, checkpoint):
        with connect(toy_data(), engine, checkpoint=checkpoint) as federation:
            run(Drift(), federation, rounds=1)
            run(Drift(), federation, rounds=1, participation=0.1, keep_private=True)
            return federation.collect().values["z"]

    monkeypatch.setenv("FEDSPAN_CHECKPOINT_SECONDS", "0")
    with connect(toy_data(), checkpoint=tmp_path) as federation:
        run(Drift(), federation, rounds=1)
    one_site_a_round(RayEngine(workers=2), tmp_path)
    saved = [ArrayStore(tmp_path).read(file.name) for file in tmp_path.glob("private-*")]
    assert sum(len(PrivateState.unpack(packed).names) for packed in saved) == 6
    np.testing.assert_allclose(one_site_a_round("local", tmp_path), one_site_a_round("local", None))


def test_a_dataset_s_random_transform_is_drawn_as_it_is_locally():
    X, y, sites = site_rows()
    model = NeuralClassifier(built(mlp), rounds=3, lr=0.01)
    local = clone(model).fit(Jittered(X, y), sites=sites)
    assert_same_models(model.set_params(engine="ray").fit(Jittered(X, y), sites=sites), local)
    with pytest.raises(SettingError, match="X is made on demand"):
        model.set_params(module="tests.support.networks:mlp", engine="flower").fit(Jittered(X, y))


def test_workers_read_the_files_and_hold_equal_shares_of_rows(tmp_path, monkeypatch):
    # The smallest site has the largest file.
    sizes = {"a": 10, "b": 40, "c": 50, "d": 100}
    for name, size in sizes.items():
        table = pd.DataFrame({"u": np.arange(size), "v": 1, "note": "x" * 2000 * (name == "a")})
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    source = Sites(sorted(tmp_path.glob("*.csv")), drop=["note"])
    with connect(source) as federation:
        federation.prepare(TableRows())
        expected = run(Drift(), federation, rounds=2).state["x"]
    monkeypatch.setattr(Sites, "load", lambda self: pytest.fail("the driver read rows"))
    with connect(source, RayEngine(workers=2)) as federation:
        processes = federation.facts(Inspect().process)
        federation.prepare(TableRows())
        np.testing.assert_allclose(run(Drift(), federation, rounds=2).state["x"], expected)
    assert processes["a"] == processes["b"] == processes["c"] != processes["d"]


def test_a_worker_tells_of_its_guesses_and_a_decimal_mark_is_settled_as_in_one_process(tmp_path):
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    paths[0].write_text('x,town\n"0,912",Oslo\n')
    paths[1].write_bytes('x,town\n"1,861",Zürich\n'.encode("cp1252"))
    with pytest.warns(FedspanWarning), connect(Sites(paths), RayEngine(workers=2)) as federation:
        # So a run that one process began can be resumed here.
        assert federation.engine.fingerprint() == Sites(paths).load().fingerprint()
    with (
        pytest.warns(FedspanWarning, match="b.csv is not Unicode"),
        connect(Sites(paths, decimal=","), RayEngine(workers=2)) as federation,
    ):
        assert federation.n_rows == 2


def test_its_ray_listens_on_loopback_and_is_set_to_report_to_nobody():
    with connect(toy_data(), "ray"):
        started = psutil.Process().children(recursive=True)
        assert listening_hosts([psutil.Process(), *started]) == {"127.0.0.1"}
    servers = [process for process in started if process.name() in ("gcs_server", "raylet")]
    assert len(servers) == 2
    for environment in (server.environ() for server in servers):
        assert environment["RAY_USAGE_STATS_ENABLED"] == "0"
        assert environment["USERPROFILE"] == environment["HOME"] != os.environ["HOME"]
        assert Path(environment["HOME"], "ray_bootstrap_config.yaml").exists()


def test_ray_starts_again_after_a_shutdown():
    before = drift("ray")
    ray.shutdown()
    assert drift("ray").tobytes() == before.tobytes()


def test_gpus_that_are_not_there_are_not_waited_for():
    with pytest.raises(SettingError, match="GPUs, and each worker wants 99"):
        drift(RayEngine(options={"num_gpus": 99}))


def test_a_wrong_address_is_refused_at_once():
    with socket.socket() as deaf, pytest.raises(SettingError, match="no Ray cluster at 127"):
        deaf.bind(("127.0.0.1", 0))
        cluster._join(f"127.0.0.1:{deaf.getsockname()[1]}")
    with pytest.raises(SettingError, match="HOST:PORT or auto, not 'head'"):
        cluster._join("head")


@pytest.mark.parametrize(("engine", "package"), [("ray", "ray"), ("flower", "flwr")])
def test_a_missing_extra_says_what_to_install(monkeypatch, engine, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SettingError, match=rf"pip install .*\[{engine}\]"):
        drift(engine)
