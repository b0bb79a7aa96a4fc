"""Sites check the coordinator: each runs its computation again, from the sites' signed replies.

`coordinator.py` adds to a request what a site needs for that, `replica.py` is the site's own run of
a fit, `comparison.py` tells rounding from a departure, and `checker.py` puts them together.
"""
