import pytest

from tests.support import glm_cases


@pytest.fixture
def hospitals():
    return glm_cases.generated("binomial", sizes=(30, 45, 60), width=2)


@pytest.fixture
def tables(hospitals):
    return dict(iter(hospitals.X.assign(y=hospitals.y).groupby(hospitals.sites)))


@pytest.fixture
def files(tables, tmp_path):
    """A CSV file for each of the sites s0, s1 and s2."""
    for site, table in tables.items():
        table.to_csv(tmp_path / f"{site}.csv", index=False)
    return {site: tmp_path / f"{site}.csv" for site in tables}
