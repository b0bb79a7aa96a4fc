import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits

import fedspan
from fedspan.experiments.train import Experiment, run_trials
from fedspan.models.neural import report_experiment
from fedspan.models.neural.result import Headline
from fedspan.neural.algorithm import Training

EXAMPLES = Path(__file__).parents[2] / "examples"
EXPERIMENTS = sorted(p.name for p in EXAMPLES.glob("*.toml") if b"[partition]" in p.read_bytes())
EXPERIMENT = """
data = { path = "digits.npz" }
partition = { rule = "shards", sites = 6, classes_per_site = 2 }
model = { name = "mlp", hidden = [16] }
training = { rounds = 3, lr = 0.05, batch_size = 16, seeds = [0, 1] }

[[method]]
name = "FedRep"
head = "head"

[[method]]
name = "FedAvg"
label = "<b>slow</b>"
lr = 0.001
"""


@pytest.fixture
def digits(tmp_path):
    X, y = load_digits(return_X_y=True)
    images = X[:300].reshape(-1, 1, 8, 8).repeat(2, 2).repeat(2, 3).astype(np.uint8) * 15
    np.savez(tmp_path / "digits.npz", x=images, y=y[:300])
    return images


@pytest.fixture
def file(tmp_path, digits):
    (tmp_path / "trial.toml").write_text(EXPERIMENT)
    return tmp_path / "trial.toml"


def test_methods_are_compared_over_seeds_and_each_model_is_kept(cli, file, digits, tmp_path):
    run = tmp_path / "run"
    methods = json.loads(cli("train", file, "--out", run, "--json").out)["methods"]
    fedrep, slow = methods["FedRep"], methods["<b>slow</b>"]
    assert fedrep["score"] > 0.9 > 0.5 > slow["score"]
    first, second = slow["seeds"].values()
    assert slow["interval"] == pytest.approx(12.7062 * abs(first - second) / 2, rel=1e-4)
    html = (run / "report.html").read_text()
    assert html.count("<img") == 3 and "<b>slow" not in html
    models = [fedspan.load(run / folder) for folder in (fedrep["runs"][1], slow["runs"][0])]
    assert models[0].score_ == fedrep["seeds"]["1"] and models[1].lr == 0.001
    assert models[0].site_scores_["rows"].equals(models[1].site_scores_["rows"])
    assert models[0].predict(digits, models[0].sites_[0]).shape == (300,)
    assert "mean over sites" in cli("report", run / fedrep["runs"][0]).out


@pytest.mark.parametrize(
    ("seeds", "winner", "verdict"),
    [
        ([(0.9, 0.5)], None, "One seed cannot show"),
        # t.test(c(.9, .7, .8), c(.6, .7, .75), paired = TRUE) gives p = 0.34
        ([(0.9, 0.6), (0.7, 0.7), (0.8, 0.75)], None, "cannot tell A from B"),
        # The intervals overlap, and the paired test gives p = 0.004.
        ([(0.9, 0.85), (0.7, 0.64), (0.8, 0.75)], "A", "A had the best"),
    ],
)
def test_a_winner_needs_a_paired_test(seeds, winner, verdict):
    outcomes = {
        name: {"score": np.mean(scores), "seeds": dict(enumerate(scores))}
        for name, scores in zip("AB", zip(*seeds, strict=True), strict=True)
    }
    assert report_experiment._winner(outcomes, Headline.of("accuracy")) == winner
    assert verdict in report_experiment._verdict(outcomes, Headline.of("accuracy"))


def test_a_file_names_a_method_that_lies_beside_it_and_gets_the_history(cli, file, tmp_path):
    (tmp_path / "idle_method.py").write_text(
        "from fedspan.neural import FedAvg\n"
        "class Idle(FedAvg):\n"
        "    def aggregate(self, before, mean, sampled): return before\n"
    )
    file.write_text(
        EXPERIMENT.replace("FedRep", "idle_method:Idle").replace("FedAvg", 'Auto"\nhead = "head')
    )
    assert cli("train", file, "--out", tmp_path / "run", "--seed", 0).code == 0
    history = pd.read_csv(tmp_path / "run" / "history.csv").set_index(["method", "round"])
    assert len(history) == 6 and history.loc[("<b>slow</b>", 3), "test_accuracy"] > 0.9
    assert history.loc[("Idle", 3), "test_accuracy"] < 0.3


def test_an_interrupted_experiment_resumes_where_it_was(cli, file, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSPAN_CHECKPOINT_SECONDS", "0")
    expected = [t.record.facts["score"] for t in run_trials(Experiment.read(file))]
    real_round, rounds, run = Training.round, [], tmp_path / "run"

    def interrupted(self, federation, state):
        rounds.append(federation.round)
        if len(rounds) == 5:
            raise KeyboardInterrupt
        return real_round(self, federation, state)

    monkeypatch.setattr(Training, "round", interrupted)
    assert cli("train", file, "--out", run).code == 130
    file.write_text(EXPERIMENT.replace("0.05", "0.5"))
    assert "has changed since the run began" in cli("resume", run).err
    file.write_text(EXPERIMENT)
    methods = json.loads(cli("resume", run, "--json").out)["methods"]
    assert [score for m in methods.values() for score in m["seeds"].values()] == expected
    assert len(rounds) == 4 * 3 + 1


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_the_examples_run(name, digits, tmp_path):
    texts = pd.DataFrame({"text": ["a good film", "so bad"] * 15, "label": [1, 0] * 15})
    texts.assign(source=list("xyz") * 10).to_csv(tmp_path / "reviews.csv", index=False)
    (tmp_path / "glove.txt").write_text("good 1.0 0.5\nbad -1.0 0.5\nfilm 0.1 0.2\n")
    changes = {"data.path": str(tmp_path / "digits.npz"), "data.download": False}
    changes["partition.sites"] = 5
    if name == "sentiment.toml":
        changes = {"data.path": f"{tmp_path}/reviews.csv", "data.glove": f"{tmp_path}/glove.txt"}
    changes |= {"training.rounds": 1, "training.seeds": [0]}
    experiment = Experiment.read(EXAMPLES / name, changes)
    scores = [trial.record.facts["score"] for trial in run_trials(experiment)]
    assert len(scores) == len(experiment.contenders) and all(0 <= s <= 1 for s in scores)


def test_one_trial_is_a_model_and_numbers_are_regressed(cli, file, tmp_path):
    x = np.random.default_rng(0).normal(size=(1200, 3))
    np.savez(tmp_path / "lines.npz", x=x, y=x @ [1.0, -1, 0.5])
    text = EXPERIMENT.rpartition("[[method]]")[0].replace(", classes_per_site = 2", "")
    file.write_text(text.replace("shards", "iid"))
    options = ["--data", tmp_path / "lines.npz", "--seed", 4, "--set", "training.rounds=10"]
    assert "test RMSE" in cli("train", file, "--out", tmp_path / "run", *options).out
    model = fedspan.load(tmp_path / "run")
    assert (model.random_state, model.n_rounds_) == (4, 10) and model.score_ < 0.3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rounds = 3", "round = 3", "did you mean 'rounds'"),
        ("rounds = 3", "rounds = ", "is not valid TOML"),
        pytest.param("[16]", "[" * 5000, "the limit is 30 levels", id="deep lists"),
        pytest.param("[16]", "[" * 30 + "]" * 30, "the limit is 30 levels", id="31 levels"),
        pytest.param("lr = 0.001", "a." * 400_000 + "b = 1", "30 levels", id="long key"),
        pytest.param("[16]", "[16]" + " " * 2**20, "at most 1 MiB", id="large"),
        ("sites = 6, ", "", "the shards partition needs sites"),
        ('"FedAvg"', '"FedAverage"', "method must be one of FedRep"),
        ("lr = 0.001", 'head = "last"', "no submodule 'last'"),
        ('head = "head"\n', "", "FedRep needs head"),
        ("<b>slow</b>", "FedRep", "two methods are called 'FedRep'"),
        ('name = "mlp"', 'module = "absent:network"', "cannot import 'absent:network'"),
        ("hidden", "hiden", "unexpected keyword argument 'hiden'"),
        ("[16]", "[-1]", "cannot call fedspan.neural:MLP"),
        ("[0, 1]", "3", "seeds must be a list"),
    ],
)
def test_a_mistake_is_named_before_any_training(old, new, message, cli, file, tmp_path):
    file.write_text(EXPERIMENT.replace(old, new))
    outcome = cli("train", file, "--out", tmp_path / "run")
    assert outcome.code == 1 and message in outcome.err and outcome.err.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_a_deeply_nested_value_of_set_is_refused(cli, file, tmp_path):
    outcome = cli("train", file, "--out", tmp_path / "run", "--set", "model.hidden=" + "[" * 5000)
    assert outcome.code == 1 and "the limit is 30 levels" in outcome.err


def test_a_private_experiment_takes_no_scale_from_the_rows(file):
    file.write_text(EXPERIMENT.replace("rounds = 3", "rounds = 1, epsilon = 50"))
    record = next(run_trials(Experiment.read(file))).record
    assert record.settings["normalize"] == "auto"
    assert record.facts["tuning"]["normalize"] == [[64], [128]]
