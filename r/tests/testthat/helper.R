library(survival)

# Levels in an order that no sorting gives, and missing values of each type.
patients <- within(lung[!is.na(lung$inst), ], {
  sex <- factor(sex, 1:2, c("male", "female"))
  ecog <- factor(pmin(ph.ecog, 2), c(2, 0, 1))
  lost <- wt.loss > 5
  died <- status == 2
  entered <- as.Date("2020-01-01") + 3 * seq_along(time)
  left <- entered + time
  region <- c("north", "Z\u00fcrich", "south")[inst %% 3 + 1]
})

exactly <- glm.control(epsilon = 1e-12)

expect_same <- function(ours, theirs, tolerance = 1e-6) {
  expect_equal(as.vector(ours), as.vector(as.matrix(theirs)), tolerance = tolerance)
}

expect_same_fit <- function(ours, theirs, tolerance = 1e-6) {
  expect_same(coef(ours), coef(theirs), tolerance)
  expect_same(vcov(ours), vcov(theirs), tolerance)
}

in_new_folder <- function(code) {
  dir.create(folder <- tempfile())
  before <- setwd(folder)
  on.exit(setwd(before))
  code
}
