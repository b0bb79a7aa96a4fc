"""A plan of analyses: reading it, reviewing it, and running it as coordinator or as a site."""
