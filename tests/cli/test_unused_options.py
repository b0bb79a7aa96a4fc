"""An option changes the result, or is refused."""

import json

import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan.models.personal.task import has_classes


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(60, 3)), columns=["a", "b", "y"])
    rows = rows.assign(site=np.arange(60) % 3)
    rows.to_csv("rows.csv", index=False)
    return rows


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pca rows.csv --where a>0 --where b>0", "--where can be given only once: join the"),
        ("glm rows.csv --target y --cluster a --cluster=b", "--cluster can be given only once"),
        ("complete rows.csv --test one.csv --test two.csv", "--test can be given only once"),
        ("pca rows.csv -k 1 --components 2", "--components can be given only once"),
        ("deploy review a rows.csv --mapping m --mapping n", "--mapping can be given only once"),
        ("mixed rows.csv --reference a=1 --reference a=2", "two values for 'a'"),
        ("mixed rows.csv --site site --target y --laplace", "laplace is for the families"),
        ("mixed rows.csv --site site --target y --cluster a", "so it takes no cluster"),
        ("mixed rows.csv --site site --target y --cov-type robust", "takes no other cov_type"),
        ("cox rows.csv --time a --status y --validate apparent --horizon 1,2", "one horizon"),
        ("cox rows.csv --time a --status y --exposure b", "an exposure needs a log link"),
        ("glm rows.csv --target y --levels a,b", "levels is for the families"),
        ("glm rows.csv --target y --impute-cycles 3", "imputes nothing by itself"),
        ("pca rows.csv --step 0.1", "only to the projected solver"),
        ("fit rows.csv --target y --test rows.csv --holdout 0.5", "--test or --holdout, not both"),
        ("study --init rows.csv --engine ray", "not for --init"),
        ("study --init rows.csv --allow models", "not for --init"),
        ("report run --list", "--list writes nothing"),
        ("reproduce fedsplit-logistic --quick --seeds 5", "takes no --seeds"),
        ("reproduce fedrep-rows --quick --only FedRep", "takes no --only"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(cli, tmp_path, line, message):
    outcome = cli(*line.split(), "--out", "out")
    assert outcome.code == 1
    assert message in " ".join(outcome.err.split())
    assert not (tmp_path / "out").exists()


def test_lists_and_flags_can_be_repeated(cli):
    line = "pca rows.csv --drop site --drop y --scale --scale --out run"
    assert cli(*line.split()).code == 0
    assert list(fedspan.load("run").feature_names_in_) == ["a", "b"]


def test_a_reports_contents_can_be_listed_as_json(cli, table):
    fedspan.FederatedPCA(1).fit(table).save("run")
    contents = json.loads(cli("report", "run", "--list", "--json").out)
    text = " ".join(cli("report", "run", "--list").out.split())
    assert "Table 1" in contents
    assert text == " ".join(f"{label}. {caption}" for label, caption in contents.items())


def test_a_module_is_refused_for_a_run_that_has_none(cli, table):
    fedspan.FederatedPCA(1).fit(table).save("run")
    outcome = cli("predict", "run", "rows.csv", "--module", "nets:small", "--out", "scores.csv")
    assert "holds a FederatedPCA, which takes no module" in outcome.err


def test_a_user_at_a_new_site_is_not_taken_for_a_namesake(cli):
    pairs = pd.DataFrame({"user": list("aabbcc"), "item": ["tea", "jam"] * 3})
    model = fedspan.MatrixCompletion(rank=1, ridge=0.1)
    model.fit(pairs, [5, 4, 2, 1, 3, 3], sites=["north"] * 4 + ["south"] * 2).save("run")
    pairs.to_csv("pairs.csv", index=False)
    with pytest.warns(fedspan.FedspanWarning, match="users that the model does not know"):
        average = model.predict(pairs, sites="east")
    assert not np.allclose(average, model.predict(pairs))
    cli("predict", "run", "pairs.csv", "--site-name", "east", "--out", "east.csv")
    np.testing.assert_allclose(pd.read_csv("east.csv")["prediction"], average)


def test_the_task_follows_the_codebook_and_the_filter(table):
    table.assign(y=[0, 1, 9, 1] * 15).to_csv("coded.csv", index=False)

    def is_classes(**keywords):
        return has_classes(fedspan.Sites("coded.csv", site="site", **{"target": "y"} | keywords))

    assert not is_classes()
    assert is_classes(where="y < 9")
    assert is_classes(
        codebook={"fields": [{"name": "y", "type": "integer", "missingValues": ["9"]}]}
    )
    assert is_classes(codebook={"fields": [{"name": "y", "categories": [0, 1, 9]}]})


@pytest.mark.parametrize("entry", ["length=10", "glove=vectors.txt"])
def test_an_experiment_on_numbers_refuses_the_entries_for_text(cli, tmp_path, entry):
    pytest.importorskip("torch")
    np.savez("rows.npz", x=np.eye(10), y=np.arange(10) % 2)
    (tmp_path / "experiment.toml").write_text(
        'data.path = "rows.npz"\npartition = {rule = "iid", sites = 2}\n'
        'model.name = "mlp"\nmethod.name = "FedAvg"\n'
    )
    assert "is for text" in cli("train", "experiment.toml", "--set", f"data.{entry}").err
