\name{fed_glm}
\alias{fed_glm}
\alias{fed_coxph}
\alias{fed_mixed}
\title{Fit a Regression from the Sites' Sums}
\description{
  These fit the models of \code{glm}, of \code{coxph} with a stratum for each site, and of
  \code{lmer} or \code{glmer}, to a data frame that holds all sites. No site's floors apply:
  \code{\link{fed_rehearse}} shows what real sites would answer.
}
\usage{
fed_glm(formula, data, site = NULL, family = "gaussian", weights, subset, ...)
fed_coxph(formula, data, site = NULL, weights, subset, ...)
fed_mixed(formula, data, site = NULL, family = "gaussian", weights, subset, ...)
}
\arguments{
  \item{formula}{A formula, which may have \code{Surv()}, \code{strata()}, \code{cluster()},
    \code{offset()} or \code{(1 | site)}. R does not evaluate it, so it can name only columns.}
  \item{data}{A data frame.}
  \item{site}{The name of the column that says whose each row is, in quotes.}
  \item{family}{As in \code{glm}. \code{fed_glm} also takes \code{"negbin"}, \code{"ordinal"} and
    \code{"multinomial"}.}
  \item{weights, subset}{As in \code{glm}.}
  \item{...}{The model's other settings, under their names in fedspan's manual, such as
    \code{impute = 20}, \code{cov_type = "robust"} or \code{positive = 2}.}
}
\details{
  The first call starts the Python that \code{RETICULATE_PYTHON} or
  \code{reticulate::use_virtualenv()} names, or else the one on the path. It must have the Python
  package fedspan. Nothing is downloaded.

  Errors have the class \code{fedspan_error}, and warnings the class \code{fedspan_warning}.
}
\value{A fit, with \link[=predict.fedspan_regression]{the usual methods}.}
\examples{
\dontrun{
fit <- fed_coxph(Surv(time, status == 2) ~ age + sex, survival::lung, site = "inst")
tidy(fit, conf.int = TRUE, exponentiate = TRUE)
}
}
