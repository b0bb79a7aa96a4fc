"""The settings of `FederatedSummary`."""

from dataclasses import dataclass

from fedspan.core.settings import Settings, setting, whole_number


@dataclass(eq=False, repr=False)
class SummarySettings(Settings):
    min_level_count: int = setting(
        5,
        "Hide cells of fewer rows, and any that would give them away. In a study the sites' floor "
        "applies if it is higher.",
        whole_number(),
    )
