# R's usual methods for a regression.

coef.fedspan_regression <- function(object, ...) {
  stats::setNames(object$table$coef, object$table$term)
}

vcov.fedspan_regression <- function(object, ...) {
  terms <- object$table$term
  covariance <- matrix(NA_real_, length(terms), length(terms), dimnames = list(terms, terms))
  if (!is.null(object$covariance)) covariance[] <- object$covariance
  unknown <- is.na(object$table$std_err)
  covariance[unknown, ] <- covariance[, unknown] <- NA
  covariance
}

confint.fedspan_regression <- function(object, parm, level = 0.95, ...) {
  table <- coefficient_table(object, level)
  bounds <- cbind(table$ci_low, table$ci_high)
  dimnames(bounds) <- list(table$term, paste(signif(50 * (1 + c(-level, level)), 4), "%"))
  if (missing(parm)) bounds else bounds[parm, , drop = FALSE]
}

# As in coxph, whose BIC rests on it, a Cox model's is the number of events.
nobs.fedspan_regression <- function(object, ...) c(object$events, object$nobs)[1]

logLik.fedspan_regression <- function(object, ...) {
  if (is.na(object$log_likelihood)) fail("this fit has no likelihood that can be compared")
  # R counts a linear model's variance, and fedspan's own AIC does not.
  is_linear <- object$kind == "FederatedGLM" && object$family == "gaussian"
  parameters <- round(object$aic / 2 + object$log_likelihood) + is_linear
  structure(object$log_likelihood, df = parameters, nobs = nobs(object), class = "logLik")
}

anova.fedspan_regression <- function(object, ..., test = "LRT") {
  if (...length() != 1 || !test %in% c("LRT", "Chisq")) {
    fail("anova() gives the likelihood-ratio test of two models; see fed_table(fit, 'joint_tests')")
  }
  list2DF(python("compare", first = model_of(object), second = model_of(..1)))
}

tidy.fedspan_regression <- function(x, conf.int = FALSE, conf.level = 0.95, exponentiate = FALSE,
                                    ...) {
  table <- coefficient_table(x, conf.level)
  scale <- if (exponentiate) exp else identity
  tidied <- data.frame(
    term = table$term, estimate = scale(table$coef), std.error = table$std_err,
    statistic = table$statistic, p.value = table$p_value
  )
  if (conf.int) tidied[c("conf.low", "conf.high")] <- scale(table[c("ci_low", "ci_high")])
  tidied
}

predict.fedspan_regression <- function(object, newdata, type = NULL, site = object$site, ...) {
  if (missing(newdata)) fail("a fit holds no rows: give `newdata`")
  if (...length()) fail("predict() takes only `newdata`, `type` and `site`")
  scales <- prediction_scales(object)
  type <- match.arg(type, names(scales))
  if (missing(site) && !isTRUE(site %in% names(newdata))) site <- NULL
  found <- from_columns(python(
    "predict",
    model = model_of(object), data = as_bytes(newdata), scale = scales[[type]],
    roles = as_bytes(by_row(newdata, sites = site_column(newdata, site)))
  ))
  rows <- rownames(newdata)
  switch(type,
    absolute = replace(found, "row", rows[found$row + 1]),
    probs = `rownames<-`(as.matrix(found[object$classes]), rows),
    class = stats::setNames(factor(found$value, object$classes), rows),
    lp = stats::setNames(log(found$value), rows),
    stats::setNames(found$value, rows)
  )
}

summary.fedspan_regression <- function(object, ...) {
  table <- object$table
  coefficients <- as.matrix(table[c("coef", "std_err", "statistic", "p_value")])
  dimnames(coefficients) <- list(table$term, c("Estimate", "Std. Error", "Statistic", "p"))
  structure(list(coefficients = coefficients, text = object$text), class = "fedspan_summary")
}

print.fedspan_summary <- function(x, ...) {
  cat(x$text, "\n", sep = "")
  invisible(x)
}

print.fedspan_regression <- function(x, ...) {
  cat(x$kind, " of ", x$nobs, " rows\n", sep = "")
  print(coef(x), ...)
  invisible(x)
}

print.fedspan_fit <- function(x, ...) {
  cat(x$kind, ": fed_table() lists and gives its tables\n", sep = "")
  invisible(x)
}

coefficient_table <- function(fit, level) {
  if (identical(level, 0.95)) fit$table else fed_table(fit, "coef", level = level)
}

# Python's scale for each `type`. The first is the default of R's own model of that kind.
prediction_scales <- function(fit) {
  if (fit$kind == "FederatedCox") {
    c(lp = "response", risk = "response", absolute = "absolute")
  } else if (fit$family %in% c("ordinal", "multinomial")) {
    c(class = "response", probs = "probs")
  } else {
    c(link = "link", response = "response")
  }
}
