"""`fedspan study --init` drafts a plan that runs as it is."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

ODD_NAME = 'dose "mg" \\ # µ'


@pytest.fixture(autouse=True)
def hospitals_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for site in "abc":
        table = pd.DataFrame(
            {
                "patient_id": rng.permutation(1000)[:40],
                "name": [f"{site} person {n}" for n in range(40)],
                ODD_NAME: rng.normal(50, 5, 40).round(1),
                "ward": ["intensive" if site == "a" else "day", *["day", "long", "day"] * 13],
                "marker": np.where(np.arange(40) % 3, rng.normal(size=40).round(2), np.nan),
                "stage": ["I", "II", "III", "II"] * 10,
                "died": rng.choice(["no", "yes"], 40),
            }
        )
        (table.assign(extra=1.5) if site == "a" else table).to_csv(f"{site}.csv", index=False)


def drafted():
    return tomllib.loads(Path("plan.toml").read_text("utf-8"))


def test_the_draft_runs_and_says_why_it_leaves_columns_out(cli):
    assert cli("study", "--init", "a.csv", "b.csv", "c.csv", "--target", "Died").code == 0
    table, regression = drafted()["analysis"]
    assert table["data"] == {"target": "died", "features": [ODD_NAME, "ward", "marker", "stage"]}
    assert regression["data"]["features"] == [ODD_NAME, "stage"]
    assert regression["settings"] == {"family": "binomial"}
    for column in ("patient_id", "name", "ward", "extra"):
        assert f"# Left out {column!r}: " in Path("plan.toml").read_text("utf-8")
    done = cli("study", "plan.toml", "a.csv", "b.csv", "c.csv", "--out", "results", "--json")
    assert done.code == 0 and list(json.loads(done.out)["analyses"]) == ["table1", "regression"]
    assert json.loads(done.out)["secure"]


def test_a_target_of_several_classes_gets_a_multinomial_model(cli):
    assert cli("study", "--init", "a.csv", "b.csv", "c.csv", "--target", "stage").code == 0
    assert drafted()["analysis"][1]["settings"] == {"family": "multinomial"}


def test_two_sites_in_one_file_get_plain_sums_and_keep_the_reading_options(cli):
    both = pd.concat([pd.read_csv(f"{site}.csv").assign(unit=site) for site in "bc"])
    both[["unit", "marker", ODD_NAME]].to_csv("both.csv", index=False, sep=";", decimal=",")
    cli("study", "--init", "both.csv", "--site", "unit", "--decimal", "comma", "--target", "marker")
    assert "secure" not in drafted() and drafted()["data"] == {"decimal": "comma", "site": "unit"}
    assert drafted()["analysis"][1]["settings"] == {"family": "gaussian"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--init", "b.csv"], "--overwrite"),
        (["--init", "b.csv", "--out", "c.csv", "--overwrite"], "ends in .toml"),
        (["--init", "plan.toml", "b.csv", "--overwrite"], "only tables"),
        (["--init", "b.csv", "--target", "dead", "--overwrite"], "no column 'dead'"),
        (["--init", "b.csv", "--min-rows", "41", "--overwrite"], "fewer than 41"),
        (["--init", "a.csv", "b.csv", "c.csv", "--site", "name", "--overwrite"], "not 120"),
        (["plan.toml", "b.csv", "--site", "unit", "--out", "results"], "go with --init"),
        (["plan.toml", "b.csv"], "--out results"),
    ],
)
def test_a_refusal_names_its_cause_and_replaces_nothing(cli, arguments, cause):
    Path("plan.toml").write_text("# mine")
    before = {file: file.read_bytes() for file in Path().iterdir()}
    done = cli("study", *arguments)
    assert done.code == 1 and cause in done.err
    assert {file: file.read_bytes() for file in Path().iterdir()} == before
