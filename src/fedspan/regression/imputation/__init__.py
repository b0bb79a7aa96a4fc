"""Multiple imputation from sums, and the rules that pool its fits."""
