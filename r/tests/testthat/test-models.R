test_that("a logistic model is glm's, with its factors' order and missing values", {
  formula <- died ~ age + sex + ecog + lost
  ours <- fed_glm(formula, patients, "inst", binomial)
  theirs <- glm(formula, binomial, patients, control = exactly)
  expect_named(coef(ours), c("intercept", "age", "sex=female", "ecog=0", "ecog=1", "lost=TRUE"))
  expect_same_fit(ours, theirs)
  expect_same(confint(ours, level = 0.9), confint.default(theirs, level = 0.9))
  expect_equal(dimnames(confint(ours, "age")), dimnames(confint.default(theirs, "age")))
  expect_same(coef(summary(ours)), coef(summary(theirs)), 1e-5)
  expect_equal(c(nobs(ours), AIC(ours), BIC(ours)), c(nobs(theirs), AIC(theirs), BIC(theirs)))
  expect_output(print(summary(ours)), "Reference levels: sex=male")

  rows <- patients[1:5, ]
  expect_warning(link <- predict(ours, rows), "1 of 5 rows", class = "fedspan_warning")
  expect_equal(link, predict(theirs, rows), tolerance = 1e-6)
  expect_same(predict(ours, rows[2, ], "response"), predict(theirs, rows[2, ], "response"))

  tidied <- tidy(ours, conf.int = TRUE, exponentiate = TRUE)
  expect_identical(class(tidied), "data.frame")
  expect_same(tidied$conf.low, exp(confint.default(theirs)[, 1]))
})

test_that("a factor's second level is the event", {
  patients$alive <- factor(patients$died, c(TRUE, FALSE), c("yes", "no"))
  expect_same_fit(
    fed_glm(alive ~ age, patients, "inst", binomial("probit")),
    glm(alive ~ age, binomial("probit"), patients, control = exactly)
  )
})

test_that("weights, subsets, offsets, dates, text and the dot mean what they do in R", {
  least <- 50
  expect_same_fit(
    fed_glm(age ~ sex + entered, patients, "inst", weights = time, subset = ph.karno > least),
    lm(age ~ sex + entered, patients, weights = time, subset = ph.karno > least)
  )
  patients$code <- as.character(10 * (patients$inst %% 3))
  formula <- I(status - 1) ~ code + offset(log(time))
  expect_same_fit(
    fed_glm(formula, patients, "inst", poisson), glm(formula, poisson, patients, control = exactly)
  )
  expect_same_fit(fed_glm(age ~ ., patients[c("age", "sex", "inst")], "inst"), lm(age ~ sex, patients))
})

test_that("a collinear term is NA, as in lm", {
  formula <- time ~ age + I(2 * age)
  expect_warning(ours <- fed_glm(formula, patients, "inst"), "collinear", class = "fedspan_warning")
  expect_same_fit(ours, lm(formula, patients))
})

test_that("a Cox model is coxph's with a stratum for each site", {
  ours <- fed_coxph(Surv(left - entered, died) ~ age + sex, patients, "inst")
  theirs <- coxph(Surv(time, died) ~ age + sex + strata(inst), patients)
  expect_same_fit(ours, theirs)
  expect_same(diff(predict(ours, patients)), diff(predict(theirs, patients, reference = "sample")))
  expect_same(log(predict(ours, patients, "risk")), predict(ours, patients))

  smaller <- fed_coxph(Surv(left - entered, died) ~ age, patients, "inst")
  test <- anova(update(theirs, ~ . - sex), theirs)
  expect_same(unlist(anova(smaller, ours)), unlist(test[2, -1]))
})

test_that("risks and medians are survfit's", {
  ours <- fed_coxph(Surv(time, died) ~ sex, patients, horizon = 365, curves = "sex")
  curve <- survfit(coxph(Surv(time, died) ~ sex, patients), patients[6:7, ])
  risks <- predict(ours, patients[6:7, ], "absolute")
  expect_equal(risks$row, c("6", "7"))
  expect_same(risks$risk, 1 - summary(curve, times = 365)$surv)
  medians <- summary(survfit(Surv(time, died) ~ sex, patients))$table[, "median"]
  expect_equal(fed_table(ours, "median")[1:2], data.frame(group = levels(patients$sex), median = unname(medians)))
  expect_true("survival" %in% fed_table(ours))
})

test_that("mixed models are lme4's", {
  sleep <- lme4::sleepstudy
  ours <- fed_mixed(Reaction ~ Days + (1 | Subject), sleep)
  theirs <- lme4::lmer(Reaction ~ Days + (1 | Subject), sleep)
  expect_same(coef(ours), lme4::fixef(theirs))
  expect_same(vcov(ours), vcov(theirs), 1e-5)
  expect_same(fed_table(ours, "variance")$variance, as.data.frame(lme4::VarCorr(theirs))$vcov, 1e-5)
  expect_equal(predict(ours, sleep), predict(theirs, sleep), tolerance = 1e-5)

  herds <- lme4::cbpp
  formula <- I(incidence / size) ~ period + (1 | herd)
  ours <- fed_mixed(formula, herds, family = binomial, weights = size, laplace = TRUE)
  theirs <- lme4::glmer(formula, herds, binomial, weights = size)
  expect_same(predict(ours, herds), predict(theirs, herds), 1e-3)
})

test_that("an ordinal model is polr's", {
  homes <- MASS::housing
  ours <- fed_glm(Sat ~ Infl, homes, "Type", "ordinal", weights = Freq)
  theirs <- MASS::polr(Sat ~ Infl, homes, weights = Freq, control = list(reltol = 1e-14))
  expect_equal(predict(ours, homes, "probs"), predict(theirs, homes, "probs"), tolerance = 1e-5)
  expect_equal(unname(predict(ours, homes)), predict(theirs, homes))
})

test_that("5 is a whole number", {
  imputed <- function(times) fed_glm(age ~ meal.cal, patients, "region", impute = times)
  expect_identical(coef(fit <- imputed(5)), coef(imputed(5L)))
  expect_equal(nobs(fit), nrow(patients))
  expect_error(imputed(2.5), "impute must be a whole number", class = "fedspan_error")
})

test_that("what R would read otherwise is refused, or gets a warning", {
  refused <- function(code, text) expect_error(code, text, class = "fedspan_error")
  patients$notes <- as.list(patients$age)
  refused(fed_glm(age ~ sexx, patients), "did you mean 'sex'")
  refused(fed_glm(age ~ notes, patients), "'notes' of the data is a list")
  refused(fed_glm(age ~ sex + as.numeric(ecog), patients), "is of a factor")
  refused(fed_glm(age ~ sex, patients, "hospital"), "`site` must be")
  refused(fed_glm(age ~ sex, patients, imput = 5), "did you mean 'impute'")
  refused(fed_glm(age ~ sex, patients, site_effects = NA), "cannot be NA")
  refused(fed_glm(age ~ sex, patients, family = Gamma), "not 'inverse'")
  refused(fed_mixed(died ~ age, patients, "inst", binomial("probit")), "only the link logit")
  refused(predict(fed_glm(age ~ sex, patients), patients, se.fit = TRUE), "takes only")
  patients$region[1:20] <- "NA"
  expect_warning(fed_glm(age ~ region, patients), "'NA' counts as missing")
})

test_that("fed_save keeps a model, and saveRDS its coefficients", {
  fit <- fed_glm(age ~ sex, patients, "inst")
  loaded <- fed_load(fed_save(fit, tempfile()))
  expect_equal(predict(loaded, patients), predict(fit, patients))
  restored <- unserialize(serialize(fit, NULL))
  expect_equal(tidy(restored), tidy(fit))
  expect_error(predict(restored, patients), "fed_save", class = "fedspan_error")
})

test_that("AIC and BIC can be compared with those of R's own models", {
  expect_same_criteria <- function(ours, theirs) {
    expect_same(c(AIC(ours), BIC(ours), nobs(ours)), c(AIC(theirs), BIC(theirs), nobs(theirs)))
  }
  expect_same_criteria(fed_glm(age ~ sex, patients, "inst"), lm(age ~ sex, patients))
  expect_same_criteria(
    fed_coxph(Surv(time, died) ~ age, patients, "inst"),
    coxph(Surv(time, died) ~ age + strata(inst), patients)
  )
})

test_that("a factor's codes and contrasts are never taken for something else", {
  patients$ecog <- as.ordered(patients$ecog)
  expect_error(fed_glm(age ~ I(ecog > 0), patients), "is of a factor")
  expect_error(fed_glm(age ~ as.numeric((ecog)), patients), "is of a factor")
  plan <- list(model = "FederatedGLM", settings = list(formula = age ~ as.numeric(ecog)))
  expect_error(fed_rehearse(plan, split(patients, patients$region)), "is of a factor")
  contrasts(patients$sex) <- contr.sum(2)
  expect_error(fed_glm(age ~ sex, patients), "has contrasts of its own")
})
