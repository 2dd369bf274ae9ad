"""Fetching a public data set once. Nothing half-written is left where it would be trusted."""

import dataclasses
import hashlib
import http.client
import logging
import shutil
import tarfile
import urllib.request
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock
from tqdm import tqdm

from bier_jax import files
from bier_jax.errors import UserError

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 60
_BLOCK_BYTES = 1 << 20
_MEND = "Try again, or get the data another way and set data.root to it."


@dataclasses.dataclass(frozen=True)
class Download:
    """A tar or zip archive."""

    url: str
    checksum: str
    algorithm: str = "sha256"


def build_once(folder: Path, fill: Callable[[Path], object]) -> Path:
    """`folder`, which `fill` writes under another name first, unless it is there already."""
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = folder.with_name(f".{folder.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                fill(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def fetch_archives(name: str, downloads: Sequence[Download]) -> Path:
    """The cache folder into which these archives are unpacked."""

    def fill(folder: Path) -> None:
        for download in downloads:
            archive = folder / ".archive"
            _fetch(download, archive)
            _unpack(archive, folder, download.url)
            archive.unlink()

    return build_once(files.cache_dir("datasets") / name, fill)


def fetch_from_hub(name: str, repository: str, patterns: Sequence[str]) -> Path:
    """The cache folder that holds these files of a data set on the Hugging Face hub."""

    def fill(folder: Path) -> None:
        import huggingface_hub

        log.info("Downloading %s from the Hugging Face hub.", repository)
        try:
            huggingface_hub.snapshot_download(
                repository, repo_type="dataset", allow_patterns=list(patterns), local_dir=folder
            )
        except Exception as error:  # The hub's errors share no base class across its releases.
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"Downloading {repository} failed: {cause} {_MEND}") from error
        for pattern in patterns:
            if not any(folder.glob(pattern)):
                raise UserError(f"Downloading {repository} gave no {pattern}. {_MEND}")

    return build_once(files.cache_dir("datasets") / name, fill)


def _fetch(download: Download, target: Path) -> None:
    url, digest = download.url, hashlib.new(download.algorithm, usedforsecurity=False)
    log.info("Downloading %s", url)
    # Some hosts refuse Python's default agent.
    request = urllib.request.Request(url, headers={"User-Agent": "bier_jax"})
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as reply:
            expected = int(reply.headers.get("Content-Length", 0))
            progress = tqdm(total=expected or None, unit="B", unit_scale=True, disable=None)
            with progress, target.open("wb") as file:
                while block := reply.read(_BLOCK_BYTES):
                    file.write(block)
                    digest.update(block)
                    progress.update(len(block))
    except (OSError, http.client.HTTPException) as error:
        raise UserError(f"Downloading {url} failed: {error}. {_MEND}") from error
    if (received := target.stat().st_size) < expected:
        raise UserError(f"Downloading {url} stopped at {received:,} of {expected:,} bytes. {_MEND}")
    if digest.hexdigest() != download.checksum:
        raise UserError(
            f"{url} has the checksum {digest.hexdigest()}, not {download.checksum}. {_MEND}"
        )


def _unpack(archive: Path, folder: Path, url: str) -> None:
    try:
        if url.endswith(".zip"):
            with zipfile.ZipFile(archive) as zipped:
                zipped.extractall(folder)
        else:
            with tarfile.open(archive) as tar:
                tar.extractall(folder, filter="data")
    except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"Unpacking {url} failed: {cause}. {_MEND}") from error
