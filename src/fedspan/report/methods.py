"""The sentences of a methods paragraph that do not depend on the model."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from fedspan.report.blocks import Page, counted
from fedspan.report.conditions import in_words

if TYPE_CHECKING:
    from fedspan.core.runfolder import RunRecord


def with_methods(page: Page, record: "RunRecord") -> Page:
    """A model's own page, with its methods completed and its provenance."""
    own = page.methods, rows_sentence(record), derived_sentence([record])
    sentences = *own, software_sentence(record)
    return replace(page, methods=" ".join(filter(None, sentences)), provenance=provenance(record))


def rows_sentence(record: "RunRecord") -> str:
    from fedspan.report.titles import Titles  # which imports this module

    training, title = record.training, Titles.of(record).name
    text = (
        f"The analysis used {counted(record.n_rows, 'row')} from {counted(record.n_sites, 'site')}"
    )
    if where := (training.get("columns") or {}).get("where"):
        words = in_words(where, title)
        text += f", in which {words}" if words else f" that met the condition “{where}”"
    if dropped := training["dropped"]:
        reasons = "; ".join(f"{reason_in_words(why)}: {count:,}" for why, count in dropped.items())
        reasons = reasons if len(dropped) > 1 else reason_in_words(next(iter(dropped)))
        text += f", after leaving out {counted(sum(dropped.values()), 'row')} ({reasons})"
    if silent := training["traffic"].get("silent"):
        text += f"; {counted(len(silent), 'site')} missed at least one round"
    return text + "."


def derived_sentence(records: Iterable["RunRecord"]) -> str:
    each = ((record.training.get("columns") or {}).get("derive", {}) for record in records)
    pairs = (pair for own in each for pair in own.items())
    # A part of a formula is named as it is written, and so needs no definition.
    derived = dict.fromkeys(
        f"{name} = {how}" for name, how in pairs if name != how.replace("`", "")
    )
    return f"The sites derived {joined(list(derived))}." if derived else ""


def reason_in_words(reason: str, title: Callable[[str], str] = repr) -> str:
    """Why rows were left out, with no code or double negative, and with the columns' titles."""
    if found := re.fullmatch(r"missing '(.*)'|not ([\w.]+) is not missing", reason):
        return f"missing {title(found[1] or found[2])}"
    if found := re.fullmatch("(not |unknown whether )(.*)", reason, re.DOTALL):
        is_unknown = found[1] != "not "
        if words := in_words(found[2], str if title is repr else title, holds=is_unknown):
            return found[1] * is_unknown + words
    return reason


def software_sentence(record: "RunRecord") -> str:
    name = f"fedspan {record.provenance.get('version') or ''}".strip()
    text = f"All results were computed with {name}, from summaries of each site's rows"
    if record.training.get("secure"):
        text += (
            ". Sums were masked, so that the coordinator learned only their totals and any figures "
            "that the plan asked for by site"
        )
    return text + "."


def provenance(record: "RunRecord") -> str:
    if not (made := record.provenance):
        return "This run does not record its version, date or command."
    text = f"Made by fedspan {made.get('version')} on {made.get('date')}"
    return f"{text} with: {made['command']}" if made.get("command") else f"{text}, from Python."


def joined(words: Sequence[str]) -> str:
    """The words as a list in a sentence: "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def imputation_methods(count: int, cycles: int) -> str:
    """`cycles` is 0 for a run that was imputed by chained equations."""
    method = (
        "by a Gibbs sampler that is compatible with the analysis model (Bartlett et al. 2015; "
        f"{counted(cycles, 'cycle')}, with linear or logistic models for the covariates and a "
        "random intercept for the site)"
    )
    return (
        f"Missing covariates were imputed {count} times "
        f"{method if cycles else 'by chained equations'}, and the fits were pooled by Rubin's "
        "rules."
    )
