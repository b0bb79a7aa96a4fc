"""Principal components of the sites' pooled rows."""
