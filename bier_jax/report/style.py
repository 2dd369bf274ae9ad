"""The look that all plots share."""

from typing import Any

import matplotlib.style

INK, MUTED, RULE = "#1c2330", "#667085", "#e4e7ec"
BLUE, ORANGE, GREEN, GREY = "#2458d3", "#d9662b", "#16875d", "#98a2b3"

_SETTINGS: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": RULE,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.labelcolor": MUTED,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.color": RULE,
    "legend.columnspacing": 1.2,
    "legend.frameon": False,
    "legend.handlelength": 1.4,
    "lines.linewidth": 1.8,
    "lines.markersize": 4,
    "svg.fonttype": "none",
    "svg.hashsalt": "bier",
    "text.color": INK,
    "text.parse_math": False,
    "xtick.color": RULE,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "ytick.major.size": 0,
}


def plot_style() -> Any:
    """A decorator: our settings, whatever the user's own are, and theirs again afterwards."""
    return matplotlib.style.context(["default", _SETTINGS])
