"""`fedspan mixed`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedspan.cli import options

if TYPE_CHECKING:
    from fedspan.cli.job import Job
    from fedspan.core.runfolder import RunRecord


@options.grouped()
def command(
    data: options.Data,
    out: options.Out,
    table: options.Table,
    formula: options.Formula = None,
    target: Annotated[str | None, typer.Option(help="The outcome, if there is no formula.")] = None,
    random: Annotated[
        list[str] | None, typer.Option(help="Terms whose slope differs by site (comma-separated).")
    ] = None,
    family: Annotated[str, typer.Option(help="gaussian, binomial or poisson.")] = "gaussian",
    positive: options.Positive = None,
    reference: options.Reference = None,
    weight: Annotated[
        str | None, typer.Option(help="The column of weights, or of a binomial share's trials.")
    ] = None,
    exposure: Annotated[
        str | None, typer.Option(help="A column, such as time at risk, that multiplies the mean.")
    ] = None,
    reml: Annotated[
        bool, typer.Option("--reml/--ml", help="For gaussian: REML, or maximum likelihood.")
    ] = True,
    laplace: Annotated[
        bool, typer.Option("--laplace", help="Use Laplace's approximation even for one effect.")
    ] = False,
    by_site: options.BySite = None,
    impute: options.Impute = 0,
    impute_cycles: options.ImputeCycles = 5,
    max_rounds: Annotated[int, typer.Option(help="Give up after this many rounds.")] = 50,
    engine: options.Engine = "local",
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Fit a mixed model with a random intercept, and slopes, for the site."""
    from fedspan.cli import job

    roles = {"weight": weight, "exposure": exposure}
    # A comma inside brackets, as in ns(age, df=3), belongs to its term.
    terms = [
        t for text in random or [] for t in ([text] if "(" in text else options.split_names([text]))
    ]
    arguments = {
        "table": table.arguments(data, target)
        | {"roles": {role: name for role, name in roles.items() if name}},
        "model": {
            "formula": formula,
            "family": family.lower(),
            "random": terms,
            "reml": reml,
            "laplace": laplace,
            "positive": positive,
            "reference": options.reference_levels(reference),
            "by_site": by_site,
            "impute": impute,
            "impute_cycles": impute_cycles,
            "random_state": seed,
            "max_rounds": max_rounds,
            "engine": engine,
        },
    }
    job.start("mixed", arguments, out, overwrite, as_json)


def execute(arguments: dict[str, Any], job: "Job") -> "RunRecord":
    from fedspan.data.sites import Sites
    from fedspan.models.mixed.estimator import FederatedMixed

    model = FederatedMixed(**arguments["model"], checkpoint=job.checkpoint, progress=True)
    return model.fit(Sites(**arguments["table"]))._record
