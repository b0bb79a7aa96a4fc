"""Generalised linear models, and the ordinal and multinomial models."""
