"""Learn from data held at sites that differ and cannot pool it.

Names are imported on first use, so that `import fedspan` is quick and loads no extra.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedspan.core.provenance import VERSION
from fedspan.estimators import ESTIMATORS

if TYPE_CHECKING:
    from fedspan.core.cohort import Cohort as Cohort
    from fedspan.core.errors import FedspanError as FedspanError
    from fedspan.core.errors import FedspanWarning as FedspanWarning
    from fedspan.core.federation import Federation as Federation
    from fedspan.core.loop import run as run
    from fedspan.core.messages import Reply as Reply
    from fedspan.core.messages import site_step as site_step
    from fedspan.core.portable import Factory as Factory
    from fedspan.core.release import Counts as Counts
    from fedspan.core.release import Extreme as Extreme
    from fedspan.core.release import PerSite as PerSite
    from fedspan.core.release import Sum as Sum
    from fedspan.core.sitedata import SiteData as SiteData
    from fedspan.data.sites import Sites as Sites
    from fedspan.engines import connect as connect
    from fedspan.estimators.custom import CustomAnalysis as CustomAnalysis
    from fedspan.estimators.loading import load as load
    from fedspan.estimators.splitting import WithinSiteKFold as WithinSiteKFold
    from fedspan.models.completion.estimator import MatrixCompletion as MatrixCompletion
    from fedspan.models.cox.estimator import FederatedCox as FederatedCox
    from fedspan.models.glm.estimator import FederatedGLM as FederatedGLM
    from fedspan.models.mixed.estimator import FederatedMixed as FederatedMixed
    from fedspan.models.neural.estimator import NeuralClassifier as NeuralClassifier
    from fedspan.models.neural.estimator import NeuralRegressor as NeuralRegressor
    from fedspan.models.pca.estimator import FederatedPCA as FederatedPCA
    from fedspan.models.personal.estimator import PersonalizedClassifier as PersonalizedClassifier
    from fedspan.models.personal.estimator import PersonalizedRegressor as PersonalizedRegressor
    from fedspan.models.summary.estimator import FederatedSummary as FederatedSummary
    from fedspan.regression.nesting import likelihood_ratio_test as likelihood_ratio_test
    from fedspan.study.api import Study as Study

__version__ = VERSION

_EXPORTS = {
    **ESTIMATORS,
    "likelihood_ratio_test": "fedspan.regression.nesting",
    "load": "fedspan.estimators.loading",
    "Sites": "fedspan.data.sites",
    "Study": "fedspan.study.api",
    "WithinSiteKFold": "fedspan.estimators.splitting",
    "FedspanError": "fedspan.core.errors",
    "FedspanWarning": "fedspan.core.errors",
    # For running and writing algorithms.
    "connect": "fedspan.engines",
    "run": "fedspan.core.loop",
    "site_step": "fedspan.core.messages",
    "CustomAnalysis": "fedspan.estimators.custom",
    **dict.fromkeys(["Sum", "Counts", "Extreme", "PerSite"], "fedspan.core.release"),
    "Cohort": "fedspan.core.cohort",
    "Factory": "fedspan.core.portable",
    "Federation": "fedspan.core.federation",
    "Reply": "fedspan.core.messages",
    "SiteData": "fedspan.core.sitedata",
}


def __getattr__(name: str) -> Any:
    if name in ("algorithms", "neural", "regression"):
        return import_module(f"fedspan.{name}")
    if name not in _EXPORTS:
        raise AttributeError(f"module 'fedspan' has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return sorted(_EXPORTS)
