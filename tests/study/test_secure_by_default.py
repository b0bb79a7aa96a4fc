"""Which sums are secure when a plan does not say, and how one analysis opts out."""

import json

import numpy as np
import pytest

import fedspan
from fedspan import Study
from fedspan.core.errors import SettingError
from fedspan.study.plan import Plan
from tests.support.folder_study import FolderStudy, assert_all_succeed
from tests.support.overhearing import overhearing

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LINEAR = {"model": "FederatedGLM", "data": {"target": "x0", "drop": ["y"]}}
MASKED, PLAIN = LINEAR | {"name": "masked"}, LINEAR | {"name": "plain", "secure": False}
SAMPLED = {"model": "FederatedPCA", "settings": {"solver": "projected", "participation": 0.5}}
VALIDATED = LINEAR | {"settings": {"validate": "leave-site-out"}}


def is_masked(heard):
    return {array.dtype for h in heard for array in h.reply.arrays.values()} == {np.dtype("uint32")}


def invitation_of(study):
    return json.loads(study.path.with_suffix(".invitation").read_text())


@pytest.mark.parametrize(("sites", "secure"), [(2, False), (3, True)])
def test_sums_are_secure_from_three_sites_on(sites, secure, files):
    with overhearing() as heard:
        (model,) = Study(LINEAR | {"per_site": ["scores"]}).run([*files.values()][:sites]).values()
    assert is_masked(heard) == model._record.training["secure"] == secure


@pytest.mark.parametrize(("sites", "secure"), [(2, False), (3, True)])
def test_an_invitation_states_what_was_resolved(sites, secure, tables, tmp_path, cli):
    study = FolderStudy(cli, tmp_path, dict([*tables.items()][:sites]), analysis=[MASKED])
    plan = invitation_of(study)["plan"]
    assert plan["secure"] is secure
    assert list(plan["analysis"][0]) == ["name", "model", "data", "settings"]


@pytest.mark.parametrize(
    "plan", [LINEAR | {"secure": True}, {"analysis": [MASKED | {"secure": True}]}]
)
def test_two_sites_that_ask_for_secure_sums_are_refused(plan, files):
    with pytest.raises(SettingError, match="at least three sites, not 2"):
        Study(plan).run([*files.values()][:2])


def test_an_analysis_that_asks_for_secure_sums_never_gets_plain_ones():
    with pytest.raises(SettingError, match="'masked' says `secure = true`, but the plan says"):
        Study({"secure": False, "analysis": [MASKED | {"secure": True}]})
    with pytest.raises(SettingError, match="'plain': secure must be true or false"):
        Study({"analysis": [PLAIN | {"secure": "no"}]})


@pytest.mark.parametrize("needy", [SAMPLED, VALIDATED], ids=["participation", "leave-site-out"])
def test_what_cannot_be_secure_is_told_how_to_opt_out(needy):
    def plan(**own):
        return Plan.parse({"analysis": [MASKED, needy | {"name": "needy"} | own]})

    with pytest.raises(SettingError, match=r"'needy': .* `secure = false` for this analysis"):
        plan().for_sites("abc")
    assert plan().for_sites("ab").secure is False
    assert plan(secure=False).for_sites("abc").sums()["plain"] == ["needy"]


def test_one_exchange_carries_masked_and_plain_parts(tables, tmp_path, cli):
    study = FolderStudy(cli, tmp_path, tables, analysis=[MASKED, PLAIN])
    assert_all_succeed(study.finish())
    lines = [line for line in study.sent("s0") if line.get("analysis") in ("masked", "plain")]
    assert len(list((study.exchange() / "s0").glob("*.reply"))) < len(lines)
    assert all(("masked" in line) == (line["analysis"] == "masked") for line in lines)
    masked, plain = (fedspan.load(study.out / name) for name in ("masked", "plain"))
    np.testing.assert_allclose(masked.coef_, plain.coef_, atol=1e-12)
    assert (masked._record.site_rows["s0"], plain._record.site_rows["s0"]) == (None, 30)
    for folder in (study.out, study.home("s0") / "run"):
        assert "The plan excepts plain" in (folder / "report.html").read_text()


def test_a_plan_that_stops_saying_false_becomes_secure(tables, tmp_path, cli):
    study = FolderStudy(cli, tmp_path, tables, **LINEAR, secure=False)
    study.write(**LINEAR)
    assert cli("deploy", "invite", study.path).code == 0
    assert invitation_of(study)["plan"]["secure"] is True


def test_strict_is_a_floor_of_ten(tables, files):
    for site, table in tables.items():
        table.assign(z=np.arange(len(table)) < 3).to_csv(files[site], index=False)
    assert len(Study(LINEAR).run([*files.values()])) == 1
    with pytest.raises(fedspan.FedspanError, match="fewer than 10 rows at all sites"):
        Study(LINEAR).run([*files.values()], strict=True)
