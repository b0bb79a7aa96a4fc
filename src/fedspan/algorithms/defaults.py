"""Defaults that the command line shows too, and so must load without NumPy."""

#: A site's steps in each round of a method on a manifold.
LOCAL_STEPS = 5
