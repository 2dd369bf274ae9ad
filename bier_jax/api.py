"""The public functions. Each imports only what it needs, since start-up time counts."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from bier_jax.errors import UserError
from bier_jax.files import PathLike

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from bier_jax.embedder import Embedder
    from bier_jax.gallery.model_choice import ModelChoice
    from bier_jax.gallery.snapshot import Gallery
    from bier_jax.metrics.embeddings import Embeddings

    AnyModel = Embedder | ModelChoice | PathLike | None


def load(model: PathLike, *, learners: int | None = None, precision: str = "auto") -> "Embedder":
    """Opens a run folder, a `model/` folder or a pretrained backbone by name.

    Args:
        model: the folder or name.
        learners: keeps only the first learners, for shorter vectors.
        precision: "float32", "bfloat16", or "auto": bfloat16 on an accelerator that has it.
    """
    from bier_jax.embedder import Embedder

    return Embedder(model, learners=learners, precision=precision)


def train(config: "ConfigDict | PathLike", workdir: PathLike) -> dict[str, Any]:
    """Trains a config, or a config file's, in `workdir` and returns the results.

    Called again with the same `workdir`, it continues.
    """
    import jax

    from bier_jax import mesh
    from bier_jax.config import validated
    from bier_jax.config_file import load_config
    from bier_jax.runs import pipeline
    from bier_jax.runs.folder import RunFolder

    settings = load_config(os.fspath(config)) if isinstance(config, str | os.PathLike) else config
    folder = RunFolder(workdir)
    mesh.prepare_process()
    results = pipeline.train(validated(settings), folder)
    if jax.process_index() == 0 and not folder.report.exists():
        report(folder.path)
    return results


def compare(
    config: "ConfigDict", variants: Mapping[str, dict[str, Any]], workdir: PathLike, **options: Any
) -> list[dict[str, Any]]:
    """Runs a comparison, and writes `comparison.json` and `comparison.png` in `workdir`."""
    from bier_jax.report.comparison import plot_comparison
    from bier_jax.runs import compare
    from bier_jax.runs.folder import RunFolder

    folder = RunFolder(workdir).path
    rows = compare.compare(config, variants, folder, **options)
    plot_comparison(rows, folder / "comparison.png")
    return rows


def prepare(config: "ConfigDict", out: PathLike) -> None:
    """Writes the config's data as a TFDS data set or, to an `.npz`, as its backbone's features."""
    from bier_jax.config import reads_vectors, validated
    from bier_jax.data import prepare
    from bier_jax.outputs import check_output
    from bier_jax.runs.inputs import DataSource

    if reads_vectors(config.data.root):
        raise UserError(f"{config.data.root} holds vectors, which need no preparing.")
    if not reads_vectors(os.fspath(out)):
        prepare.prepare(DataSource.of(config.data).read(), out)
        return
    from bier_jax.runs.features import write_features

    check_output(out, "embeddings")
    write_features(validated(config), out)


def report(run: PathLike) -> str:
    """Writes a run's `report.html`, and returns its path."""
    from bier_jax.report.page import write_report

    return str(write_report(run))


def embed(embedder: "Embedder", paths: Sequence[str], out: PathLike) -> dict[str, Any]:
    """Writes the vectors of files, folders or manifests to `out`, and returns a summary."""
    from bier_jax.data.vectors import Vectors
    from bier_jax.gallery.progress import embed_resumably, progress_file
    from bier_jax.metrics.embeddings import save_embeddings
    from bier_jax.outputs import check_output
    from bier_jax.runs.inputs import list_inputs

    check_output(out, "embeddings")
    records, progress = list_inputs(paths), progress_file(embedder, out)
    if os.path.realpath(out) in map(os.path.realpath, paths[:1]):
        raise UserError(f"{out} is the input, which would be lost. Give another --out.")
    # A head alone is too quick to need resuming, and embedding must work with no cache at all.
    if isinstance(records.archive, Vectors) or not progress.parent.is_dir():
        found, broken = embedder.embed_records(records)
    else:
        found, broken = embed_resumably(embedder, records, progress)
    save_embeddings(out, found)
    if progress.exists():
        progress.unlink()
    return {"images": len(found.vectors), "width": embedder.width, "broken": len(broken)}


def index(
    paths: Sequence[PathLike] | PathLike, gallery: PathLike, model: "AnyModel" = None
) -> dict[str, int]:
    """Makes or updates a `.db` gallery of the images in files, folders and manifests.

    Args:
        paths: what is gone from these is dropped, and the rest of the gallery stays.
        gallery: the file.
        model: what `load` takes or returns. A gallery remembers it, so only a new one needs it.

    Returns:
        How many images were `added`, `changed`, `removed`, `unchanged` and `broken`.
    """
    from bier_jax.gallery.update import update

    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    return update(gallery, [os.fspath(path) for path in listed], _choice(model))


def open_gallery(gallery: PathLike, model: "AnyModel" = None) -> "Gallery":
    """Reads a gallery, to search it and to identify by it. An `.npz` needs its `model`."""
    from bier_jax.gallery.snapshot import Gallery

    return Gallery(gallery, _choice(model))


def serve(
    gallery: PathLike,
    model: "AnyModel" = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    on_ready: Callable[[str], None] = print,
) -> None:
    """Serves a gallery's page and HTTP interface, and returns when it is interrupted.

    Args:
        gallery: the file, with its `model` as for `open_gallery`.
        host: the address to listen on. Any but loopback needs a token.
        port: 0 is any free one.
        token: what clients must give. By default it is the variable `BIER_TOKEN`, if that is set.
        on_ready: gets the page's URL once the server can answer.
    """
    from bier_jax.server import running

    running.serve(
        lambda: open_gallery(gallery, model), host=host, port=port, token=token, on_ready=on_ready
    )


def _choice(model: "AnyModel") -> "ModelChoice":
    from bier_jax.gallery.model_choice import ModelChoice

    if model is None or isinstance(model, str | os.PathLike):
        source = None if model is None else os.fspath(model)
        return ModelChoice(lambda source, learners: load(source, learners=learners), source)
    return model if isinstance(model, ModelChoice) else ModelChoice.of(model)


def answer(
    embedder: "Embedder",
    images: Sequence[str],
    ask: Callable[[Any], list[dict[str, Any]]],
    *,
    page: str | None,
    reranked: bool = False,
) -> list[dict[str, Any]]:
    """What `ask` says of the vector of each image in these paths, with the image as `query`."""
    import numpy as np

    from bier_jax.outputs import check_output
    from bier_jax.runs.inputs import list_inputs

    if page:
        check_output(page, "search page")
    ask(np.empty((0, embedder.width)))  # A mistaken option need not wait for the images.
    queries, _ = embedder.embed_records(list_inputs(images))
    assert queries.paths is not None
    results = []
    for row, found in enumerate(ask(queries.vectors)):
        box = queries.box(row)
        results.append({"query": str(queries.paths[row])} | ({"box": box} if box else {}) | found)
    if page:
        from bier_jax.report.search_page import write_search_page

        write_search_page(page, results, reranked=reranked)
    return results


def evaluate_embeddings(
    embeddings: PathLike, gallery: PathLike | None, *, learners: int | None, **options: Any
) -> dict[str, Any]:
    """Scores stored vectors; `options` are those of `retrieval_metrics`."""
    from bier_jax.metrics.embeddings import load_embeddings
    from bier_jax.metrics.scoring import first_learners, score

    def read(path: PathLike) -> "Embeddings":
        return first_learners(load_embeddings(path), learners)

    found = read(embeddings)
    if gallery or found.split is None:
        return score(found, read(gallery) if gallery else None, **options)
    from bier_jax.runs import evaluation, inputs

    # The file names its parts, so it is scored as such images would be.
    def stored(records: Any) -> tuple["Embeddings", dict[int, str]]:
        return found.take(records.rows), {}

    return evaluation.on_records(stored, inputs.vector_records(found), None, **options)


def evaluate_model(
    embedder: "Embedder", model: PathLike, data: str | None, **options: Any
) -> dict[str, Any]:
    """Scores a model on `data`, or else on its own run's test set."""
    from bier_jax.runs import evaluation
    from bier_jax.runs.inputs import list_inputs

    if not data:
        learners = len(embedder.group_sizes)
        return evaluation.on_test_set(embedder.embed_records, model, learners=learners, **options)
    records, trained_on = list_inputs([data]), embedder.model.trained_on
    return evaluation.on_records(embedder.embed_records, records, trained_on, **options)
