"""A descriptive table of the pooled rows."""
