"""What the Cox and mixed models share: terms from a formula, and a table of coefficients."""
