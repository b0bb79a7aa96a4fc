"""The one way out of a site."""

from fedspan.core.errors import Refusal
from fedspan.core.messages import Reply, StepInfo
from fedspan.core.release import declared, per_site


def check_declared(step: StepInfo, reply: Reply) -> None:
    """Stop a reply that holds anything that its step does not declare."""
    if step.sends is None:
        return
    for field in ("send", "low", "high", "tally"):
        for name in getattr(reply, field):
            if declared(step.sends, field, name) is None:
                raise Refusal(f"step {step.id} would send {name!r}, which it does not declare")
    if reply.facts and per_site(step.sends) is None:
        raise Refusal(f"step {step.id} would send values by site, which it does not declare")
