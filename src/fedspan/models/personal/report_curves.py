"""The curves and interactions of a nonlinear personalised model."""

from typing import Any

import numpy as np

from fedspan.core.types import Array
from fedspan.data.schema import Column
from fedspan.models.personal.result import FittedPersonal, column_labels, numeric_features
from fedspan.report.blocks import Block, Plot, Section, Table, plot_label

MAX_CURVES, MAX_INTERACTIONS, MAX_LEVELS = 9, 8, 12
#: An effect under this share of the largest is not shown.
NEGLIGIBLE = 0.03


def strongest_effects(fitted: FittedPersonal, interactions: bool) -> list[tuple[list[int], float]]:
    """The columns of each curve or interaction, and its standard deviation over the rows."""
    if fitted.effects is None:
        return []
    columns, sizes = fitted.effects[:, :3].astype(int), fitted.effects[:, 3]
    wanted = ((columns[:, 1] > 0) == interactions) & (sizes > NEGLIGIBLE * sizes.max() + 1e-6)
    order = [effect for effect in np.argsort(-sizes) if wanted[effect]]
    scale = fitted.target.scale or 1.0
    return [(sorted(filter(None, columns[e].tolist())), float(scale * sizes[e])) for e in order]


def curve_sections(fitted: FittedPersonal, unit: str) -> list[Section]:
    if not fitted.nonlinear:
        return []
    labels = column_labels(fitted.encoder)[0]
    curves = strongest_effects(fitted, interactions=False)[:MAX_CURVES]
    across, down = min(3, len(curves)), -(-len(curves) // 3)

    def draw(figure: Any) -> None:
        panels = figure.subplots(down, across, squeeze=False, sharey=True).ravel()
        for axes, ((column,), _) in zip(panels, curves, strict=False):
            _draw_curve(axes, fitted, column)
            axes.set_xlabel(plot_label(labels[column]))
        for axes in panels[len(curves) :]:
            axes.remove()

    caption = (
        f"Each strong column's effect, in {unit}, averaged over the other columns. Bands and bars "
        "span one standard deviation between sites on either side."
    )
    if fitted.outcome.outputs > 1:
        caption = f"Each strong column's own effect on the score of each class, in {unit}."
    blocks: list[Block] = [Plot(caption, draw, (7.5, 0.3 + 2.1 * down))] if curves else []
    if products := strongest_effects(fitted, interactions=True)[:MAX_INTERACTIONS]:
        rows = [(" × ".join(labels[c] for c in columns), size) for columns, size in products]
        about = f"The strongest interactions, by their standard deviation over the rows in {unit}."
        blocks += [about, Table(("Interaction", "Size"), rows)]
    else:
        blocks.append("No interaction between columns is of any size.")
    return [Section("Curves and interactions", blocks)]


def _draw_curve(axes: Any, fitted: FittedPersonal, column: int) -> None:
    encoder = fitted.encoder
    places = np.flatnonzero(column_labels(encoder)[1] == column)
    is_number = places[0] in numeric_features(encoder)
    if is_number:
        values = _grid(fitted, places[0])[:, None]
        along = (values * encoder.scales[places] + encoder.centers[places])[:, 0]
        if _column_at(fitted, places[0]).dates:
            along = (along * 86_400).astype("datetime64[s]")
            axes.tick_params(axis="x", labelrotation=45)
    else:
        raw = np.eye(len(places))[:MAX_LEVELS] if len(places) > 1 else np.array([[0], [1]])
        values = (raw - encoder.centers[places]) / encoder.scales[places]
        along = np.arange(len(raw))
        names = _level_names(fitted, places)[: len(raw)]
        axes.set_xticks(along, names, rotation=45 if len(raw) > 3 else 0)
    effects, spreads = _effect(fitted, column, places, values)
    if effects.shape[1] > 1:
        axes.plot(along, effects, "-" if is_number else "o")
        return
    if is_number:
        axes.plot(along, effects)
        axes.fill_between(along, effects[:, 0] - spreads, effects[:, 0] + spreads, alpha=0.2)
    else:
        axes.errorbar(along, effects[:, 0], spreads, fmt="o")
        axes.margins(x=0.3)


def _column_at(fitted: FittedPersonal, place: int) -> Column:
    """The table's column that gives the feature at this place in X."""
    name = fitted.encoder.features[place].column
    return next(column for column in fitted.schema.columns if column.name == name)


def _level_names(fitted: FittedPersonal, places: Array) -> list[str]:
    if places[0] in fitted.encoder.optional_columns:
        return ["no", "yes"]
    levels = _column_at(fitted, places[0]).levels
    return [plot_label(level, 10) for level in levels or ("0", "1")]


def _grid(fitted: FittedPersonal, place: int) -> Array:
    """Standardised values over the range in which the column's curve can bend."""
    assert fitted.predictor.terms is not None and fitted.covered is not None
    ramps = fitted.predictor.terms.ramps
    low, high = fitted.covered[:, np.searchsorted(numeric_features(fitted.encoder), place)]
    if len(ends := ramps.ends(place)):
        low, high = ends.min(), ends.max()
    return np.linspace(low, high, 200)


def _effect(
    fitted: FittedPersonal, column: int, places: Array, values: Array
) -> tuple[Array, Array]:
    """The column's terms at these values: their sum, and its spread between sites."""
    predictor = fitted.predictor
    assert predictor.terms is not None
    X = np.zeros((len(values), len(fitted.encoder.features)))
    X[:, 0], X[:, places] = 1, values
    own = (predictor.terms.columns == column).any(axis=1)
    scores, Z = predictor.split(predictor.terms.averaged(column).matrix(X) * own)
    spreads = fitted.unit * np.linalg.norm(predictor.loadings(Z), axis=1)
    return scores * (fitted.target.scale or 1.0), spreads
