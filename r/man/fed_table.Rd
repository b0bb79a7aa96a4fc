\name{fed_table}
\alias{fed_table}
\alias{fed_save}
\alias{fed_load}
\title{A Fit's Tables and Its Run Folder}
\description{
  \code{fed_table} gives any table of a fit as a data frame. \code{fed_save} writes a run folder,
  which \code{fed_load} and the \code{fedspan} command read. \code{saveRDS} keeps too little of a fit
  for predictions and tables.
}
\usage{
fed_table(fit, name = NULL, ...)
fed_save(fit, path, overwrite = FALSE)
fed_load(path)
}
\arguments{
  \item{fit}{A fit.}
  \item{name}{The table's name in the manual, less any \code{_table}: \code{"survival"},
    \code{"effect"} or \code{"variance"}. A descriptive table is \code{"table"}.}
  \item{...}{The table's arguments, such as \code{level}.}
  \item{path}{A run folder, or one analysis's folder within a study's.}
  \item{overwrite}{Whether to replace an earlier run.}
}
\value{
  \code{fed_table} gives a data frame, or without \code{name} the names of the tables.
  \code{fed_load} gives a fit.
}
