\name{predict.fedspan_regression}
\alias{predict.fedspan_regression}
\alias{tidy.fedspan_regression}
\alias{tidy}
\title{Methods for a Fitted Regression}
\description{
  A fit has \code{predict} and \code{tidy}, and also \code{coef}, \code{vcov}, \code{confint} (Wald's
  intervals), \code{summary}, \code{nobs}, \code{logLik}, and \code{anova} of two nested models.
  Terms are named as in fedspan's reports: \code{intercept}, \code{sex=female}.
}
\usage{
\method{predict}{fedspan_regression}(object, newdata, type = NULL, site = object$site, ...)
\method{tidy}{fedspan_regression}(x, conf.int = FALSE, conf.level = 0.95, exponentiate = FALSE, ...)
}
\arguments{
  \item{object, x}{A fit.}
  \item{newdata}{A data frame. It is always needed, since a fit holds no rows.}
  \item{type}{\code{"link"} or \code{"response"}. For an ordinal or multinomial model,
    \code{"class"} or \code{"probs"}. For a Cox model, \code{"lp"} or \code{"risk"}, against the
    pooled mean row, or \code{"absolute"} for the risks by the fit's \code{horizon}. The first is
    the default.}
  \item{site}{The name of the column of sites in \code{newdata}.}
  \item{conf.int, conf.level}{Whether to add intervals, and their level.}
  \item{exponentiate}{Whether to give ratios.}
  \item{...}{Not used.}
}
\value{
  \code{tidy} gives a data frame with broom's columns. \code{predict} gives a vector, or a matrix for
  \code{"probs"}, or a data frame by row and time for \code{"absolute"}.
}
