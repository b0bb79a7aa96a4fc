"""The commands and the files carried by hand, for a study through a folder and its amendments.

Usage: python -m benchmarks.amendment

Four sites of 300 people answer five analyses with --once. A hand-over is one file that is carried
between two parties: a key, an invitation, a request or a reply. Reviews are not counted.
"""

import io
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks.measure import print_table
from fedspan.cli.main import main
from fedspan.data.accounting import SINGLED_OUT
from tests.support.amended import Amended, model, table, trial

PLAN = [
    table("table1", ["age", "sex", "died"]),
    model("crude", "died ~ arm", family="binomial"),
    model("adjusted", "died ~ arm + age + sex", family="binomial"),
    model("score", "y ~ arm + age + sex"),
    model("women", "died ~ arm + age", "sex == 'F'", family="binomial"),
]


class Typist:
    """Runs commands in this process, and counts them."""

    commands = 0

    def __call__(self, *arguments):
        self.commands, code = self.commands + 1, 0
        with redirect_stdout(out := io.StringIO()), redirect_stderr(err := io.StringIO()):
            try:
                main(list(map(str, arguments)))
            except SystemExit as end:
                code = end.code or 0
        return SimpleNamespace(code=code, out=out.getvalue(), err=err.getvalue())


def measure(study, name, sent_before, *options):
    """Run to the end. The sites' receipts for the results need not be carried back."""
    sites, commands = len(study.sites), study.cli.commands
    study.next_options = options
    outcomes = study.finish()
    assert not any(outcome.code for outcome in outcomes.values()), outcomes
    record, study.cli.commands = study.record(), 0
    asked = [run for own, run in record.runs.items() if own not in record.details.get("kept", ())]
    return (
        name,
        commands + study.passes * (1 + sites),
        sent_before + (2 * study.passes - 1) * sites,
        len(asked),
        max(run.training["dropped"].get(SINGLED_OUT, 0) for run in asked),
    )


def rows(folder):
    tables, rng = trial([300] * 4), np.random.default_rng(1)
    for own in tables.values():
        own["weight"] = own.bmi.mask(rng.random(len(own)) < 0.01) * 3
    study = Amended(Typist(), folder, tables, PLAN)
    yield measure(study, "Five analyses", 2 * len(tables))
    study.amend(plan := [*PLAN, model("bmi", "died ~ arm + age + bmi", family="binomial")])
    yield measure(study, "One more model", len(tables))
    study.amend([*plan, model("weight", "died ~ arm + age + weight", family="binomial")])
    yield measure(study, "Another, with a column that lacks 1%", len(tables))
    tables["a"].loc[7, "y"] = 9.5
    study.correct("a", tables["a"])
    yield measure(study, "One cell is corrected", 0, "--corrected")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        heads = ["", "Commands", "Hand-overs", "Analyses asked for", "People left out"]
        print_table(heads, list(rows(Path(folder))))
