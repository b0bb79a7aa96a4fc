sites <- split(patients, patients$region)
pooled <- coxph(Surv(time, died) ~ age + sex + strata(region), patients)

test_that("a rehearsal gives the pooled model and a descriptive table", {
  plan <- list(analysis = list(
    list(name = "patients", model = "FederatedSummary", data = list(features = list("age"))),
    list(name = "cox", model = "FederatedCox", settings = c(formula = Surv(time, died) ~ age + sex)),
    list(name = "wrong", model = "FederatedGLM", settings = list(formula = age ~ height))
  ))
  expect_warning(fits <- fed_rehearse(plan, sites, min_rows = 10), "'wrong' failed")
  expect_same_fit(fits$cox, pooled, 1e-4)
  expect_same(fed_table(fits$patients, "table")$mean[1], mean(patients$age))
  expect_named(attr(fits, "failed"), "wrong")
})

test_that("sites make keys, review and join from data frames", {
  names(sites) <- c("a", "b", "c")
  in_new_folder({
    writeLines(con = "plan.toml", c(
      'sites = ["a", "b", "c"]', 'folder = "exchange"', 'model = "FederatedCox"',
      'settings.formula = "Surv(time, died) ~ age + sex"'
    ))
    dir.create("keys")
    for (name in names(sites)) {
      fed_key(name)
      file.copy(file.path(name, paste0(name, ".pub")), "keys")
    }
    fed_command("deploy", "invite", "plan.toml")
    expect_true(fed_review("a", sites$a, "plan.invitation", out = "review.html"))
    expect_true(file.exists("review.html"))
    expect_error(fed_review("d", sites$a, "plan.invitation"), "not 'd'", class = "fedspan_error")
    expect_error(fed_key("a", fodler = "b"), "--fodler", class = "fedspan_error")

    for (hand_over in 1:12) {
      finished <- fed_command("deploy", "run", "plan.toml", out = "run", once = TRUE)
      joined <- Map(fed_join, names(sites), sites, "plan.invitation", once = TRUE)
      expect_equal(all(unlist(joined)), finished)
      if (finished) break
    }
    expect_same_fit(fed_load("run"), pooled, 1e-4)
    expect_equal(coef(fed_load("b/run")), coef(fed_load("run")))
  })
})
