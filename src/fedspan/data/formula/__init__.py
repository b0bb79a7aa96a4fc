"""Model formulas in R's notation, and the matrix that one makes at every site."""

from fedspan.data.formula.encoding import EVERY_COLUMN, FormulaEncoder
from fedspan.data.formula.terms import Formula

__all__ = ["EVERY_COLUMN", "Formula", "FormulaEncoder"]
