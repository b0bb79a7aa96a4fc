"""A rehearsed study, with every total that its coordinator works out from the sites' replies."""

import warnings
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import fedspan
from fedspan.core.federation import Federation
from fedspan.protocol.coordinator import Coordinator


@dataclass
class Total:
    step: str
    #: What prepared the rows, and the arrays of the request and of the summed replies.
    preparer: Any
    message: dict
    sums: dict
    #: The object whose step it is.
    owner: Any = None


def rehearsed(table, folder, model="FederatedGLM", floor=5, data=(), plan=(), **settings):
    """The results of one analysis, "fit", on a table with a column "site", and its totals."""
    totals, exchange = [], Federation._exchange

    def recording(federation, step, message):
        answer = exchange(federation, step, message)
        if isinstance(federation.engine, Coordinator):  # and not a site's trial of the plan
            asked = step.step_info.id, federation._preparer, message
            totals.append(Total(*asked, dict(answer.total), step.__self__))
        return answer

    table.to_csv(folder / "rows.csv", index=False)
    entry = {"name": "fit", "model": model, "settings": settings}
    study = fedspan.Study(
        {"data": {"site": "site", **dict(data)}, "analysis": [entry], **dict(plan)}
    )
    with patch.object(Federation, "_exchange", recording), warnings.catch_warnings(action="ignore"):
        results = study.run(
            folder / "rows.csv", min_rows=min(2 * floor - 1, 10), min_level_count=floor
        )
    return results, totals
