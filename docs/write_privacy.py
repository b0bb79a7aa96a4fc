"""Writes the table of steps in privacy.md from their declarations. Run it after changing a step."""

import pkgutil
from importlib import import_module
from pathlib import Path

import fedspan
from fedspan.core.messages import steps_of
from fedspan.study.pages import sends_in_words

PAGE = Path(__file__).with_name("privacy.md")
START, END = "<!-- steps -->\n", "<!-- end of steps -->\n"
#: The packages that have steps, in the table's order, and what they serve.
AREAS = {
    "data": "Agreeing on columns and ids",
    "algorithms.summaries": "Summaries",
    "models.summary": "Table 1",
    "regression.imputation": "Imputation",
    "regression": "Every regression",
    "models.glm": "GLM",
    "algorithms.convex": "GLM, and the convex methods",
    "models.cox": "Survival curves",
    "models.mixed": "Mixed models",
    "algorithms.personal": "Personalised",
    "models.personal": "Personalised",
    "models.pca": "PCA",
    "models.completion": "Completion",
    "algorithms.riemannian": "PCA, completion, and the manifold methods",
    "neural": "Neural",
    "": "Several models",
}
_WITH_STEPS = ("algorithms", "core", "data", "estimators", "models", "neural", "regression")


def steps():
    """Every step that fedspan defines, with its module."""
    for found in pkgutil.walk_packages(fedspan.__path__, "fedspan."):
        if found.name.split(".")[1] in _WITH_STEPS:
            module = import_module(found.name)
            for owner in vars(module).values():
                if isinstance(owner, type) and owner.__module__ == found.name:
                    own = (step for name, step in steps_of(owner).items() if name in vars(owner))
                    yield from ((found.name, step) for step in own)


def table():
    rows = {area: [] for area in AREAS}
    for module, step in steps():
        area = next(area for area in AREAS if module.startswith(f"fedspan.{area}"))
        sent = sends_in_words(step).replace("*", r"\*")
        rows[area].append(f"| {AREAS[area]} | `{step.id}` | {step.about} | {sent} |\n")
    lines = [row for own in rows.values() for row in own]
    return "| For | Step | What it sends | Names |\n|---|---|---|---|\n" + "".join(lines)


def page():
    before, _, rest = PAGE.read_text().partition(START)
    return before + START + table() + END + rest.partition(END)[2]


if __name__ == "__main__":
    PAGE.write_text(page())
