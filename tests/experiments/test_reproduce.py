"""Each experiment's quick version shows the direction that docs/papers.md reports."""

import json

import pandas as pd
import pytest

from fedspan import NeuralClassifier
from fedspan.core.errors import NonFiniteError
from fedspan.experiments.papers import fedrep_neural
from fedspan.experiments.papers.fedrep_settings import CODE_SETTINGS, SMALL_SETTINGS
from fedspan.experiments.papers.fedsplit import growth
from fedspan.experiments.reproduction import Setup, catalogue
from fedspan.neural import CNN
from tests.support.networks import mlp, site_rows


@pytest.fixture
def quick(tmp_path):
    """The experiment's table, once it has been drawn."""

    def run(name, **options):
        from matplotlib.figure import Figure

        table = catalogue()[name].run(Setup(True, None, 0, tmp_path, **options))
        catalogue()[name].draw(figure := Figure(layout="constrained"), table)
        assert figure.axes[0].has_data()
        return table

    return run


def last(table, *keys):
    return table.groupby(list(keys)).last()


def test_the_command_writes_a_figure_and_a_table(cli, tmp_path):
    files = json.loads(cli("reproduce", "fedrep-rows", "--quick", "--out", tmp_path, "--json").out)
    assert list(pd.read_csv(files["table"])) == ["rows", "seed", "method", "mse"]
    assert sorted(map(str, tmp_path.iterdir())) == [files["table"], files["figure"]]


def test_fedrep_needs_fewer_rows_than_training_alone(quick):
    errors = quick("fedrep-rows").groupby(["rows", "method"])["mse"].mean()[10]
    assert errors["FedRep"] < 0.1 * min(errors["Local only"], errors["FedAvg"])


def test_more_sites_and_more_head_steps_converge_faster(quick):
    distance = last(quick("fedrep-sites"), "sites", "method")["distance"]
    assert (distance[100] < distance[10] / 2).all()
    assert distance[100, "FedRep"] < distance[100, "10GD-GD"] < distance[100, "GD-GD"]


def test_fedreps_lead_over_gradient_steps_grows_with_the_sites(quick):
    loss = last(quick("fedrep-loss"), "method", "rows", "sites")["loss"]
    lead = loss["GD-GD"] / loss["FedRep"]
    assert 1 < lead[5, 5] < lead[5, 50] and 1 < lead[10, 5] < lead[10, 50]


def test_a_new_site_is_accurate_from_as_many_rows_as_the_rank(quick):
    errors = quick("fedrep-new-site").groupby(["method", "new_rows"])["mse"].mean()
    assert errors["FedRep", 2] < 0.1 * min(errors["FedRep", 1], errors["Local only", 2])


@pytest.mark.parametrize("name", ["fedrep-epochs", "fedrep-epochs-small"])
def test_more_head_epochs_do_not_hurt_fedrep(quick, name):
    accuracy = last(quick(name), "method", "epochs")["accuracy"]
    assert accuracy["FedRep", 3] > accuracy["FedRep", 1] > accuracy["FedAvg"].max()


def test_new_sites_gain_by_tuning_the_head(quick):
    accuracy = quick("fedrep-transfer").groupby("head_epochs")["accuracy"].mean()
    assert accuracy[2] > accuracy[1]


def test_on_two_classes_a_site_fedrep_beats_one_model_and_auto_beats_all(quick):
    accuracy = quick("fedrep-tables", seeds=1).set_index("method")["accuracy"]
    assert accuracy["FedRep"] > 10 + accuracy[["FedAvg", "FedProx"]].max()
    assert accuracy.idxmax() == "Auto"


@pytest.mark.parametrize(
    "name", ["fedrep-tables-code", "fedrep-tables-small", "fedrep-baselines-small"]
)
def test_each_rate_is_searched_but_fedreps(quick, name):
    table = quick(name, seeds=1, only=("FedRep", "Local"))
    assert dict(zip(table["method"], table["rate"], strict=True)) == {"FedRep": 0.05, "Local": 0.1}


def test_a_rate_that_diverges_only_in_the_whole_run_gives_way_to_the_next(quick, monkeypatch):
    def trained(setup, setting, *_):
        if setting.rate == 0.1 and "holdout" not in setting.training:
            raise NonFiniteError("in a late round")
        return {"score": setting.rate}

    monkeypatch.setattr(fedrep_neural, "_trained", trained)
    assert quick("fedrep-baselines-small", seeds=1, only=("Local",))["rate"].item() == 0.003


@pytest.mark.parametrize(
    ("name", "weights"),
    # Layer by layer, from the widths in the authors' code.
    [
        ("cifar10-100-2", 76 * 64 + 1601 * 64 + 1601 * 120 + 121 * 64 + 65 * 10),
        ("cifar100-100-20", 76 * 64 + 1601 * 128 + 3201 * 256 + 257 * 128 + 129 * 100),
    ],
)
def test_the_codes_networks_have_its_sizes(name, weights):
    model = CODE_SETTINGS[name].model.copy()
    del model["name"]
    network = CNN(100 if "cifar100" in name else 10, **model)
    assert sum(value.numel() for value in network.parameters()) == weights


def test_the_small_protocol_augments_only_the_bodys_epoch():
    seen = []

    def augment(images):
        seen.append(len(images))
        return images

    X, y, sites = site_rows()
    method = SMALL_SETTINGS["cifar10-100-2"].methods()["FedRep"]
    NeuralClassifier(mlp(), method, rounds=1, lr=0.1, augment=augment).fit(X, y, sites)
    assert sum(seen) == len(X)


def test_local_steps_and_fedprox_stop_at_the_predicted_wrong_points(quick):
    ends = last(quick("fedsplit-fixed-points"), "method")
    wrong = ends[ends["gap"] > 1e-9]
    assert set(wrong.index) == {"FedGD, e = 10", "FedGD, e = 100", "FedProx"}
    assert wrong["gap"].tolist() == pytest.approx(wrong["predicted_gap"].tolist())


@pytest.mark.parametrize("name", ["fedsplit-least-squares", "fedsplit-logistic"])
def test_fedsplit_has_no_floor_and_needs_fewer_rounds_than_fedgd(quick, name):
    for _, table in quick(name).groupby("problem"):
        ends = last(table, "method")
        rounds = ends["round"]
        assert (ends["gap"].drop("FedGD, e = 1") <= 1e-12).all()
        assert rounds["FedSplit, e = 10"] < rounds["FedSplit, e = 1"] < rounds["FedGD, e = 1"]
        assert rounds["FedSplit, exact"] < rounds["FedGD, e = 1"] / 2


def test_fedsplits_rounds_grow_as_the_root_of_fedgds(quick):
    powers = {name: growth(own) for name, own in quick("fedsplit-conditioning").groupby("method")}
    assert powers["FedSplit"] == pytest.approx(0.5, abs=0.1)
    assert powers["FedGD, step 1/L"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name", ["manifolds-kpca", "manifolds-mnist"])
def test_the_projected_method_overcomes_drift_with_half_of_svrgs_traffic(quick, name):
    ends = last(quick(name), "method")
    assert ends["distance"]["projected"] < 0.01 * ends["distance"][["RFedAvg", "RFedProx"]].min()
    assert ends["bytes_up"]["projected"] < 0.55 * ends["bytes_up"]["RFedSVRG"]


def test_noiseless_completion_has_no_drift_to_correct(quick):
    distance = last(quick("manifolds-completion"), "method")["distance"]
    assert distance.max() < 1e-4 and distance["RFedAvg"] < distance["projected"]


def test_more_local_steps_get_further_in_a_round(quick):
    distance = last(quick("manifolds-local-steps"), "local_steps", "problem")["distance"]
    assert (distance[10] < 0.1 * distance[1]).all()


def test_small_batches_leave_a_floor_in_kpca_but_not_in_completion(quick):
    distance = last(quick("manifolds-batch-size"), "problem", "batch_size")["distance"]
    assert distance["kPCA", 4] > 10 * distance["kPCA", 0]
    assert distance["completion"].max() <= 1e-10


def test_a_finished_trial_is_not_run_again(tmp_path):
    calls = []
    for seed in (0, 0, 1):
        Setup(True, None, seed, tmp_path).trial("one", lambda: calls.append(1))
    assert len(calls) == 2


def test_a_wrong_name_or_missing_data_says_what_to_do(cli, tmp_path):
    assert "fedrep-tables" in cli("reproduce", "figure-9", "--out", tmp_path).err
    assert "--data" in cli("reproduce", "fedrep-epochs", "--out", tmp_path).err
    assert "FedRep" in cli("reproduce", "fedrep-tables", "--only", "x", "--out", tmp_path).err
