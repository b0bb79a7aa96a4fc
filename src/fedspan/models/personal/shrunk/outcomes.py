"""The kinds of target: how scores, (rows, outputs), become predictions and losses."""

from dataclasses import dataclass

import numpy as np

from fedspan.core.types import Array


@dataclass(frozen=True)
class Outcome:
    """A number if `classes` is 0. Two classes share one score; more have one each."""

    classes: int = 0

    @property
    def outputs(self) -> int:
        return self.classes if self.classes > 2 else 1

    @property
    def free_spread(self) -> float:
        """A prior spread that leaves a site's intercept all but free."""
        return 2.5 if self.classes else 100.0

    def targets(self, y: Array) -> Array:
        """What `expected` estimates: the number, or class indicators."""
        if self.classes > 2:
            return np.asarray(y[:, None] == np.arange(self.classes), float)
        return np.asarray(y[:, None], float)

    def expected(self, scores: Array) -> Array:
        if not self.classes:
            return scores
        return np.asarray(np.exp(scores - self._log_normaliser(scores)))

    def most_likely(self, scores: Array) -> Array:
        return np.asarray(scores.argmax(axis=1) if self.classes > 2 else scores[:, 0] > 0, int)

    def losses(self, scores: Array, targets: Array) -> Array:
        """By row: half the squared error, or the negative log-likelihood."""
        if not self.classes:
            return np.asarray(0.5 * (scores - targets)[:, 0] ** 2)
        return np.asarray(self._log_normaliser(scores)[:, 0] - (scores * targets).sum(axis=1))

    def bend(self, expected: Array, change: Array) -> Array:
        """By row: a class loss's second derivative along a change of the scores."""
        return np.asarray((expected * change**2).sum(axis=1) - (expected * change).sum(axis=1) ** 2)

    def constant_scores(self, totals: Array, rows: Array) -> Array:
        """The scores that fit rows with these summed targets, kept finite for absent classes."""
        if not self.classes:
            return np.asarray(totals / np.maximum(rows, 1))
        logs = np.log(totals + 1 / self.classes)
        if self.classes == 2:
            return np.asarray(logs - np.log(rows - totals + 0.5))
        return np.asarray(logs - logs.mean(axis=-1, keepdims=True))

    def _log_normaliser(self, scores: Array) -> Array:
        if self.classes == 2:
            return np.asarray(np.maximum(scores, 0) + np.log1p(np.exp(-np.abs(scores))))
        top = scores.max(axis=1, keepdims=True)
        return np.asarray(top + np.log(np.exp(scores - top).sum(axis=1, keepdims=True)))
