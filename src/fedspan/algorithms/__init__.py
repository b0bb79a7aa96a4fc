"""Published methods in NumPy, one a file, and the mathematics that several models share.

convex/fedsplit.py       FedSplit (Pathak and Wainwright 2020)
personal/fedrep.py       linear FedRep (Collins et al. 2021); for networks see `fedspan.neural`
riemannian/projected.py  projection on manifolds (Zhang, Hu, So and Johansson 2024)
"""

from importlib import import_module
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name not in ("convex", "personal", "riemannian"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
