"""Simulated sites in shards, each held by a long-lived Ray actor."""
