"""Principal components and matrix completion, from sums: the estimators' own solvers."""
