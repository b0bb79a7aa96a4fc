test_that("with no Python, the error says what to do and nothing is installed", {
  skip_on_os("windows")
  dir.create(home <- tempfile())
  code <- 'Sys.unsetenv(c("RETICULATE_PYTHON", "VIRTUAL_ENV")); Sys.setenv(PATH = "")
    fedspan::fed_key("a")'
  said <- suppressWarnings(system2(
    file.path(R.home("bin"), "Rscript"), c("--vanilla", "-e", shQuote(gsub("\n", ";", code))),
    stdout = TRUE, stderr = TRUE, env = c("R_TESTS=", paste0("HOME=", home))
  ))
  expect_match(paste(said, collapse = " "), "no python on the path.*Sys.setenv\\(RETICULATE_PYTHON")
  expect_length(dir(home, all.files = TRUE, no.. = TRUE), 0)
})
