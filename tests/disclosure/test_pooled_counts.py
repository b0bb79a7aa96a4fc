"""The screening's tables, which every party sees, must not depend on one person's levels."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from fedspan import Study
from fedspan.data.accounting import SINGLED_OUT
from fedspan.disclosure.floors import Count, Pooled
from fedspan.disclosure.reported import Reported
from fedspan.protocol.coordinator import Coordinator
from fedspan.study.own_rows import OwnRows
from tests.disclosure.test_whole_plan import model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def patients(*sizes):
    rng, n = np.random.default_rng(0), sum(sizes)
    columns = {name: rng.normal(size=n).round(3) for name in ("bmi", "cd4")}
    columns |= {"sex": np.resize(["F", "M"], n), "stage": np.resize(["I", "II", "III"], n)}
    return pd.DataFrame(columns).assign(site=np.repeat(np.arange(len(sizes)), sizes))


def tables(rows, analyses, folder):
    """All tables of pooled counts, and how many rows the first analysis has lost."""
    rows.to_csv(folder / "rows.csv", index=False)
    named = [{"name": f"a{number}", **each} for number, each in enumerate(analyses)]
    with patch.object(OwnRows, "screen", autospec=True, side_effect=OwnRows.screen) as screen:
        results = Study({"data": {"site": "site"}, "analysis": named}).run(folder / "rows.csv")
    assert not results.failures
    return screen.call_args.args[1], results["a0"].dropped_rows_.get(SINGLED_OUT, 0)


def with_other_levels(rows):
    rows = rows.copy()
    rows.loc[0, ["sex", "stage"]] = "M", "III"
    return rows


def test_they_do_not_show_the_levels_of_the_one_person_who_lacks_a_value(tmp_path):
    rows, analyses = patients(*[7] * 6), [model("sex + stage"), model("sex + stage + bmi")]
    rows.loc[0, "bmi"] = np.nan
    seen, lost = tables(rows, analyses, tmp_path)
    assert seen and lost == 1
    assert tables(with_other_levels(rows), analyses, tmp_path)[0] == seen


def test_they_do_not_show_the_levels_at_a_site_of_one_person(tmp_path):
    rows, analyses = patients(1, 60, 60), [model("sex + stage")]
    seen, lost = tables(rows, analyses, tmp_path)
    assert seen and not lost
    assert tables(with_other_levels(rows), analyses, tmp_path)[0] == seen


def test_nor_does_the_number_of_sites_that_hold_each_level(tmp_path):
    def holders(rows):
        found, exchange = [], Coordinator.exchange

        def listening(engine, request):
            answer = exchange(engine, request)
            found.append(answer.tally.get("holders"))
            return answer

        with patch.object(Coordinator, "exchange", listening):
            tables(rows, [model("sex + stage")], tmp_path)
        return found

    seen = holders(rows := patients(1, 60, 60))
    assert any(seen) and holders(with_other_levels(rows)) == seen


def women(people):
    return Count("level", people, 5, ("sex", "f"))


def pooled(sites):
    terms = [site.table([]) for site in sites]
    return Pooled({entry: sum(term.get(entry, 0) for term in terms) for t in terms for entry in t})


def test_a_count_with_people_to_spare_does_not_fall_with_a_person_who_is_left_out():
    sites = [Reported.at_first([women(4)], 5)] * 5
    after = sites[0].revised([women(3)], pooled(sites))
    assert after.counts == sites[0].counts
    assert after.excess == 1 and after.takes_back(sites[0])


def test_it_falls_once_all_sites_together_may_have_used_up_those_people():
    sites = [Reported.at_first([women(4)], 5)] * 5
    for _ in range(2):
        sites = [site.revised([women(1)], pooled(sites)) for site in sites]
    assert not pooled(sites).hides(women(1))
