"""The pooled generalised linear model from sums: conditioning, solving and inference."""
