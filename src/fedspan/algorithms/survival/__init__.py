"""Cox regression stratified by site, and survival curves, from sums."""
