"""Drawing a plot in the project's style, without Matplotlib's global state."""

import io
import warnings

import matplotlib as mpl
from cycler import cycler
from matplotlib.figure import Figure

from fedspan.report.blocks import PALETTE, Plot

_STYLE = {
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.use_mathtext": False,
    "grid.color": "#e8e8e8",
    "font.size": 10,
    "legend.frameon": False,
}


def render_png(plot: Plot) -> bytes:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=plot.size, layout="constrained")
        plot.draw(figure)
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=160, metadata={"Software": None})
    return image.getvalue()
