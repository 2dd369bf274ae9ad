"""A picture of several methods' scores, with their uncertainty."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure

from bier_jax.files import PathLike, atomic
from bier_jax.report.style import BLUE, INK, RULE, plot_style

_TITLES = {"recall@1": "Recall@1 (%)", "map@r": "MAP@R (%)"}


@plot_style()
def plot_comparison(rows: Sequence[Mapping[str, Any]], out_png: PathLike) -> None:
    """Draws one dot and interval for each row and metric, the first row on top.

    A row has a `name` and, under `recall@1` and `map@r`, a `mean` and an `interval`: half its
    width, or None. Values are fractions.
    """
    names = [str(row["name"]) for row in rows]
    size = (5.2 + 0.075 * max(map(len, names)), 0.7 + 0.26 * len(rows))
    figure = Figure(figsize=size, layout="constrained")
    for axes, (metric, title) in zip(
        figure.subplots(1, 2, sharey=True), _TITLES.items(), strict=True
    ):
        means = [100 * row[metric]["mean"] for row in rows]
        intervals = [100 * (row[metric]["interval"] or 0) for row in rows]
        axes.errorbar(means, range(len(rows)), xerr=intervals, fmt="o", color=BLUE, markersize=5)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set_yticks(range(len(rows)), names, color=INK)
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.grid(axis="x", color=RULE)
    with atomic(out_png) as partial, partial.open("wb") as file:
        figure.savefig(file, format="png", dpi=110)
