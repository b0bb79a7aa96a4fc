"""Curves and interactions in the shared part, fitted from sums."""
