"""Writes a model as ONNX or StableHLO, with a free batch size, and checks what was written."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from jax import Array

from bier_jax import files
from bier_jax.errors import UserError, look_up
from bier_jax.model.extractor import samples
from bier_jax.privacy import shareable

Embed = Callable[[Array], Array]
_Runner = Callable[[np.ndarray], Any]

_MIN_COSINE = 0.9999
_CHECKED_BATCH_SIZES = (1, 3)
_CUT_FROM_SOURCE_PATHS = "jax_hlo_source_file_canonicalization_regex"


def _write_onnx(
    embed: Embed, images: jax.ShapeDtypeStruct, path: epath.Path, metadata: Mapping[str, str]
) -> _Runner:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime

        from bier_jax.export.to_onnx import INPUT, to_onnx
    except ImportError as error:
        raise UserError(
            f"ONNX export needs {error.name}. Install it with: pip install 'bier_jax[onnx]'"
        ) from error
    path.write_bytes(to_onnx(embed, images, metadata).SerializeToString())
    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    return lambda batch: session.run(None, {INPUT: batch})[0]


def _write_stablehlo(
    embed: Embed, images: jax.ShapeDtypeStruct, path: epath.Path, metadata: Mapping[str, str]
) -> _Runner:
    # Each operation names its source file, and the folders above that are the user's own.
    before = jax.config.values[_CUT_FROM_SOURCE_PATHS]
    jax.config.update(_CUT_FROM_SOURCE_PATHS, r".*[/\\]")
    try:
        exported = jax.export.export(jax.jit(embed), platforms=("cpu", "cuda", "tpu"))(images)
    finally:
        jax.config.update(_CUT_FROM_SOURCE_PATHS, before)
    path.write_bytes(bytes(exported.serialize()))
    return jax.export.deserialize(bytearray(path.read_bytes())).call


FORMATS = {"onnx": _write_onnx, "stablehlo": _write_stablehlo}


def export(
    embed: Embed,
    inputs: Callable[[Any], jax.ShapeDtypeStruct],
    out: files.PathLike,
    *,
    format: str,
    metadata: Mapping[str, str],
) -> None:
    """Writes `embed`, from a batch like `inputs(B)` to float32 (B, D), to the file `out`.

    `out` is replaced only if the file gives the same vectors as `embed`. ONNX holds `metadata`
    itself. StableHLO has no place for it, so it goes to `out` with ".json" added.
    """
    write, metadata = look_up("export format", format, FORMATS), shareable(metadata)
    (batch,) = jax.export.symbolic_shape("batch")
    # By default accelerators multiply float32 with fewer bits, and would give other vectors.
    with jax.default_matmul_precision("highest"), files.atomic(out) as partial:
        exported = write(embed, inputs(batch), partial, metadata)
        _check(exported, embed, samples(inputs(max(_CHECKED_BATCH_SIZES))))
    if format == "stablehlo":
        files.write_json(f"{os.fspath(out)}.json", metadata)


def _check(exported: _Runner, embed: Embed, images: np.ndarray) -> None:
    # The weights are constants here, and folding them is slow.
    options = {"xla_disable_hlo_passes": "constant_folding"}
    reference = np.asarray(jax.jit(embed, compiler_options=options)(images))
    for batch in _CHECKED_BATCH_SIZES:
        found, expected = np.asarray(exported(images[:batch])), reference[:batch]
        norms = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
        cosine = np.min((found * expected).sum(1) / norms)
        if not cosine >= _MIN_COSINE:
            raise UserError(
                f"The exported model differs from the original (cosine {cosine:.5f} in a batch "
                f"of {batch}), so nothing was written. Check that the model computes in float32 "
                "and treats each image alone, or try the other format."
            )
