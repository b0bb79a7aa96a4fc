"""One folder a model: `estimator.py`, `report.py`, and the mathematics that only it uses.

Models do not import each other. `estimators/registry.py` lists them.
"""
