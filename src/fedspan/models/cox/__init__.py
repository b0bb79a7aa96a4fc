"""Cox regression, and survival curves."""
