"""Mixed models with the site as the group. Each site integrates out its own effects."""
