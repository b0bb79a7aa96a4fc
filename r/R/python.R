# Finding Python, and passing values to and from its module fedspan.cli.from_r.

state <- new.env()

bridge <- function() {
  if (is.null(state$bridge)) {
    start_python()
    if (!reticulate::py_module_available("fedspan")) {
      fail("the Python ", reticulate::py_config()$python, " does not have fedspan. ", CHOOSING)
    }
    theirs <- reticulate::import("fedspan")$`__version__`
    ours <- getNamespaceVersion("fedspan")[[1]]
    if (theirs != ours) {
      fail("this is fedspan ", ours, " for R, and Python has ", theirs, ": install the same")
    }
    state$bridge <- reticulate::import("fedspan.cli.from_r")
  }
  state$bridge
}

CHOOSING <- paste(
  "Install fedspan in a Python environment, restart R, and name that environment's python with",
  "Sys.setenv(RETICULATE_PYTHON = ...) before the first call."
)

# Start the Python that the user chose, or else the one on the path. With neither, reticulate would
# download one. It would also install the Python packages that other R packages ask for.
start_python <- function() {
  on_path <- Sys.which(c("python3", "python"))
  wanted <- c(
    RETICULATE_PYTHON_FALLBACK = c(unname(on_path[nzchar(on_path)]), "no python on the path")[1],
    RETICULATE_USE_MANAGED_VENV = "no",
    RETICULATE_MINICONDA_ENABLED = "FALSE",
    RETICULATE_AUTOCONFIGURE = "FALSE"
  )
  wanted <- wanted[!nzchar(Sys.getenv(names(wanted)))]
  if (length(wanted)) do.call(Sys.setenv, as.list(wanted))
  on.exit(Sys.unsetenv(as.character(names(wanted))))
  tryCatch(
    reticulate::py_config(),
    error = function(e) fail("Python could not be started: ", conditionMessage(e), "\n", CHOOSING)
  )
}

# Call a function of the Python module, and raise its warnings and its error as R's.
python <- function(action, ...) {
  arguments <- list(...)
  outcome <- bridge()$call(bridge()[[action]], arguments)
  for (text in outcome[["warnings"]]) warning(warningCondition(text, class = "fedspan_warning"))
  if (!is.null(outcome[["error"]])) fail(outcome[["error"]])
  outcome[["value"]]
}

fail <- function(...) stop(errorCondition(paste0(...), class = "fedspan_error"))

# Named arguments, as a dict even if there are none.
as_settings <- function(settings) {
  settings <- Filter(Negate(is.null), settings)
  if (sum(nzchar(names(settings))) < length(settings)) fail("give each setting by its name")
  if (anyDuplicated(names(settings))) fail("a setting is given twice")
  stats::setNames(lapply(settings, as_value), as.character(names(settings)))
}

# A formula goes as its text, and a named vector as a dict.
as_value <- function(value) {
  if (is.language(value)) value <- deparse1(value, collapse = "")
  if (is.factor(value)) value <- as.character(value)
  if (is.list(value) || !is.null(names(value))) {
    return(lapply(Filter(Negate(is.null), as.list(value)), as_value))
  }
  # reticulate would make TRUE of it.
  if (anyNA(value)) fail("a setting cannot be NA")
  if (is.character(value)) enc2utf8(as.vector(value)) else as.vector(value)
}

# A data frame's columns, without its row names and whatever a subclass adds.
plain_frame <- function(data) {
  if (!is.data.frame(data)) fail("the data must be a data frame, not ", class(data)[1])
  attributes(data) <- list(
    names = names(data), class = "data.frame", row.names = .set_row_names(nrow(data))
  )
  data
}

# As in R's own models, text is a factor even if it looks like numbers.
as_bytes <- function(data) {
  data <- plain_frame(data)
  is_text <- vapply(data, function(column) is.character(column) && !is.object(column), NA)
  data[is_text] <- lapply(data[is_text], factor)
  serialize(data, NULL)
}

from_columns <- function(columns) {
  list2DF(lapply(columns, function(column) {
    values <- if (length(column$values)) column$values else logical()
    replace(values, unlist(column$missing) + 1, NA)
  }))
}
