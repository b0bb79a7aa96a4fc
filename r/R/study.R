# A plan's rehearsal, and the commands of a real study.

fed_rehearse <- function(plan, data, out = NULL, ...) {
  if (is.data.frame(data)) data <- list(all = data)
  for (own in Filter(is.data.frame, data)) check_no_codes(plan, own)
  folder <- tempfile()
  on.exit(unlink(folder, recursive = TRUE))
  sites <- if (is.null(names(data))) character(length(data)) else names(data)
  if (anyDuplicated(sites[nzchar(sites)])) fail("each site needs a name of its own")
  result <- python(
    "rehearse",
    plan = if (is.list(plan)) as_settings(plan) else as_path(plan),
    files = unname(Map(site_file, data, sites, folder)),
    options = as_settings(list(out = as_path(out), ...))
  )
  structure(lapply(result$fits, new_fit), failed = unlist(result$failed))
}

fed_key <- function(name, ...) fed_command("deploy", "key", name, ...)

fed_review <- function(name, data, invitation, ...) as_site("review", name, data, invitation, ...)

fed_join <- function(name, data, invitation, ...) as_site("join", name, data, invitation, ...)

fed_command <- function(...) {
  given <- Filter(Negate(is.null), list(...))
  flags <- if (is.null(names(given))) character(length(given)) else gsub("_", "-", names(given))
  arguments <- as.character(unlist(Map(as_arguments, flags, given)))
  invisible(python("command", arguments = as.list(arguments)))
}

as_arguments <- function(flag, value) {
  value <- as_value(if (is.language(value)) value else unname(value))
  if (is.logical(value) && nzchar(flag)) {
    return(if (value) paste0("--", flag))
  }
  text <- if (is.numeric(value)) sprintf("%.15g", value) else as.character(value)
  # As a shell would. A formula has its tilde alone.
  text <- ifelse(startsWith(text, "~/"), as_path(text), text)
  if (nzchar(flag)) paste0("--", flag, "=", text) else text
}

as_site <- function(command, name, data, invitation, ...) {
  folder <- tempfile()
  on.exit(unlink(folder, recursive = TRUE))
  fed_command("deploy", command, name, site_file(data, name, folder), invitation = invitation, ...)
}

# A site reads a file, so a data frame is saved as one for as long as the call lasts.
site_file <- function(data, name, folder) {
  if (is.character(data) && length(data) == 1) {
    return(as_path(data))
  }
  data <- plain_frame(data)
  if (!nzchar(name)) fail("name each site's data frame, as in list(north = ..., south = ...)")
  if (grepl("[/\\\\]", name)) fail("a site's name cannot hold a slash: ", name)
  dir.create(folder, showWarnings = FALSE, mode = "0700")
  path <- file.path(folder, paste0(name, ".rds"))
  saveRDS(data, path, compress = FALSE)
  as_path(path)
}
