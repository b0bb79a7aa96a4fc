"""FedRep with a shared mean and shrunk heads, the form that works on real tables.

Start at `fedrep.py`. These words recur, and some name what the sites send:

    offset   a site's coefficients less the shared ones, θᵢ − β
    pull     minus the gradient of a site's loss, at its fitted coefficients
    misfit   a site's loss there, plus the penalty on its offset
    bend     the loss's second derivative along a direction
    spread   a standard deviation between sites
    pilot    a first fit at rank 0, from which the other ranks start
"""
