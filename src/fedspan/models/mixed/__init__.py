"""Linear and generalised mixed models, with the site as the group."""
