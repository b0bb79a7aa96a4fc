"""Someone who knows a site's rows must not be able to work out its noise."""

import json

import numpy as np
import pandas as pd
import pytest

from fedspan import Study
from tests.support.folder_study import FolderStudy, assert_all_succeed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_rehearsal_on_the_same_rows_does_not_draw_a_real_sites_noise(cli, tmp_path):
    rng, plan = np.random.default_rng(0), {"model": "FederatedSummary"}
    tables = {site: pd.DataFrame({"cd4": rng.normal(500, 120, 60)}) for site in ("north", "south")}
    study = FolderStudy(cli, tmp_path, tables, **plan)
    assert_all_succeed(study.finish())
    for site, table in tables.items():
        table.to_csv(tmp_path / f"{site}.csv", index=False)
    for guess in ("guess", "again"):
        Study(plan).run([tmp_path / f"{site}.csv" for site in tables], tmp_path / guess)

    def figures(folder):
        line = json.loads(cli("report", folder, "--json").out)["table"][0]
        return line["mean"], line["median"]

    real, guess, again = map(figures, (study.out, tmp_path / "guess", tmp_path / "again"))
    assert guess == again
    assert real[0] == pytest.approx(guess[0]) and real[1] != guess[1]
