"""The settings of `FederatedSummary`."""

from dataclasses import dataclass

from fedspan.core.settings import setting, whole_number
from fedspan.regression.settings import WeightingSettings


@dataclass(eq=False, repr=False)
class SummarySettings(WeightingSettings):
    min_level_count: int = setting(
        5,
        "Hide cells of fewer rows, and any that would give them away. In a study the sites' floor "
        "applies if it is higher.",
        whole_number(),
    )
    tests: bool = setting(False, "Add a p-value for each column's difference between the groups.")
