"""Steps keep their ids, and declare what they send."""

import pkgutil
from importlib import import_module
from pathlib import Path

import fedspan
from fedspan.core.messages import steps_of

RELEASED = Path(__file__).parent / "fixtures" / "v1-steps.txt"
WITH_STEPS = ("algorithms", "core", "data", "estimators", "models", "neural", "regression")


def steps():
    """Every step that fedspan defines."""
    for found in pkgutil.walk_packages(fedspan.__path__, "fedspan."):
        if found.name.split(".")[1] in WITH_STEPS:
            for owner in vars(import_module(found.name)).values():
                if isinstance(owner, type) and owner.__module__ == found.name:
                    yield from (s for name, s in steps_of(owner).items() if name in vars(owner))


def test_every_step_that_a_released_checkpoint_can_resume_keeps_its_id():
    ids = [step.id for step in steps()]
    assert len(set(ids)) == len(ids)
    released = RELEASED.read_text().split()
    # An unfinished regression of an earlier release starts again, so its steps may change.
    assert {step for step in released if not step.startswith("GLMSteps.")} <= set(ids)


def test_every_step_declares_and_describes_what_it_sends():
    assert [step.id for step in steps() if step.sends is None or not step.about] == []
