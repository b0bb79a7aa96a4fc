"""A site's first answer for an analysis: its count of rows, and what can be sent along with it."""

from fedspan.core.aggregate import Answer
from fedspan.core.errors import FedspanError
from fedspan.core.messages import Request
from fedspan.core.scope import Scope
from fedspan.data.survey import CellSurvey
from fedspan.disclosure.gate import Gate, Passed


def census(gate: Gate, site: str, scope: Scope | None) -> Passed:
    """Count the rows and, where that saves an exchange, each column's kinds of cells.

    It saves none if sites are compared by name, which takes the pooled moments beforehand.
    """
    passed, policy = gate.census(site), gate.policy
    agrees_on_columns = scope is not None and CellSurvey in scope.parts
    if agrees_on_columns and policy.secure and "checks" not in policy.per_site:
        request = Request(CellSurvey(), "count_kinds", {}, None, None, 0, 0, 0, 0, 0)
        passed.answer.tally["cells"] = gate.answer(request, {}).answer.tally
    return passed


def answer_ahead(
    gate: Gate, request: Request | None, census: Passed
) -> tuple[Request, Answer] | None:
    """The request that the site expects after its census with its answer, if that may leave."""
    if request is None or census.waiting or not gate.rows:
        return None
    try:
        passed = gate.answer(request, {})
    except FedspanError:  # It is raised again if the request does come.
        return None
    census.withheld |= passed.withheld
    return None if passed.waiting else (request, passed.answer)
