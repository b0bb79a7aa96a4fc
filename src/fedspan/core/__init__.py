"""Federation, cohorts, the round loop, seeding and the run folder."""
