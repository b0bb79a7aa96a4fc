"""Propensity weighting, for any regression and for a descriptive table.

propensity.py  the model of the treatment, and each row's weight, which never leaves its site
balance.py     what the weights achieve: balance, overlap and the effective size
report.py      its sentences, and its section of a report
"""
