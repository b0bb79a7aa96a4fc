"""Each site's loss and score on some rows."""

import numpy as np
import torch
from torch import Tensor

from fedspan.core.types import Array, Arrays
from fedspan.neural.group import Group
from fedspan.neural.objectives import RowLoss, SquaredError, class_logits
from fedspan.neural.scaling import InUnits


def site_scores(group: Group, outputs: Tensor, metric: str) -> Arrays:
    """The "loss", the `metric` ("accuracy", "rmse" or again "loss"), and the user's own."""
    objective, y, sites = group.trainer.objective, group.y, group.sites

    def means(per_row: Tensor) -> Array:
        return np.asarray(sites.totals(per_row.double().cpu().numpy()) / sites.sizes)

    sizes = sites.sizes.tolist()
    pairs = list(zip(torch.split(outputs, sizes), torch.split(y, sizes), strict=True))
    flat = outputs.reshape(1, len(outputs), -1)
    if isinstance(objective, RowLoss):
        scores = {"loss": means(objective.of_rows(flat, y[None])[0])}
    else:
        scores = {"loss": np.array([float(objective.means(a[None], b[None])) for a, b in pairs])}
    if group.trainer.target_scale is not None:
        in_units = InUnits(*group.trainer.target_scale).to(y.device)
        outputs, y = in_units(outputs), in_units(y)
        flat = outputs.reshape(flat.shape)
        pairs = list(zip(torch.split(outputs, sizes), torch.split(y, sizes), strict=True))
    if metric == "accuracy":
        scores[metric] = means(class_logits(outputs).argmax(dim=1) == y)
    elif metric == "rmse":
        scores[metric] = np.sqrt(means(SquaredError().of_rows(flat, y[None])[0]))
    for name, function in group.trainer.metric_functions.items():
        scores[name] = np.array([float(function(a.cpu(), b.cpu())) for a, b in pairs])
    return scores


def varying(group: Group, outputs: Tensor, metric: str) -> Array:
    """At how many sites the targets vary, and at how many the predictions do."""
    predicted = class_logits(outputs).argmax(dim=1) if metric == "accuracy" else outputs

    def count(values: Tensor) -> int:
        sites = torch.split(values.double(), group.sites.sizes.tolist())
        return sum(not own.allclose(own[:1], rtol=1e-5, atol=1e-6) for own in sites)

    return np.array([count(group.y), count(predicted)])


def as_score(value: Array) -> float | None:
    """A number for JSON; None where a metric is undefined, such as AUC on one class."""
    return value.item() if np.isfinite(value) else None
