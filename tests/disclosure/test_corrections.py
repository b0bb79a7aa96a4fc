"""A corrected cell is not given away by a plan that is amended at the same time."""

import pytest

from tests.support.amended import Amended, model, trial
from tests.support.folder_study import assert_all_succeed


@pytest.fixture(autouse=True)
def no_pages(monkeypatch):
    """Drawing them would take most of the time."""
    monkeypatch.setattr("fedspan.study.amending.write_reports", lambda record, out: None)


@pytest.mark.parametrize("before", ["y", "scaled"], ids=["renamed", "redefined"])
def test_a_corrected_column_is_followed_into_other_units(cli, tmp_path, before):
    tables, first = trial(), [model("primary", f"{before} ~ arm + age")]
    study = Amended(cli, tmp_path, tables, first, derive={"scaled": "y * 2"})
    with study.watched():
        assert_all_succeed(study.finish())
        own = tables["a"].copy()
        own.loc[7, "y"] = 9.5
        study.correct("a", own)
        study.amend([model("primary", "scaled ~ arm + age")], derive={"scaled": "y / 10"})
        assert_all_succeed(study.finish())
    assert study.singled_out() is None
    assert 550 < study.record().runs["primary"].n_rows < 600
