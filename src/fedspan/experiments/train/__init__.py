"""Neural methods compared over seeds on one split of a data set: what `fedspan train` runs."""

from fedspan.experiments.train.description import Experiment
from fedspan.experiments.train.running import Trial, as_record, run_trials

__all__ = ["Experiment", "Trial", "as_record", "run_trials"]
