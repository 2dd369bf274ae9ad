"""The report of a run: one self-contained HTML page."""

import dataclasses
import json
import logging
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from bier_jax.errors import UserError
from bier_jax.files import PathLike
from bier_jax.metrics.task import make_task
from bier_jax.report import plots
from bier_jax.report.examples import NEIGHBOURS, Example, choose_examples, sample_pair_scores
from bier_jax.report.run import Run, read_run
from bier_jax.report.templates import write_page
from bier_jax.report.thumbnails import row_thumbnails, run_records

log = logging.getLogger(__name__)

_HEADLINES = {"recall@1": "Recall@1", "map@r": "MAP@R", "r_precision": "R-precision", "map": "mAP"}
_MAX_LISTED = 20


@dataclasses.dataclass(frozen=True)
class Photo:
    path: str
    label: str
    picture: str | None


def write_report(run_folder: PathLike) -> epath.Path:
    """Writes `report.html` into the folder of a finished run, and returns its path."""
    run = read_run(run_folder)
    gallery = (run.gallery.vectors, run.gallery.labels) if run.gallery else ()
    task = make_task(run.queries.vectors, run.queries.labels, *gallery)
    examples = choose_examples(task)
    query_photos, gallery_photos, picture_problem = _photos(run, examples.typical + examples.worst)
    speeds = [line["images_per_second"] for line in run.history if line.get("images_per_second")]
    return write_page(
        run.folder / "report.html",
        "report.html",
        run=run,
        name=run.folder.name or "Run",
        headlines=_HEADLINES,
        queries=np.count_nonzero(task.matches),
        gallery_size=len(task.gallery),
        classes=len(np.unique(task.gallery_classes)),
        images_per_second=round(statistics.median(speeds)) if speeds else None,
        retrieval_charts=plots.retrieval_charts(run, *sample_pair_scores(task)),
        training_charts=plots.training_charts(run),
        examples=examples,
        shown_neighbours=NEIGHBOURS,
        query_photos=query_photos,
        gallery_photos=gallery_photos,
        picture_problem=picture_problem,
        details={
            "All results": list(_flat({k: v for k, v in run.results.items() if k != "data"})),
            "Data": list(_flat(run.results.get("data", {}))),
            "Config": list(_flat(run.config)),
            "Versions": list(_flat(run.versions)),
        },
    )


def _photos(
    run: Run, examples: Sequence[Example]
) -> tuple[dict[int, Photo], dict[int, Photo], str | None]:
    """The examples' queries and neighbours by row, and why any of them has no picture."""
    parts = [run.queries, run.gallery] if run.gallery else [run.queries]
    paths = np.concatenate([np.asarray(part.paths) for part in parts])
    labels = np.concatenate([np.asarray(part.labels) for part in parts])
    gallery_start = len(paths) - len(parts[-1].vectors)
    queries = {example.row for example in examples}
    neighbours = {result.row for example in examples for result in example.neighbours}
    rows = queries | {gallery_start + row for row in neighbours}
    try:
        records = run_records(run.config["data"], paths, labels)
        pictures = row_thumbnails(records, paths, labels, rows)
        gone = len(pictures) < len(rows)
        problem = "Some files have been moved or changed since the run." if gone else None
    except (UserError, OSError) as error:
        pictures, problem = {}, str(error)
    if problem:
        log.warning("The report shows names in place of pictures. %s", problem)

    def photo(row: int) -> Photo:
        return Photo(str(paths[row]), str(labels[row]), pictures.get(row))

    return (
        {row: photo(row) for row in queries},
        {row: photo(gallery_start + row) for row in neighbours},
        problem,
    )


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _text(value)


def _text(value: Any) -> str:
    if isinstance(value, list):
        rest = [f"and {len(value) - _MAX_LISTED:,} more"] if len(value) > _MAX_LISTED else []
        return f"[{', '.join([*map(_text, value[:_MAX_LISTED]), *rest])}]"
    if isinstance(value, float):
        return f"{value:.5g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
