\name{fed_rehearse}
\alias{fed_rehearse}
\title{Rehearse a Plan}
\description{
  Runs a plan of analyses on data that you hold. Each site answers as a real one would, and refuses
  what a real one would.
}
\usage{
fed_rehearse(plan, data, out = NULL, ...)
}
\arguments{
  \item{plan}{A study file, or a list with the same keys. In a list, write one value as
    \code{list("age")} where the file has \code{["age"]}.}
  \item{data}{A named list with a data frame for each site, as \code{split} gives; or the sites'
    files; or one data frame, if the plan names a \code{site} column. Data frames are saved in R's
    temporary folder while the call lasts.}
  \item{out}{A folder for the report and the runs.}
  \item{...}{The options of Python's \code{Study.run}, such as \code{min_rows} or \code{overwrite}.}
}
\value{
  The fits, by the names of their analyses. An analysis that fails gives a warning, and its reason is
  in the attribute \code{failed}.
}
\examples{
\dontrun{
fits <- fed_rehearse("plan.toml", split(patients, patients$hospital), out = "results")
}
}
