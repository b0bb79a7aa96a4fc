"""Steps keep their ids, declare what they send, and are all in the manual's table."""

import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]
PRIVACY = runpy.run_path(ROOT / "docs/write_privacy.py")


def test_every_step_that_a_released_checkpoint_can_resume_keeps_its_id():
    ids = [step.id for _, step in PRIVACY["steps"]()]
    assert len(set(ids)) == len(ids)
    released = (ROOT / "tests/fixtures/v1-steps.txt").read_text().split()
    # An unfinished regression of an earlier release starts again, so its steps may change.
    assert {step for step in released if not step.startswith("GLMSteps.")} <= set(ids)


def test_every_step_declares_and_describes_what_it_sends():
    assert [s.id for _, s in PRIVACY["steps"]() if s.sends is None or not s.about] == []


def test_the_table_of_steps_is_current():
    assert (ROOT / "docs/privacy.md").read_text() == PRIVACY["page"]()
