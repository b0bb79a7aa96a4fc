"""A party has lost some of what it kept of a study, which is then amended."""

import shutil

import pytest

from tests.support.amended import Amended, model, trial
from tests.support.folder_study import assert_all_succeed

PRIMARY, DEATHS = model("primary", "y ~ arm + age"), model("deaths", "died ~ arm")
EXTRA = model("extra", "y ~ arm + age + bmi")


@pytest.fixture(autouse=True)
def no_pages(monkeypatch):
    """Drawing them would take most of the time."""
    monkeypatch.setattr("fedspan.study.amending.write_reports", lambda record, out: None)


def test_deleting_one_result_costs_no_other(cli, tmp_path):
    study = Amended(cli, tmp_path, trial([80] * 2), [PRIMARY, DEATHS, EXTRA])
    assert_all_succeed(study.finish())
    shutil.rmtree(study.out / "extra")
    study.amend([PRIMARY, EXTRA])
    assert_all_succeed(study.finish())
    record = study.record()
    assert list(record.runs) == ["primary", "extra"] and record.details["kept"] == ["primary"]
    assert list(record.earlier[0].runs) == ["primary", "deaths"]


def test_a_site_that_has_lost_its_whole_folder_does_not_answer_untested(cli, tmp_path):
    study = Amended(cli, tmp_path, trial([80] * 2), [PRIMARY])
    assert_all_succeed(study.finish())
    shutil.rmtree(study.home("a"))
    cli("deploy", "key", "a", "--folder", study.home("a"))
    shutil.copy(study.home("a") / "a.pub", study.coordinator / "keys")
    study.amend([EXTRA])
    study.run()
    refused = study.join("a")
    assert refused.code == 1 and "cannot be tested" in refused.err and not study.sent("a")

    study.join("a", "--overwrite")
    assert_all_succeed(study.finish())
    assert list(study.record("a").runs) == ["extra"]
