"""Each site's loss and score on some rows."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fedspan.core.types import Array, Arrays
from fedspan.neural.group import Group
from fedspan.neural.objectives import RowLoss, SquaredError
from fedspan.neural.scaling import InUnits
from fedspan.neural.tasks import TASKS, Places, from_counts
from fedspan.neural.weights import Weights

#: The scores that fedspan computes by itself.
METRICS = ("loss", "accuracy", "rmse", "f1", "iou", "perplexity")


def site_scores(group: Group, weights: Weights, metric: str) -> Arrays:
    """The "loss", the `metric`, and the user's own."""
    trainer, sites, task = group.trainer, group.sites, TASKS[group.trainer.task]
    blocks: Iterable[tuple[Tensor, Tensor]]
    if isinstance(task, Places) and not trainer.metrics:
        blocks = group.output_blocks(weights)  # all rows' logits would not fit in memory
    else:
        blocks = [(torch.arange(len(group.y)), group.outputs(weights))]
    losses, counts, order = [], [], []
    for rows, outputs in blocks:
        y, numbers = group.y[rows], sites.site_numbers[rows.cpu().numpy()]
        order.append(numbers)
        losses.append(_row_losses(group, outputs, y, numbers))
        if trainer.target_scale is not None:
            in_units = InUnits(*trainer.target_scale).to(y.device)
            outputs, y = in_units(outputs), in_units(y)
        if metric == "rmse":
            counts.append(SquaredError().of_rows(outputs.reshape(1, len(y), -1), y[None])[0])
        elif metric != "loss":
            counts.append(task.counts(metric, outputs, y))

    def totals(parts: list[Tensor]) -> Array:
        by_site = np.argsort(np.concatenate(order), kind="stable")
        return np.asarray(sites.totals(torch.cat(parts).double().cpu().numpy()[by_site]))

    scores = {"loss": totals(losses) / sites.sizes}
    if metric == "rmse":
        scores[metric] = np.sqrt(totals(counts) / sites.sizes)
    elif counts:
        scores[metric] = from_counts(metric, totals(counts))
    for name, function in trainer.metric_functions.items():
        y = task.lined_up(outputs, y) if isinstance(task, Places) else y
        pairs = zip(
            *(torch.split(v.cpu(), sites.sizes.tolist()) for v in (outputs, y)), strict=True
        )
        scores[name] = np.array([float(function(*pair)) for pair in pairs])
    return scores


def _row_losses(group: Group, outputs: Tensor, y: Tensor, sites: Array) -> Tensor:
    """Each row's loss, or where only a mean can be had, that of its site's rows among these."""
    objective = group.trainer.objective
    if isinstance(objective, RowLoss):
        return objective.of_rows(outputs.reshape(1, len(y), -1), y[None])[0]
    sizes = np.unique(sites, return_counts=True)[1].tolist()
    pairs = zip(torch.split(outputs, sizes), torch.split(y, sizes), strict=True)
    return torch.cat([objective.means(a[None], b[None]).detach().expand(len(a)) for a, b in pairs])


def varying(group: Group, weights: Weights, metric: str) -> Array:
    """At how many sites the targets vary, and at how many the predictions do."""
    task, found, sites = TASKS[group.trainer.task], [], []
    for rows, outputs in group.output_blocks(weights):
        pair = outputs, group.y[rows]
        predicted, true = pair if metric in ("rmse", "loss") else task.pairs(*pair)
        if isinstance(task, Places):  # rows differ in length, so their mean classes are compared
            predicted, true = predicted.double().mean(dim=1), true.double().mean(dim=1)
        found.append((true, predicted))
        sites.append(group.sites.site_numbers[rows.cpu().numpy()])
    by_site = np.argsort(np.concatenate(sites), kind="stable")

    def count(parts: tuple[Tensor, ...]) -> int:
        own = torch.split(torch.cat(parts)[by_site].double(), group.sites.sizes.tolist())
        return sum(not rows.allclose(rows[:1], rtol=1e-5, atol=1e-6) for rows in own)

    return np.array(list(map(count, zip(*found, strict=True))))


def as_score(value: Array) -> float | None:
    """A number for JSON; None where a metric is undefined, such as AUC on one class."""
    return value.item() if np.isfinite(value) else None
