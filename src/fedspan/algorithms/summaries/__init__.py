"""Summaries of the pooled rows that need only sums."""
