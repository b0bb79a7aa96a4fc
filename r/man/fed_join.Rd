\name{fed_join}
\alias{fed_key}
\alias{fed_review}
\alias{fed_join}
\alias{fed_command}
\title{Take Part in a Study}
\description{
  A site makes its keys, reviews an invitation offline, and joins. \code{fed_command} runs any other
  \code{fedspan} command, such as the coordinator's.
}
\usage{
fed_key(name, ...)
fed_review(name, data, invitation, ...)
fed_join(name, data, invitation, ...)
fed_command(...)
}
\arguments{
  \item{name}{The site's name in the study.}
  \item{data}{The site's file, or a data frame, which is saved in R's temporary folder while the call
    lasts.}
  \item{invitation}{The coordinator's invitation file.}
  \item{...}{The command's words, and its flags by name: \code{min_rows = 20} is
    \code{--min-rows 20}, and \code{once = TRUE} is \code{--once}.}
}
\value{
  Invisibly, \code{TRUE} when the command has finished, or \code{FALSE} if with \code{once = TRUE} it
  awaits files. A review that finds a reason to refuse is an error.
}
\examples{
\dontrun{
fed_key("north")
fed_review("north", patients, "plan.invitation", out = "review.html")
fed_join("north", patients, "plan.invitation")
}
}
