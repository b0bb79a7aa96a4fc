import numpy as np
import pytest
from scipy import stats

from fedspan.cli.output import print_blocks
from fedspan.regression.tables import joint_tests
from fedspan.report.blocks import Table


def test_a_joint_test_worked_by_hand():
    estimates, covariance = np.array([9, 2, 3, np.nan]), np.diag([1.0, 1, 9, 0])
    terms = {"single": [0], "several": [1, 2, 3]}
    by_chi2, by_f = (joint_tests(estimates, covariance, terms, df) for df in (None, 12))
    assert list(by_chi2.index) == ["several"]
    assert by_chi2.iloc[0].dropna().tolist() == pytest.approx([2, 5, np.exp(-2.5)])
    assert by_f.iloc[0].tolist() == pytest.approx([2, 12, 2.5, stats.f.sf(2.5, 2, 12)])


def test_a_singular_covariance_gives_no_joint_test():
    assert joint_tests(np.ones(2), np.ones((2, 2)), {"both": [0, 1]})["p_value"].isna().all()


def test_a_narrow_terminal_breaks_no_figure(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    names = ["term", *(f"column {number}" for number in range(7))]
    figures = [f"-0.0{number}234 to 1.23e-05" for number in range(7)]
    print_blocks(Table(names, [["intercept", *figures]], right=names[1:]))
    printed = capsys.readouterr().out
    assert all(text in printed for text in [*names, *figures])
    assert printed.count("intercept") == 4
