"""The pooled generalised linear model, fitted without pooling.

Sites import `design` at every message, so scikit-learn is loaded only on demand.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    if name != "FederatedGLM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fedspan.estimators.glm.estimator import FederatedGLM

    return FederatedGLM
