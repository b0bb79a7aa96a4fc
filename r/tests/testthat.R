library(testthat)
library(fedspan)

test_check("fedspan")
