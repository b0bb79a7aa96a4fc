"""Learn from data held at sites that differ and cannot pool it.

Names are imported on first use, so that `import fedspan` is quick and loads no extra.
"""

from importlib import import_module
from typing import Any

from fedspan.estimators import ESTIMATORS

__version__ = "0.1.0"

_EXPORTS = {
    **ESTIMATORS,
    "load": "fedspan.estimators.loading",
    "Sites": "fedspan.data.sites",
    "WithinSiteKFold": "fedspan.estimators.splitting",
    "FedspanError": "fedspan.core.errors",
    "FedspanWarning": "fedspan.core.errors",
    # For running and writing algorithms.
    "connect": "fedspan.engines",
    "run": "fedspan.core.loop",
    "site_step": "fedspan.core.messages",
    "Cohort": "fedspan.core.cohort",
    "Factory": "fedspan.core.portable",
    "Federation": "fedspan.core.federation",
    "Reply": "fedspan.core.messages",
    "SiteData": "fedspan.core.sitedata",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'fedspan' has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return sorted(_EXPORTS)
