"""Secure sums in a study."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan import Study
from fedspan.core.errors import SettingError, SiteError
from fedspan.estimators import ESTIMATORS
from tests.support import heart
from tests.support.folder_study import FolderStudy
from tests.support.overhearing import overhearing
from tests.support.own_analyses import NeedsEachSite

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LINEAR = {"model": "FederatedGLM", "data": {"target": "x0", "drop": ["y"]}, "secure": True}


def test_every_model_gives_the_same_result_secure_as_plain(shared_data, tmp_path):
    plan = heart.every_model()
    assert {analysis["model"] for analysis in plan} == set(ESTIMATORS)
    files = heart.write_files(heart.hospitals(shared_data), tmp_path)
    # The floors' repairs and noise depend on whether other sites' people count.
    plain, secure = (
        Study({"analysis": plan, "secure": s}).run(files, min_level_count=1) for s in (False, True)
    )
    assert plain.failures == secure.failures == {}
    for name, model in plain.items():
        tolerance = 1e-5 if "Neural" in model._record.kind else 1e-9
        heart.assert_same_arrays(secure[name]._record, model._record, tolerance)
    # A table has no arrays. Plain sums have no exact quartiles, and secure ones no site's column.
    found, wanted = (study["FederatedSummary"].table_.loc[:, :"sd"] for study in (secure, plain))
    pd.testing.assert_frame_equal(
        found, wanted.query("split != 'site'").reset_index(drop=True), rtol=1e-9
    )


def test_nothing_but_masked_arrays_and_their_shapes_reaches_the_coordinator(files, tmp_path):
    plan = {"model": "PersonalizedClassifier", "data": {"target": "y"}, "secure": True}
    plan["settings"] = {"holdout": 0.3, "rank": 0, "max_rounds": 2}
    with overhearing() as heard:
        (model,) = Study(plan).run(list(files.values()), tmp_path / "out").values()
    for reply in (h.reply for h in heard):
        assert {key for key, value in reply.details.items() if value} <= {
            *("step", "layout", "kept", "fingerprint", "floor", "signed")
        }
        assert all(array.dtype == np.uint32 for array in reply.arrays.values())
    assert model.site_scores_ == {} and model.comparison_["test_sites"] == 3
    assert model._record.site_rows == dict.fromkeys(files)
    assert "<td>45</td>" not in (tmp_path / "out" / "report.html").read_text().replace(
        ' class="n"', ""
    )
    assert model.predict(pd.read_csv(files["s1"]), sites="s1").shape == (45,)


def test_values_by_site_leave_if_the_plan_lists_them_and_the_site_is_large_enough(files):
    plan = Study(LINEAR | {"per_site": ["rows"]})
    (model,) = plan.run(list(files.values()), min_rows=31).values()
    assert model._record.site_rows == {"s0": None, "s1": 45, "s2": 60}
    assert model._record.n_rows == 135


def with_column(tables, files, sizes=(), **values):
    """Sites cut to these sizes, with a column that is 0 but for the values given for a site."""
    for (site, table), size in zip(tables.items(), [*sizes, None, None, None], strict=False):
        own, table = values.get(site, []), table[:size]
        table.assign(z=[*own, *[0] * (len(table) - len(own))]).to_csv(files[site], index=False)
    return list(files.values())


def test_a_listed_value_stays_at_a_site_whose_own_rows_fall_under_a_floor(tables, files):
    paths = with_column(tables, files, s0=[1], s1=[1] * 9, s2=[1] * 9)
    plan = LINEAR | {"per_site": ["effects"], "settings": {"by_site": "z"}}
    with overhearing() as heard:
        (model,) = Study(plan).run(paths).values()
    assert {site for h in heard for site in h.reply.details.get("facts", ())} == {"s1", "s2"}
    assert any("stay here" in note for note in model._record.training["notes"]["s0"])


def test_a_review_says_what_secure_sums_do_not_hide_of_a_mixed_model(tables, tmp_path, cli):
    plan = LINEAR | {"model": "FederatedMixed"}
    study = FolderStudy(cli, tmp_path, tables, **plan)
    assert "each site's size" in " ".join(study.review("s0").out.split())


def test_floors_apply_to_pooled_counts(tables, files):
    paths = with_column(tables, files, [3], s0=[1, 1], s1=[1, 1, 1], s2=[1, 1, 1])
    with pytest.raises(SiteError, match="refuses"):
        Study(LINEAR | {"secure": False}).run(paths)
    (model,) = Study(LINEAR).run(paths).values()
    pooled = fedspan.FederatedGLM().fit(fedspan.Sites(paths, target="x0", drop=["y"]))
    np.testing.assert_allclose(model.coef_, pooled.coef_, atol=1e-12)


@pytest.mark.parametrize(
    ("sizes", "values", "settings", "message"),
    [
        ([3, 3, 3], {}, {}, "fewer than 10 usable rows at all sites together"),
        (
            [],
            {"s0": [1], "s1": [1, 1]},
            {},
            "'z' has one value in all but fewer than 5 rows at all",
        ),
        ([], {"s0": [1] * 3, "s1": [1] * 3}, {}, "all but fewer than 5 rows outside one site"),
        ([2], {"s0": [7, 7]}, {}, "'z' has a value that fewer than 5 rows at all sites"),
        ([], {"s0": [1] * 9, "s1": [2, 2]}, {"categorical": ["z"]}, "a level of column 'z'"),
    ],
    ids=["rows", "value", "the rest of the sites", "a small site's constant", "code"],
)
def test_what_is_rare_at_all_sites_together_is_refused(
    sizes, values, settings, message, tables, files
):
    paths = with_column(tables, files, sizes, **values)
    with overhearing() as heard, pytest.raises(SiteError, match=message) as refused:
        Study(LINEAR | {"settings": settings}).run(paths)
    # The sums of a site that refuses are noise, and it looks like any other.
    assert not any("error" in h.reply.details for h in heard)
    assert len({tuple(h.reply.details) for h in heard[-3:]}) == 1
    assert not re.search(r"\bs[012]\b", str(refused.value))
    assert {h.step for h in heard} == {"screening", "census"}


def test_a_small_site_takes_part_where_a_column_is_constant_everywhere(tables, files):
    (model,) = Study(LINEAR).run(with_column(tables, files, [2])).values()
    assert model._record.n_rows == 107


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sites": ["a", "b"]}, "at least three sites, not 2"),
        (
            {"model": "FederatedPCA", "settings": {"solver": "projected", "participation": 0.5}},
            "participation below 1 cannot be secure",
        ),
        ({"per_site": ["row"]}, "did you mean 'rows'"),
        ({"secure": "yes"}, "secure must be true or false"),
    ],
)
def test_a_plan_that_cannot_be_secure_is_refused_when_it_is_read(change, message):
    with pytest.raises(SettingError, match=message):
        Study(LINEAR | change)


def test_a_model_that_needs_values_by_site_is_refused(files):
    with pytest.raises(SettingError, match=r"cannot work from secure sums: .* needs 'mean'"):
        Study({"model": NeedsEachSite, "secure": True}).run(list(files.values()))


@pytest.mark.parametrize("key", ["agreement.key", "site.key"])
def test_the_invitation_holds_the_keys_and_a_site_checks_its_own(key, tables, tmp_path, cli):
    study = FolderStudy(cli, tmp_path, tables, **LINEAR)
    invitation = json.loads(study.path.with_suffix(".invitation").read_text())
    assert invitation["keys"]["s0"] in (study.home("s0") / "s0.pub").read_text()
    (study.home("s0") / key).unlink()
    cli("deploy", "key", "s0", "--folder", study.home("s0"))
    for outcome in (study.review("s0"), study.join("s0")):
        assert outcome.code == 1 and "another key for 's0'" in outcome.err


def test_an_older_key_serves_a_study_that_is_not_secure(tables, tmp_path, cli):
    study = FolderStudy(cli, tmp_path, tables, **LINEAR | {"secure": False})
    for key in (study.coordinator / "keys").iterdir():
        key.write_text(key.read_text().partition(" x25519")[0] + "\n")
    assert all(outcome.code == 0 for outcome in study.finish().values())
    study.write(**LINEAR)
    outcome = cli("deploy", "invite", study.path)
    assert outcome.code == 1 and "s0.pub has no key for secure sums" in outcome.err


@pytest.mark.parametrize(
    "change", [{"format_version": 1, "keys": {}}, {"keys": {}}, {"signers": {}}]
)
def test_a_secure_plan_without_the_keys_to_mask_is_no_invitation(change, tables, tmp_path, cli):
    study = FolderStudy(cli, tmp_path, tables, **LINEAR)
    path = tmp_path / "s0" / "study.invitation"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    study.run()
    for outcome in (study.review("s0"), study.join("s0")):
        assert outcome.code == 1 and "is not an invitation" in outcome.err
    assert study.sent("s0") == []


def test_the_log_holds_a_masked_refusal_and_not_the_sums_that_it_replaced(tables, tmp_path, cli):
    rare = {site: table.assign(z=0) for site, table in tables.items()}
    rare["s0"].iloc[0, -1] = 1
    study = FolderStudy(cli, tmp_path, rare, **LINEAR)
    assert "a site refuses" in study.finish()["coordinator"].err
    census, *refused = (line for line in study.sent("s0") if line["step"] == "census")
    assert census["masked"]["asks for the pooled counts"]
    assert refused and all("column 'z'" in line["masked"]["refusal"] for line in refused)
    assert not any(line["arrays"] or "tally" in line["masked"] for line in (census, *refused))
    assert not any("refusal" in line.get("masked", ()) for line in study.sent("s1"))
    assert "refusal" in cli("deploy", "log", "s0", "--folder", study.home("s0")).out
