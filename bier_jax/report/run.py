"""What a finished run left in its folder."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from etils import epath

from bier_jax.errors import UserError
from bier_jax.files import PathLike
from bier_jax.metrics.embeddings import Embeddings, load_embeddings


@dataclasses.dataclass(frozen=True)
class Run:
    folder: epath.Path
    config: dict[str, Any]
    versions: dict[str, str]
    history: list[dict[str, Any]]
    results: dict[str, Any]
    queries: Embeddings
    gallery: Embeddings | None

    @property
    def group_sizes(self) -> list[int]:
        return list(self.queries.group_sizes or [self.queries.vectors.shape[1]])


def read_run(run_folder: PathLike) -> Run:
    folder = epath.Path(run_folder)
    for name in ("config.json", "results.json", "embeddings.npz"):
        if not (folder / name).exists():
            raise UserError(
                f"{folder} has no {name}, so it holds no finished run. "
                "Give the --workdir of a `bier train` that ran to its end."
            )
    record = _parse((folder / "config.json").read_bytes(), folder / "config.json")
    log, gallery = folder / "metrics.jsonl", folder / "gallery.npz"
    # What follows the last line break is nothing, or a line that a killed run did not finish.
    lines = log.read_bytes().split(b"\n")[:-1] if log.exists() else []
    return Run(
        folder=folder,
        config=record["config"],
        versions=record.get("versions", {}),
        history=[_parse(line, log) for line in lines if line],
        results=_parse((folder / "results.json").read_bytes(), folder / "results.json"),
        queries=load_embeddings(folder / "embeddings.npz"),
        gallery=load_embeddings(gallery) if gallery.exists() else None,
    )


def recalls(metrics: Mapping[str, Any]) -> dict[int, float]:
    """Recall@K by ascending K."""
    suffixes = {key.removeprefix("recall@"): value for key, value in metrics.items()}
    return dict(sorted((int(k), value) for k, value in suffixes.items() if k.isdecimal()))


def _parse(text: bytes, path: epath.Path) -> dict[str, Any]:
    try:
        return json.loads(text)
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Copy the run folder again.") from error
