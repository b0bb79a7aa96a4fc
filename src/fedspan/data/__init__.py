"""Reading tables and data sets, the schema that sites agree on, and partitioners."""
