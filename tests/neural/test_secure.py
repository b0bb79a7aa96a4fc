"""A fit and its page from totals alone, as under secure sums."""

import subprocess
import sys
from dataclasses import replace

import pytest

from fedspan import Factory, NeuralClassifier
from fedspan.core.private import PrivateState
from fedspan.neural import SCAFFOLD, Auto, FedRep
from fedspan.report.pages import neural as page
from tests.fixtures.saved_runs import RUNS
from tests.support.networks import site_rows
from tests.support.solo_engine import SoloEngine


class TotalsOnly(SoloEngine):
    secure = True

    def open(self, source):
        census = super().open(source)
        return replace(census, rows=dict.fromkeys(census.rows), total=sum(census.rows.values()))

    def exchange(self, request):
        before = len(self.log)
        answer = super().exchange(request)
        sent = [[(n, v.shape) for n, v in own.total.items()] for *_, own in self.log[before:]]
        assert all(shapes == sent[0] for shapes in sent)
        return replace(answer, facts={})

    def collect(self, names):
        return PrivateState()


@pytest.mark.parametrize("method", [FedRep("head", 2), Auto("head"), SCAFFOLD()], ids=repr)
def test_the_score_and_the_page_need_only_totals(method):
    settings = {"rounds": 5, "holdout": 0.3}
    module, rows = Factory("tests.support.networks:mlp"), site_rows()
    plain = NeuralClassifier(module, method, **settings).fit(*rows)
    secure = NeuralClassifier(module, method, engine=TotalsOnly(), **settings).fit(*rows)
    assert secure.score_ == pytest.approx(plain.score_) and secure.site_scores_.empty
    shown = page.page(secure._record)
    assert shown.verdict == page.page(plain._record).verdict
    assert shown.lead[0].startswith("Used 30 rows from 5 sites")
    assert "Each site's own score stayed at the site." in str(shown.sections)


def test_a_report_needs_no_torch(tmp_path):
    arguments = ["report", str(RUNS / "v1-neural-classifier"), "--out", str(tmp_path / "r.html")]
    code = f"import sys, fedspan.cli.main as cli\ntry: cli.main({arguments})\n"
    code += "finally: assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
