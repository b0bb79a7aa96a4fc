"""What is said of a regression that is pooled from imputations."""

import numpy as np

from fedspan.algorithms.imputation.rubin import Pooled
from fedspan.core.errors import listed
from fedspan.data.formula import FormulaEncoder
from fedspan.data.schema import Schema


def imputation_sentence(schema: Schema, count: int, pooled: Pooled | None, terms: list[str]) -> str:
    gappy = [column for column in schema.columns if column.missing]
    text = (
        f"Pooled from {count} imputations of {sum(c.missing for c in gappy):,} missing "
        f"values in {listed([column.name for column in gappy])}."
    )
    if pooled:
        shares = np.nan_to_num(pooled.missing_share)
        text += (
            f" The gaps make up at most {shares.max():.0%} of a coefficient's variance "
            f"({terms[shares.argmax()]!r})."
        )
    return text


def imputation_cautions(encoder: FormulaEncoder | None) -> list[str]:
    additive = all(
        len(term) == 1 and term[0].column and term[0].kind in ("value", "category")
        for term in (encoder.formula.terms if encoder else ())
    )
    return [
        "the imputations take every column as straight and additive, so the formula's curves and "
        "interactions are pulled towards zero where they involve a column with gaps"
    ] * (not additive)
