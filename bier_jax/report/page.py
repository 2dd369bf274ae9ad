"""The report of a run: one self-contained HTML page."""

import dataclasses
import json
import logging
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from etils import epath

from bier_jax.audit.findings import photos_of
from bier_jax.config import reads_vectors
from bier_jax.errors import UserError
from bier_jax.files import PathLike
from bier_jax.metrics.embeddings import Embeddings
from bier_jax.metrics.task import make_task
from bier_jax.privacy import image_name, shareable
from bier_jax.report import plots
from bier_jax.report.examples import NEIGHBOURS, choose_examples, sample_pair_scores
from bier_jax.report.templates import write_page
from bier_jax.report.thumbnails import data_folder, run_thumbnails
from bier_jax.runs.folder import Run, RunFolder

log = logging.getLogger(__name__)

_HEADLINES = {"recall@1": "Recall@1", "map@r": "MAP@R", "r_precision": "R-precision", "map": "mAP"}
_MAX_LISTED = 20
_MOST_FINDINGS = {"confusions": 6, "duplicates": 18, "mislabelled": 12}


@dataclasses.dataclass(frozen=True)
class Photo:
    path: str
    label: str
    picture: str | None


def write_report(run_folder: PathLike) -> epath.Path:
    """Writes `report.html` into the folder of a finished run, and returns its path."""
    return write_run_page(RunFolder(run_folder).finished())


def write_run_page(run: Run) -> epath.Path:
    """A run without a test, or without an audit, gets the rest of the page."""
    data = run.config["data"]
    test, test_problem = _test(run) if run.queries else (None, None)
    audit, audit_problem = _audit(data, run.findings) if run.findings else (None, None)
    if problem := test_problem or audit_problem:
        log.warning("The report shows names in place of pictures. %s", problem)
    config, results, problem = shareable([run.config, run.results, problem], data_folder(data))
    run = dataclasses.replace(run, config=config, results=results)
    speeds = [line["images_per_second"] for line in run.history if line.get("images_per_second")]
    figures = {key: value for key, value in results.items() if key not in ("data", "verdict")}
    return write_page(
        run.folder / "report.html",
        "report.html",
        run=run,
        name=run.folder.name or "Run",
        given_vectors=reads_vectors(data["root"]),
        headlines=_HEADLINES,
        test=test,
        audit=audit,
        images_per_second=round(statistics.median(speeds)) if speeds else None,
        training_charts=plots.training_charts(run),
        picture_problem=problem,
        details={
            "All results": list(_flat(figures)),
            "Data": list(_flat(run.results.get("data", {}))),
            "Config": list(_flat(run.config)),
            "Versions": list(_flat(run.versions)),
        },
    )


def _test(run: Run) -> tuple[dict[str, Any], str | None]:
    """What the page shows of the test, and why any picture is missing."""
    assert run.queries
    task = make_task(run.queries, run.gallery)
    examples = choose_examples(task)
    data, shown = run.config["data"], examples.typical + examples.worst
    neighbours = {result.row for example in shown for result in example.neighbours}
    query_photos, query_problem = _photos(data, run.queries, {example.row for example in shown})
    gallery_photos, gallery_problem = _photos(data, run.gallery or run.queries, neighbours)
    values = {
        "queries": np.count_nonzero(task.matches),
        "gallery_size": len(task.gallery),
        "classes": len(np.unique(task.gallery_classes)),
        "charts": plots.retrieval_charts(run, *sample_pair_scores(task)),
        "examples": examples,
        "shown_neighbours": NEIGHBOURS,
        "query_photos": query_photos,
        "gallery_photos": gallery_photos,
    }
    return values, query_problem or gallery_problem


def _audit(
    data: Mapping[str, Any], findings: Mapping[str, Any]
) -> tuple[dict[str, Any], str | None]:
    """The first of each kind of finding with its photos, and why any picture is missing."""
    shown = {kind: findings[kind][:most] for kind, most in _MOST_FINDINGS.items()}
    entries = [entry for entries in shown.values() for entry in entries]
    numbers = sorted({number for entry in entries for number in photos_of(entry)})
    listed = [findings["photos"][number] for number in numbers]
    found = Embeddings(
        np.empty((len(listed), 0)),
        labels=np.array([photo["label"] for photo in listed]),
        paths=np.array([photo["path"] for photo in listed]),
        boxes=np.array([photo["box"] or [np.nan] * 4 for photo in listed], np.float32),
    )
    photos, problem = _photos(data, found, set(range(len(listed)))) if listed else ({}, None)
    by_number = {number: photos[row] for row, number in enumerate(numbers)}
    return {"findings": findings, "shown": shown, "photos": by_number}, problem


def _photos(
    data: Mapping[str, Any], found: Embeddings, rows: set[int]
) -> tuple[dict[int, Photo], str | None]:
    """These rows' photos, and why any of them has no picture."""
    try:
        pictures = run_thumbnails(data, found, rows)
        # Given vectors need not come with pictures.
        gone = len(pictures) < len(rows) and (pictures or not reads_vectors(data["root"]))
        problem = "Some files have been moved or changed since the run." if gone else None
    except (UserError, OSError) as error:
        pictures, problem = {}, str(error)

    def photo(row: int) -> Photo:
        root, label = data_folder(data), str(np.asarray(found.labels)[row])
        name = f"row {row}" if found.paths is None else image_name(str(found.paths[row]), root)
        return Photo(name, image_name(label, root), pictures.get(row))

    return {row: photo(row) for row in rows}, problem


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
