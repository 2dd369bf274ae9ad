"""The report's charts, each an SVG image with a title and a note on how to read it."""

import dataclasses
import io
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bier_jax.metrics.diagnostics import correlation_matrix
from bier_jax.report.style import BLUE, GREEN, GREY, INK, MUTED, ORANGE, plot_style
from bier_jax.report.templates import data_uri
from bier_jax.runs.folder import Run

_MAX_CURVE_POINTS = 300
_MAX_CORRELATED_VALUES = 5_000_000
_MAX_LABELLED_BARS = 9


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    note: str
    image: str


@plot_style()
def training_charts(run: Run) -> list[Chart]:
    """One chart for each kind of figure that the run logged."""
    charts = [
        _curves(run, "Loss", "On training batches.", {"loss": "total", "metric_loss": "metric"}),
        _curves(
            run,
            "Validation",
            "On data held out from training. The dashed line marks the step chosen.",
            {"validation/recall@1": "Recall@1", "validation/map@r": "MAP@R"},
            percent=True,
        ),
        _curves(
            run,
            "Correlation between learners",
            "On the validation data. Lower means more diverse learners.",
            {"validation/learner_correlation": "mean absolute correlation"},
        ),
    ]
    return [chart for chart in charts if chart]


@plot_style()
def retrieval_charts(run: Run, positive: np.ndarray, negative: np.ndarray) -> list[Chart]:
    charts = [_recall_at_k(run.results), _score_histograms(positive, negative)]
    if len(run.group_sizes) > 1 and "learner_recall@1" in run.results:
        charts += [_learners(run.results), _accuracy_by_width(run.results, run.group_sizes)]
    return [*charts, _correlations(run)]


def _curves(
    run: Run, title: str, note: str, names: dict[str, str], percent: bool = False
) -> Chart | None:
    series = {key: [line for line in run.history if line.get(key) is not None] for key in names}
    if not any(series.values()):
        return None
    axes = _axes("step", percent)
    for (key, name), colour in zip(names.items(), (BLUE, ORANGE), strict=False):
        phases = itertools.groupby(series[key], lambda line: line.get("phase", "select"))
        for index, (_, lines) in enumerate(phases):
            steps, values = _averaged([(line["step"], line[key]) for line in lines]).T
            marker = "o" if len(steps) <= 20 else ""
            axes.plot(steps, values, color=colour, marker=marker, label=None if index else name)
    logged = itertools.chain(*series.values())
    if refit := [line["step"] for line in logged if line.get("phase") == "refit"]:
        axes.axvspan(min(refit), max(refit), color=GREY, alpha=0.2, linewidth=0, label="refit")
    if percent and run.results.get("best_step") is not None:
        axes.axvline(run.results["best_step"], color=MUTED, linestyle="--", linewidth=1)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    return _chart(axes, title, note)


def _averaged(points: Sequence[tuple[int, float]]) -> np.ndarray:
    """The means of neighbouring points, so that a long run draws as quickly as a short one."""
    parts = np.array_split(np.array(points), min(len(points), _MAX_CURVE_POINTS))
    return np.array([part.mean(axis=0) for part in parts])


def _recall_at_k(results: dict[str, Any]) -> Chart:
    axes = _axes("K", percent=True)
    axes.set_xscale("log")
    lines = (("trained", results, BLUE), ("untrained", results.get("untrained") or {}, GREY))
    for name, metrics, colour in lines:
        if by_k := _recalls(metrics):
            axes.plot(list(by_k), list(by_k.values()), "o-", color=colour, label=name)
    ks = list(_recalls(results))
    axes.set_xticks(ks, map(str, ks))
    axes.minorticks_off()
    return _chart(
        axes, "Recall@K", "The share of queries with a match among their first K results."
    )


def _recalls(metrics: dict[str, Any]) -> dict[int, float]:
    """Recall@K by ascending K."""
    suffixes = {key.removeprefix("recall@"): value for key, value in metrics.items()}
    return dict(sorted((int(k), value) for k, value in suffixes.items() if k.isdecimal()))


def _score_histograms(positive: np.ndarray, negative: np.ndarray) -> Chart:
    axes = _axes("cosine similarity", percent=True)
    both = np.concatenate([positive, negative]).astype(np.float64)
    # The margin gives a collapsed model, whose scores are all equal, a range to draw in.
    edges = np.linspace(both.min() - 0.001, both.max() + 0.001, 51)
    for name, scores, colour in (("same class", positive, GREEN), ("different", negative, ORANGE)):
        if len(scores):
            shares = np.histogram(scores, edges)[0] / len(scores)
            axes.stairs(shares, edges, fill=True, color=colour, alpha=0.6, lw=0, label=name)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6))
    return _chart(axes, "Scores of pairs", "Random test pairs. The less overlap, the better.")


def _learners(results: dict[str, Any]) -> Chart:
    axes = _axes("learner", percent=True)
    values = [*results["learner_recall@1"], results["recall@1"]]
    names = [*map(str, range(1, len(values))), "all"]
    bars = axes.bar(names, values, width=0.6, color=["#a9bff2"] * (len(values) - 1) + [BLUE])
    if len(values) <= _MAX_LABELLED_BARS:
        axes.bar_label(bars, [f"{100 * value:.1f}" for value in values], padding=2)
    axes.set_ylim(bottom=0)
    return _chart(axes, "Learners and ensemble", "Recall@1 of each learner alone, and of all.")


def _accuracy_by_width(results: dict[str, Any], group_sizes: list[int]) -> Chart:
    axes = _axes("dimensions kept", percent=True)
    widths = np.cumsum(group_sizes)
    axes.plot(widths, results["prefix_recall@1"], "o-", color=BLUE, label="Recall@1")
    axes.plot(widths, results["prefix_map@r"], "o-", color=ORANGE, label="MAP@R")
    axes.xaxis.set_major_locator(ticker.FixedLocator(widths.tolist(), nbins=6))
    return _chart(axes, "Accuracy against width", "The first learners alone give a shorter vector.")


def _correlations(run: Run) -> Chart:
    assert run.queries
    vectors = run.queries.vectors
    sample = vectors[:: math.ceil(vectors.size / _MAX_CORRELATED_VALUES)]
    strength = np.abs(correlation_matrix(sample))
    np.fill_diagonal(strength, 0)
    width = len(strength)

    axes = _axes("dimension")
    axes.set_position((0.1, 0.16, 0.7, 0.8))
    axes.grid(False)
    limit = max(float(np.quantile(strength, 0.99)), 0.01)
    image = axes.imshow(strength, cmap="Blues", vmin=0, vmax=limit, extent=(0, width, width, 0))
    edges = np.cumsum([0, *run.group_sizes])
    for start, stop in itertools.pairwise(edges):
        corners = ([start, stop, stop, start], [start, start, stop, stop])
        axes.fill(*corners, fill=False, edgecolor=INK, linewidth=0.9, clip_on=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(ticker.FixedLocator(edges.tolist(), nbins=5))
    scale = axes.figure.colorbar(image, cax=axes.inset_axes((1.06, 0, 0.05, 1)))
    scale.ax.spines[:].set_visible(False)
    note = "Absolute correlation, without the diagonal. Each square is one learner."
    return _chart(axes, "Correlation of dimensions", note)


def _axes(x_label: str, percent: bool = False) -> Axes:
    # Fixed margins: automatic layout draws every figure twice.
    axes = Figure(figsize=(3.7, 2.8)).add_axes((0.14, 0.16, 0.82, 0.72))
    axes.set_xlabel(x_label)
    axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    if percent:
        axes.yaxis.set_major_formatter(lambda value, _: f"{round(100 * value, 4):g}%")
    return axes


def _chart(axes: Axes, title: str, note: str) -> Chart:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower left", bbox_to_anchor=(-0.02, 1.02), ncols=3, borderaxespad=0)
    svg = io.BytesIO()
    axes.figure.canvas.print_figure(svg, format="svg", dpi=130, metadata={"Date": None})
    return Chart(title, note, data_uri("image/svg+xml", svg.getvalue()))
