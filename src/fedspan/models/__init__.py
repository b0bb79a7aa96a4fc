"""The models, each in a folder with its mathematics, its estimator and its report."""
