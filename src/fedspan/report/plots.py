"""Drawing a plot in the project's style, without Matplotlib's global state."""

import io
import warnings
from collections.abc import Sequence

import matplotlib as mpl
from matplotlib import rcsetup
from matplotlib.figure import Figure

from fedspan.report.blocks import PALETTE, Plot

CREATOR = "written by fedspan"
_STYLE = {
    "axes.prop_cycle": rcsetup.cycler(color=PALETTE),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.use_mathtext": False,
    "grid.color": "#e8e8e8",
    "font.size": 10,
    "legend.frameon": False,
    # Text stays text that an editor can change, in the fonts that journals accept.
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "fedspan",
}


def render(plots: Sequence[Plot], form: str, dpi: int = 160) -> bytes:
    """One plot as "png" or "svg", or several as the pages of a "pdf". No date is written."""
    image = io.BytesIO()
    with mpl.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        if form == "pdf":
            from matplotlib.backends.backend_pdf import PdfPages

            with PdfPages(image, metadata={"Creator": CREATOR, "CreationDate": None}) as pages:
                for plot in plots:
                    pages.savefig(_drawn(plot))
        else:
            (plot,) = plots
            metadata = {"Software": CREATOR} if form == "png" else {"Date": None}
            _drawn(plot).savefig(image, format=form, dpi=dpi, metadata=metadata)
    return image.getvalue()


def _drawn(plot: Plot) -> Figure:
    figure = Figure(figsize=plot.size, layout="constrained")
    plot.draw(figure)
    return figure
