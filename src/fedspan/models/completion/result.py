"""What a run of matrix completion stores. Ratings are less `center`, and over `scale`."""

from dataclasses import dataclass, field

from fedspan.core.types import Array, Json
from fedspan.estimators.results import Fitted


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedCompletion(Fitted):
    solver: str
    item_ids: tuple[str, ...] = field(metadata={"key": "items"})
    center: float
    scale: float
    users: int
    training_rmse: float
    #: The items' moments; see `FactorModel`.
    items: Array
    item_average: Array
    item_counts: Array
    user_average: Array
    user_covariance: Array
    #: The users' `Prior`.
    user_mean: Array
    user_ridge: Array
    user_noise: Array
    #: The user's column and the item's, and whether each held whole numbers.
    label_columns: list[str] = field(default_factory=list)
    whole_ids: list[bool] = field(default_factory=list)
    #: The rows and errors of a test table.
    test: dict[str, Json] | None = None
