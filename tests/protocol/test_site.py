"""What a site lets out: floors, error text, the log, and the code that it runs."""

import json
from dataclasses import dataclass

import pandas as pd
import pytest

from fedspan import FederatedGLM, Reply, Sites, Sum, connect, site_step
from fedspan.core.errors import DataError, SiteError
from fedspan.core.release import Floors
from fedspan.protocol.log import read_sent
from tests.support.in_memory import SitesInMemory

SECRET = "Wilhelmina"


@dataclass(frozen=True)
class Probe:
    @site_step
    def fail(self, cohort):
        return Reply(send={"x": float(SECRET)})

    @site_step
    def list_items(self, cohort):
        return Reply(tally={"items": {"rare": 1}})

    @site_step(sends={"count": Sum()})
    def overstep(self, cohort):
        return Reply(send={"count": cohort.n_rows, "rows": cohort.rows["X"].to_numpy()})


def fit(files, **floors):
    engine = SitesInMemory(files, floors=floors)
    return FederatedGLM("binomial", engine=engine).fit(Sites(list(files.values()), target="y"))


def ask(files, step, **floors):
    engine = SitesInMemory(files, floors=floors)
    with connect(Sites(list(files.values())), engine) as federation:
        return federation.ask(step)


def everything_sent(files, site):
    return json.dumps(list(read_sent(files[site].with_suffix(""))))


def test_a_site_below_its_floor_of_rows_does_not_even_send_their_number(files):
    with pytest.raises(SiteError, match=r"^site 's0': it refuses .* fewer than 31 usable rows$"):
        fit(files, s0=Floors(31, 1))
    (line,) = read_sent(files["s0"].with_suffix(""))
    assert line["json"].keys() == {"error", "kind"}
    assert fit(files, s0=Floors(30, 1)).converged_


def test_a_level_below_the_floor_is_refused_without_being_named(files, caplog):
    for site, file in files.items():
        table = pd.read_csv(file)
        table["ward"] = (["east", "west"] * 30)[: len(table)]
        table.loc[:3, "ward"] = SECRET if site == "s1" else "east"
        table.to_csv(file, index=False)
    with pytest.raises(SiteError, match=r"site 's1': .* column 'ward' has fewer than 5") as refused:
        fit(files, s1=Floors(level_count=5))
    assert SECRET not in str(refused.value) + everything_sent(files, "s1")
    assert f"'{SECRET}' has 4" in caplog.text
    fit(files, s1=Floors(level_count=4))
    assert SECRET in everything_sent(files, "s1")


def test_item_ids_are_exempt_from_the_floor_and_logged(files):
    answer = ask(files, Probe().list_items, s0=Floors(level_count=5))
    assert answer.tally == {"items": {"rare": 3}}
    assert '"items": {"rare": 1}' in everything_sent(files, "s0")


def test_a_bad_cell_is_located_but_not_quoted(files, caplog):
    table = pd.read_csv(files["s2"], dtype=str)
    table.loc[4, "x1"] = SECRET
    table.to_csv(files["s2"], index=False)
    with pytest.raises(DataError, match=r"site 's2': row 6 of .* column 'x1'") as refused:
        fit(files)
    assert SECRET not in str(refused.value) + everything_sent(files, "s2")
    assert SECRET in caplog.text


def test_an_unexpected_exception_leaves_only_its_type(files, caplog):
    with pytest.raises(SiteError, match="site 's0': it failed with ValueError") as refused:
        ask(files, Probe().fail)
    assert SECRET not in str(refused.value) + everything_sent(files, "s0")
    assert SECRET in caplog.text


def test_the_log_lists_every_reply_with_its_names_shapes_and_bytes(files, cli):
    model = fit(files)
    lines = list(read_sent(files["s0"].with_suffix("")))
    assert len(lines) == model.n_exchanges_
    for step, counted in model.traffic_["steps"].items():
        own = [line for line in lines if line["step"] == step]
        assert (len(own), own[0]["about"]) == (counted["exchanges"], counted["about"])
        for name, shape in own[-1]["arrays"].items():
            assert counted["sent"][name.partition("/")[2]] == shape
    assert all(line["bytes"] > 0 for line in lines)
    shown = cli("deploy", "log", "s0", "--folder", files["s0"].with_suffix(""))
    assert "deviations (2)" in shown.out


def test_a_step_cannot_send_what_it_does_not_declare(files):
    for engine in ("local", SitesInMemory(files)):
        with (
            connect(Sites(list(files.values())), engine) as federation,
            pytest.raises(SiteError, match="would send 'rows', which it does not declare"),
        ):
            federation.ask(Probe().overstep)
    assert not any(line["arrays"] for line in read_sent(files["s0"].with_suffix("")))
