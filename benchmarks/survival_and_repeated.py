"""Other survival models and repeated measures beside R, on R's own data sets.

Usage: python -m benchmarks.survival_and_repeated

It needs Rscript, with survival, lme4, geepack, MASS and jsonlite. Each model is fitted directly and
in a secure study under the default floors. A table without sites is dealt to four.
"""

import json
import subprocess
import tempfile
import warnings
from pathlib import Path

import pandas as pd

import fedspan

_TABLES = """
library(survival); library(lme4); library(geepack); data(ohio, package="geepack")
dealt <- function(d, id) transform(d, id=as.integer(id), site=as.integer(id) %% 4)
mgus2 <- dealt(subset(mgus2, !is.na(mspike)), mgus2$id[!is.na(mgus2$mspike)])
mgus2$t <- with(mgus2, ifelse(pstat == 1, ptime, futime))
mgus2$event <- with(mgus2, ifelse(pstat == 1, 1, 2 * death))
cgd$site <- cgd$center; ohio <- dealt(ohio, ohio$id)
rotterdam <- transform(rotterdam, site=pid %% 4)
bacteria <- transform(dealt(MASS::bacteria, MASS::bacteria$ID), y=1 * (y == "y"))
chicks <- dealt(transform(data.frame(ChickWeight), Diet=letters[Diet]), ChickWeight$Chick)
gee <- function(f, d) geeglm(f, binomial, d, id=id, corstr="exchangeable",
  control=geese.control(epsilon=1e-10, maxit=100))
"""
_GEE = {"family": "binomial", "correlation": "exchangeable"}
#: By name: the table, the estimator, the formula, the settings, and R's call.
MODELS = {
    "Fine–Gray": (
        "mgus2", "Cox", "Surv(t, event) ~ age + sex + mspike", {"positive": 1, "competing": 2},
        "coxph(Surv(fgstart, fgstop, fgstatus) ~ age + sex + mspike + strata(site), "
        "finegray(Surv(t, factor(event)) ~ age + sex + mspike + id + site + strata(site), mgus2), "
        "fgwt, cluster=id)",
    ),
    "Two periods": (
        "cgd", "Cox", "Surv(tstart, tstop, status) ~ treat + age + cluster(id)",
        {"periods": 150, "varying": "treat"},
        "coxph(Surv(tstart, tstop, status) ~ treat + age + I((treat != 'placebo') * (k == 2)) + "
        "strata(site), survSplit(Surv(tstart, tstop, status) ~ ., cgd, cut=150, episode='k'), "
        "cluster=id)",
    ),
    "Common baseline, deaths": (
        "mgus2", "Cox", "Surv(t, event == 2) ~ age + sex + mspike", {"baseline": "common"},
        "coxph(Surv(t, event == 2) ~ age + sex + mspike, mgus2)",
    ),
    "Common baseline, recurrence": (
        "rotterdam", "Cox", "Surv(rtime, recur) ~ age + nodes + hormon", {"baseline": "common"},
        "coxph(Surv(rtime, recur) ~ age + nodes + hormon, rotterdam)",
    ),
    "GEE, equal visits": (
        "ohio", "GLM", "resp ~ age + smoke + cluster(id)", _GEE, "gee(resp ~ age + smoke, ohio)",
    ),
    "GEE, unequal visits": (
        "bacteria", "GLM", "y ~ ap + week + cluster(id)", _GEE, "gee(y ~ ap + week, bacteria)",
    ),
    "Logistic, by patient": (
        "bacteria", "Mixed", "y ~ ap + week + (1 | id)", {"family": "binomial"},
        "glmer(y ~ ap + week + (1 | id), bacteria, binomial, nAGQ=25)",
    ),
    "Linear, nested, unequal visits": (
        "chicks", "Mixed", "weight ~ Time + Diet + (1 | site/id)", {},
        "lmer(weight ~ Time + Diet + (1 | site/id), chicks)",
    ),
}  # fmt: skip


def from_r(folder):
    """Write the tables, and return each model's coefficients and standard errors."""
    lines = [_TABLES]
    lines += [f"write.csv({t}, '{t}.csv', row.names=FALSE)" for t, *_ in MODELS.values()]
    fits = ", ".join(call for *_, call in MODELS.values())
    lines.append(
        f"found <- lapply(list({fits}), function(m) list(if (is(m, 'merMod')) fixef(m) else "
        "coef(m), sqrt(diag(as.matrix(vcov(m))))))"
    )
    lines.append("writeLines(jsonlite::toJSON(found, digits=NA), 'found.json')")
    (folder / "fit.R").write_text("\n".join(lines))
    subprocess.run(["Rscript", "fit.R"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return json.loads((folder / "found.json").read_text())


def apart(model, coefficients, errors):
    table = model.coef_table()
    estimates = ((table["coef"] - coefficients) / errors).abs().max()
    return f"{estimates:.1g}, {(table['std_err'] / errors - 1).abs().max():.1g}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        answers = from_r(folder := Path(name))
        for (name, (table, kind, formula, own, _)), r in zip(MODELS.items(), answers, strict=True):
            path, settings = folder / f"{table}.csv", {"formula": formula} | own
            rows = pd.read_csv(path)
            direct = getattr(fedspan, f"Federated{kind}")(**settings).fit(rows, sites=rows["site"])
            analysis = {"name": "a", "model": f"Federated{kind}", "settings": settings}
            study = fedspan.Study({"data": {"site": "site"}, "analysis": [analysis]}).run(path)["a"]
            cells = name, f"`{table}`", apart(direct, *r), apart(study, *r), str(study.n_exchanges_)
            print(f"| {' | '.join(cells)} |", flush=True)
