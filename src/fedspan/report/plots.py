"""Drawing a plot in the project's style, without Matplotlib's global state."""

import io
import warnings
from collections.abc import Sequence

import matplotlib as mpl
from matplotlib import rcsetup
from matplotlib.figure import Figure
from matplotlib.text import Text

from fedspan.core.errors import FedspanWarning
from fedspan.report.blocks import PALETTE, Plot
from fedspan.report.fonts import families_for, missing_font_warning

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
                    pages.savefig(_drawn(plot, form))
        else:
            (plot,) = plots
            metadata = {"Software": CREATOR} if form == "png" else {"Date": None}
            _drawn(plot, form).savefig(image, format=form, dpi=dpi, metadata=metadata)
    return image.getvalue()


def _drawn(plot: Plot, form: str) -> Figure:
    figure = Figure(figsize=plot.size, layout="constrained")
    plot.draw(figure)
    labels = figure.findobj(Text)
    families, lacking = families_for("".join(label.get_text() for label in labels))
    for label in labels if families[1:] else ():
        label.set_fontfamily(families)
    # An SVG's text is drawn by whatever shows it.
    if lacking and form != "svg":
        warnings.warn(missing_font_warning(lacking), FedspanWarning, stacklevel=2)
    return figure
