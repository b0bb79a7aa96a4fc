"""A look at the imputed values, which never leave their sites."""

from fedspan.regression.imputation.sampler import Chains


def completed_tables(monkeypatch):
    """A list that holds the last fit's completed tables, with their sites in ascending size."""
    tables, frames = [], Chains.frames

    def recording(self):
        tables[:] = frames(self)
        return tables

    monkeypatch.setattr(Chains, "frames", recording)
    return tables
