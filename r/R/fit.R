# Models from a formula and a data frame.

fed_glm <- function(formula, data, site = NULL, family = "gaussian", weights, subset, ...) {
  settings <- c(family_settings(family), list(...))
  fit_model("FederatedGLM", formula, data, site, settings, match.call(), parent.frame())
}

fed_coxph <- function(formula, data, site = NULL, weights, subset, ...) {
  fit_model("FederatedCox", formula, data, site, list(...), match.call(), parent.frame())
}

fed_mixed <- function(formula, data, site = NULL, family = "gaussian", weights, subset, ...) {
  settings <- family_settings(family)
  usual <- c(gaussian = "identity", binomial = "logit", poisson = "log")[settings$family]
  if (isTRUE(settings$link != usual)) fail("a mixed model takes only the link ", usual)
  settings <- c(settings["family"], list(...))
  fit_model("FederatedMixed", formula, data, site, settings, match.call(), parent.frame())
}

fed_save <- function(fit, path, overwrite = FALSE) {
  python("save", model = model_of(fit), path = as_path(path), overwrite = overwrite)
  invisible(path)
}

fed_load <- function(path) new_fit(python("load", path = as_path(path)))

fed_table <- function(fit, name = NULL, ...) {
  found <- python("table", model = model_of(fit), name = name, options = as_settings(list(...)))
  if (is.null(name)) as.character(found) else from_columns(found)
}

# As in glm(), the call's `weights` and `subset` are looked up among the data's columns first.
fit_model <- function(model, formula, data, site, settings, call, caller) {
  formula <- stats::as.formula(formula)
  data <- plain_frame(data)
  check_no_codes(formula, data)
  check_no_contrasts(formula, data)
  weights <- eval(call[["weights"]], data, caller)
  roles <- by_row(data, sites = site_column(data, site), sample_weight = weights)
  if (!is.null(rows <- eval(call[["subset"]], data, caller))) {
    if (is.logical(rows)) rows <- which(rep_len(rows, nrow(data)))
    data <- data[rows, , drop = FALSE]
    roles <- roles[rows, , drop = FALSE]
  }
  # The site is no term of `y ~ .`.
  if ("." %in% all.vars(formula)) data[setdiff(site, all.vars(formula))] <- NULL
  settings <- as_settings(c(list(formula = formula), settings))
  fit <- python(
    "fit",
    model = model, data = as_bytes(data), roles = as_bytes(roles), settings = settings
  )
  new_fit(fit, site)
}

# R's as.numeric() and `<` take a factor's codes, which differ between sites. fedspan's read its
# labels. `part` is a formula, or a list that may hold some.
check_no_codes <- function(part, data) {
  if (is.call(part) && deparse1(part[[1]]) %in% c("as.numeric", "<", "<=", ">", ">=")) {
    if (any(vapply(as.list(part)[-1], is_factor_in, NA, data))) {
      fail(deparse1(part), " is of a factor: make a column of the numbers that you mean")
    }
  }
  if (is.call(part) || is.list(part)) {
    lapply(Filter(is.recursive, as.list(part)), check_no_codes, data)
  }
}

is_factor_in <- function(part, data) {
  while (is.call(part) && deparse1(part[[1]]) %in% c("(", "I")) part <- part[[2]]
  is.name(part) && is.factor(data[[as.character(part)]])
}

check_no_contrasts <- function(formula, data) {
  used <- if ("." %in% all.vars(formula)) names(data) else all.vars(formula)
  for (name in intersect(used, names(data))) {
    if (!is.null(attr(data[[name]], "contrasts"))) {
      fail(name, " has contrasts of its own: fedspan compares each level with the first")
    }
  }
}

family_settings <- function(family) {
  if (is.function(family)) family <- family()
  if (!inherits(family, "family")) {
    return(list(family = family))
  }
  list(family = tolower(family$family), link = family$link)
}

site_column <- function(data, site) {
  if (is.null(site)) {
    return(NULL)
  }
  if (!is.character(site) || length(site) != 1 || !site %in% names(data)) {
    fail("`site` must be the name of one of the data's columns, in quotes")
  }
  data[[site]]
}

by_row <- function(data, ...) {
  columns <- Filter(Negate(is.null), list(...))
  if (any(lengths(columns) != nrow(data))) fail("`weights` must have a value for each row")
  list2DF(stats::setNames(columns, as.character(names(columns))), nrow(data))
}

new_fit <- function(fit, site = NULL) {
  if (is.null(fit$table)) {
    return(structure(fit, class = "fedspan_fit"))
  }
  fit$table <- from_columns(fit$table)
  fit$site <- site
  structure(fit, class = c("fedspan_regression", "fedspan_fit"))
}

model_of <- function(fit) {
  if (!inherits(fit, "fedspan_fit")) fail("this is not a model of fedspan's")
  bridge()
  if (reticulate::py_is_null_xptr(fit$model)) {
    fail("saveRDS() keeps only a model's coefficients: keep all of it with fed_save()")
  }
  fit$model
}

as_path <- function(path) if (!is.null(path)) enc2utf8(path.expand(path))
