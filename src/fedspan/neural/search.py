"""The search for an optimiser and its rate, in short runs that are scored on validation rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.errors import NonFiniteError
from fedspan.core.federation import Federation
from fedspan.core.loop import Result, run
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Sum, summed
from fedspan.core.types import Array, Arrays
from fedspan.neural.algorithm import Training, validation_rows
from fedspan.neural.tuning import Tuning

#: Where the search starts, for each optimiser.
FIRST_RATES = {"sgd": 0.03, "adam": 0.003, "adamw": 0.003}
#: The optimisers and momenta that are tried if the user names none.
USUAL = (("sgd", 0.9), ("adam", 0.0))
#: The most rates that are tried for one optimiser, each this factor from the last.
MAX_TRIES, FACTOR = 7, 3
VALIDATION = 0.2
#: A validation loss within this share of the least counts as equal to it.
TOLERANCE = 0.01
_DIVERGED = "sites that diverged"


@dataclass(frozen=True)
class Trial(Training):
    """A method's rounds without the validation rows. Divergence is a result, and no error."""

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        answer = self._ask(federation, state)
        if answer.total[_DIVERGED]:
            return state | {"stable": np.array(0)}
        return self._aggregate(federation, state, answer)

    @site_step("Trial.train", sends={"*": Sum("a shared weight, row count or loss")})
    def train(self, cohort: Cohort, **message: Array) -> Reply:
        """The same as in training, at a rate that is being tried, and whether that diverged."""
        reply = super().train(cohort, **message)
        if all(map(_is_sane, [*reply.send.values(), *reply.keep.values()])):
            return replace(reply, send={**reply.send, _DIVERGED: 0})
        return Reply(send={**self._zero_sum(), _DIVERGED: len(cohort)})

    @site_step("Trial.validate", sends=summed("loss", "rows", _DIVERGED))
    def validate(self, cohort: Cohort, **shared: Array) -> Reply:
        """The loss on the rows that are set aside for validation, and their number."""
        used = validation_rows(cohort, VALIDATION)
        rows, scores = self._scores(cohort, shared, self._personalized(cohort, shared), used)
        loss = rows @ scores["loss"]
        is_sane = _is_sane(loss)
        return Reply(
            send={"loss": loss if is_sane else 0.0, "rows": rows.sum(), _DIVERGED: 1 - is_sane}
        )

    def _training_rows(self, cohort: Cohort) -> Array:
        return super()._training_rows(cohort) & ~validation_rows(cohort, VALIDATION)


def _is_sane(values: object) -> bool:
    """False for NaN, and for numbers so large that their sum over sites might overflow."""
    return bool(np.abs(np.asarray(values)).max(initial=0) < 1e18)


@dataclass(frozen=True)
class Search:
    """The coordinator's side.

    Args:
        optimizers: Each one that may be chosen, with its momentum.
        length: The fit's number of rounds, each counted by its factor on the rate.
    """

    optimizers: Sequence[tuple[str, float]]
    rounds: int
    length: float
    participation: float

    @property
    def try_rounds(self) -> int:
        return min(self.rounds, max(3, self.rounds // 20))

    @property
    def exchanges(self) -> int:
        """The most that `fastest` and then `tempered` can take."""
        tries = len(self.optimizers) * MAX_TRIES * (self.try_rounds + 1)
        return tries + 2 * math.ceil(self.length)

    def fastest(self, federation: Federation, trial: Trial) -> Tuning:
        """The optimiser and rate with the least validation loss after a few rounds."""
        tried = (self._climb(federation, trial, *optimizer) for optimizer in self.optimizers)
        loss, tuning = min(tried, key=lambda pair: pair[0])
        if loss == math.inf:
            raise NonFiniteError("training diverged at every rate that was tried")
        return tuning

    def tempered(self, federation: Federation, trial: Trial) -> Tuning:
        """The trial's rate, lowered so that the fit ends before it would overfit or diverge.

        A pilot run goes on until its validation loss has stopped falling. If a fifth of the fit's
        length was enough for that, the fit takes a fifth of the rate.
        """
        assert trial.tuning.lr is not None
        length, result, losses = math.ceil(self.length), None, {}
        for rounds in sorted({min(round(2 ** (k / 2)), length) for k in range(60)}):
            result, losses[rounds] = self._run(federation, trial, rounds, result)
            least = min(losses.values())
            enough = next(r for r in losses if losses[r] <= least + TOLERANCE * abs(least))
            if losses[rounds] == math.inf or rounds >= 2.5 * max(enough, self.try_rounds):
                break
        if trial.metric != "rmse" and losses[rounds] < math.inf:
            enough *= 2  # accuracy goes on rising after cross-entropy has turned
        return replace(trial.tuning, lr=float(f"{trial.tuning.lr * min(1, enough / length):.2g}"))

    def _climb(
        self, federation: Federation, trial: Trial, optimizer: str, momentum: float
    ) -> tuple[float, Tuning]:
        """Try rates up and down from the first, until the best lies between two worse ones."""

        def at(step: int) -> Tuning:
            lr = float(f"{FIRST_RATES[optimizer] * FACTOR**step:.2g}")
            return replace(trial.tuning, optimizer=optimizer, lr=lr, momentum=momentum)

        losses, step = {}, 0
        for _ in range(MAX_TRIES):
            _, losses[step] = self._run(
                federation, replace(trial, tuning=at(step)), self.try_rounds
            )
            best = min(sorted(losses), key=losses.__getitem__)
            step = best - 1 if best + 1 in losses or losses[best] == math.inf else best + 1
            if step in losses:
                break
        return losses[best], at(best)

    def _run(
        self, federation: Federation, trial: Trial, rounds: int, earlier: Result | None = None
    ) -> tuple[Result, float]:
        """Run up to this round, and return the validation loss; without such rows, training's."""
        result = run(
            trial,
            federation,
            rounds=rounds,
            participation=self.participation,
            tolerance=0,
            criterion="stable",
            label=f"Trying {trial.tuning.optimizer} at {trial.tuning.lr}",
            start=earlier.state if earlier else None,
            earlier=earlier.history if earlier else (),
            keep_private=earlier is not None,
        )
        if "stable" in result.state:
            return result, math.inf
        total = federation.sum(trial.validate, **trial.weights(result.state))
        if total[_DIVERGED]:
            return result, math.inf
        if not total["rows"]:
            losses = (line["train_loss"] for line in result.history[::-1] if "train_loss" in line)
            return result, next(losses, 0.0)
        return result, float(total["loss"] / total["rows"])
