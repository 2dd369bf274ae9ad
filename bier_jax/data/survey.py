"""One pass over the images that finds the broken ones and digests the rest."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tqdm import tqdm

from bier_jax import files
from bier_jax.data.batches import (
    DIGEST_BYTES,
    Decoded,
    chunks,
    decode_rows,
    map_ahead,
    thread_count,
)
from bier_jax.data.decode import Geometry
from bier_jax.data.records import Records
from bier_jax.data.vectors import Vectors, vectors_of

Gather = Callable[[np.ndarray], np.ndarray]
PixelSink = Callable[[np.ndarray, np.ndarray], object]

# Part of every cache key. Raise it when `decode` changes its pixels or what it refuses.
CACHE_VERSION = 2
# Every byte is still decoded, so this finds what a full decode would, at JPEG's smallest scale.
_CHECK_ONLY = Geometry(1)


@dataclasses.dataclass(frozen=True, eq=False)
class Survey:
    broken: dict[int, str]  # record index to a message that names the image
    digests: np.ndarray  # (n, 16) uint8 of each file's bytes; zero where broken
    content_id: str  # of contents, labels, boxes and roles; the same wherever the data lies

    @property
    def readable(self) -> np.ndarray:
        return np.delete(np.arange(len(self.digests)), list(self.broken))


def survey_and_decode(
    records: Records, fingerprint: str, geometry: Geometry, sink: PixelSink
) -> Survey:
    """Surveys all the images, and hands `sink` runs of indices and pixels, from any thread."""
    digests, broken = _scan(records, np.arange(len(records)), geometry, sink)
    return _save(_survey(records, digests, broken), fingerprint)


def survey_only(
    records: Records,
    fingerprint: str,
    share: tuple[int, int] = (0, 1),
    gather: Gather | None = None,
) -> Survey:
    """The cached survey, or a new one. With several hosts, each calls `gather` exactly once."""
    if isinstance(records.archive, Vectors):  # There is nothing to decode, or to be broken.
        hashes = b"".join(hashlib.sha256(row.data).digest() for row in vectors_of(records))
        return _survey(records, np.frombuffer(hashes, "32u1")[:, :DIGEST_BYTES], {})
    host, hosts = share
    cached = files.read_cached(_cache_file(fingerprint), lambda path: _load(records, path))
    mine = np.arange(host, len(records), hosts)
    digests, broken = (cached.digests[mine], cached.broken) if cached else _scan(records, mine)
    if hosts > 1:
        if gather is None:
            raise ValueError("Several hosts need a `gather` to join their surveys.")
        padded = np.zeros((-(-len(records) // hosts), DIGEST_BYTES), np.uint8)
        padded[: len(mine)] = digests
        gathered = np.asarray(gather(padded))
        digests = gathered.swapaxes(0, 1).reshape(-1, DIGEST_BYTES)[: len(records)]
        # Only digests travel. Broken images are few, so each host finds the reasons again.
        failed = np.flatnonzero(~digests.any(axis=1))
        reasons = decode_rows(records, _CHECK_ONLY, failed).broken
        broken = {
            index: reasons.get(index, f"{records.paths[index]} cannot be read on another host.")
            for index in failed.tolist()
        }
    survey = _survey(records, digests, broken)
    return survey if cached else _save(survey, fingerprint)


def _scan(
    records: Records,
    indices: np.ndarray,
    geometry: Geometry = _CHECK_ONLY,
    sink: PixelSink | None = None,
) -> tuple[np.ndarray, dict[int, str]]:
    digests = [np.zeros((0, DIGEST_BYTES), np.uint8)]
    broken: dict[int, str] = {}

    def scan_chunk(chunk: np.ndarray) -> Decoded:
        part = decode_rows(records, geometry, chunk, digest=True)
        if sink:  # Here, since touching new memory can take as long as decoding into it.
            sink(part.indices, part.pixels)
        return part

    parts = map_ahead(scan_chunk, chunks(indices), ahead=4 * thread_count())
    title = "Decoding" if sink else "Checking"
    progress = tqdm(total=len(indices), desc=title, unit=" images", disable=None, leave=False)
    with contextlib.closing(parts), progress:
        for part in parts:
            digests.append(part.digests)
            broken |= part.broken
            progress.update(len(part.indices))
    return np.concatenate(digests), broken


def _survey(records: Records, digests: np.ndarray, broken: dict[int, str]) -> Survey:
    content = hashlib.sha256(digests.tobytes() + records.annotation_digest())
    return Survey(broken, digests, content.hexdigest()[:32])


def _cache_file(fingerprint: str) -> Path:
    return files.cache_dir("surveys") / f"{fingerprint}-v{CACHE_VERSION}.npz"


def _save(survey: Survey, fingerprint: str) -> Survey:
    with files.atomic(_cache_file(fingerprint)) as partial:
        np.savez(
            partial,
            digests=survey.digests,
            broken=np.array(list(survey.broken), int),
            reasons=np.array(list(survey.broken.values()), str),
        )
    return survey


def _load(records: Records, path: Path) -> Survey:
    with path.open("rb") as file, np.load(file) as saved:
        broken = dict(zip(saved["broken"].tolist(), saved["reasons"].tolist(), strict=True))
        return _survey(records, saved["digests"].reshape(len(records), DIGEST_BYTES), broken)
