"""Experiments that run on the public API."""
