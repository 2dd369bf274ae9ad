"""Fetching a public data set once. Nothing half-written is left where it would be trusted."""

import contextlib
import dataclasses
import logging
import shutil
import sys
import tarfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path, PureWindowsPath

import filelock

from bier_jax import files
from bier_jax.errors import UserError, may_pass

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 60
_BLOCK_BYTES = 1 << 20
# Some hosts refuse a library's agent, and checksums are of the bytes as they are stored.
_HEADERS = {"User-Agent": "bier_jax", "Accept-Encoding": "identity"}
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
            archive = _fetch(download, folder)
            _unpack(archive, download.url)
            archive.unlink()

    return _cached(name, fill)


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
            raise _failure(repository, error) from error
        for pattern in patterns:
            if not any(folder.glob(pattern)):
                raise UserError(f"Downloading {repository} gave no {pattern}. {_MEND}")

    return _cached(name, fill)


def _cached(name: str, fill: Callable[[Path], object]) -> Path:
    # A cache that cannot be written, as in a container's image, may still hold the data.
    with contextlib.suppress(OSError, RuntimeError):
        if (folder := files.cache_home() / "datasets" / name).is_dir():
            return folder
    return build_once(files.cache_dir("datasets") / name, fill)


def _fetch(download: Download, folder: Path) -> Path:
    import pooch

    downloader = pooch.HTTPDownloader(
        sys.stderr.isatty(), _BLOCK_BYTES, headers=_HEADERS, timeout=_TIMEOUT_SECONDS
    )
    checksum = f"{download.algorithm}:{download.checksum}"
    try:
        return Path(pooch.retrieve(download.url, checksum, path=folder, downloader=downloader))
    except (OSError, ValueError) as error:
        raise _failure(download.url, error) from error


def _unpack(archive: Path, url: str) -> None:
    import pooch

    try:
        unpack = pooch.Unzip if url.endswith(".zip") else pooch.Untar
        if unpack is pooch.Untar:
            _check_members(archive)
        unpack(extract_dir=".")(str(archive), "download", None)
    except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
        raise UserError(f"Unpacking {url} failed: {_first_line(error)}. {_MEND}") from error


def _check_members(archive: Path) -> None:
    """Before Python 3.12, pooch lets a tar file write anywhere. A zip file never can."""
    with tarfile.open(archive) as tar:
        for member in tar:
            path = PureWindowsPath(member.name)  # It knows both kinds of slash.
            if path.anchor or ".." in path.parts or not (member.isfile() or member.isdir()):
                raise tarfile.TarError(f"{member.name!r} is not a plain file inside its folder")


def _failure(source: str, error: Exception) -> Exception:
    """A `ConnectionError` if the same request may succeed later, which launchers then retry."""
    kind = ConnectionError if may_pass(error) else UserError
    return kind(f"Downloading {source} failed: {_first_line(error)}. {_MEND}")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
