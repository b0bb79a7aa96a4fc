"""A model for each site, on a shared representation."""
