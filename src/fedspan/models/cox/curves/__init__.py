"""Survival curves and cumulative incidence, from sums over a grid of times."""
