"""Downloads, and what their failures mean to the user."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus
from pathlib import Path

import filelock
import tqdm

from bier_jax import files
from bier_jax.errors import UserError, may_pass


class NotFound(UserError):
    """The server answered, and has no such file for this user."""


@contextlib.contextmanager
def downloading(what: str) -> Iterator[None]:
    """Raises a `ConnectionError` where trying again may help, and else a `UserError`."""
    try:
        yield
    except Exception as error:  # The clients have no common base for their transport errors.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", 0)
        status = getattr(getattr(error, "response", None), "status_code", status)
        if 400 <= status < 500 and not may_pass(error):
            raise NotFound(
                f"The server refused {what} (HTTP {status}). Check the name. A private or gated "
                "model needs HF_TOKEN. If a mirror or proxy withholds it, give a local copy."
            ) from error
        if isinstance(error, OSError) and error.errno and not may_pass(error):
            raise UserError(
                f"Could not store {what} ({error}). Set HF_HOME and BIER_CACHE to folders that "
                "you can write to and that have room."
            ) from error
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ConnectionError(
            f"Could not download {what} ({reason}). Check the connection and try again, or fetch "
            "it yourself and give its path."
        ) from error


def _tower_file(name: str, file: str, revision: str) -> Path:
    return files.cache_dir("weights") / name.replace("/", "--") / (revision or "main") / file


def fetch(
    name: str, choices: Sequence[str], revision: str, *, wanted: Callable[[str], bool]
) -> Path:
    """The first of the model's files `choices` in a cache. Only if none is, is the hub asked."""
    import huggingface_hub  # Slow to import, and most commands load a trained model instead.

    unknown = []
    for file in choices:
        with downloading(f"{file} of {name}"):
            whole = huggingface_hub.try_to_load_from_cache(name, file, revision=revision or None)
            path = Path(whole) if isinstance(whole, str) else _tower_file(name, file, revision)
            if path.is_file():
                return path
        if whole is not huggingface_hub._CACHED_NO_EXIST:
            unknown.append(file)
    errors = []
    for file in unknown:
        try:
            return _download(name, file, revision, wanted=wanted)
        except NotFound as error:
            errors.append(error)
    raise errors[0] if errors else NotFound(f"{name} on the Hugging Face hub has no {choices[0]}.")


def _download(name: str, file: str, revision: str, *, wanted: Callable[[str], bool]) -> Path:
    """Fetches a file. Of a safetensors file, only the stretch with the `wanted` tensors."""
    import huggingface_hub

    with downloading(f"{file} of {name} on the Hugging Face hub"):
        if file.endswith(".safetensors"):
            url = huggingface_hub.hf_hub_url(name, file, revision=revision or None)
            length = int.from_bytes(b"".join(_stream(url, 0, 8)), "little")
            header = json.loads(b"".join(_stream(url, 8, 8 + length)))
            header.pop("__metadata__", None)
            kept = {tensor: entry for tensor, entry in header.items() if wanted(tensor)}
            if 0 < len(kept) < len(header):
                tower = _tower_file(name, file, revision)
                # Replacing a file that another host has mapped into memory would crash that host.
                with filelock.FileLock(f"{tower}.lock"):
                    if not tower.is_file():
                        _download_tensors(url, kept, 8 + length, to=tower)
                return tower
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision or None))


def _download_tensors(url: str, header: dict[str, dict], data_at: int, *, to: Path) -> None:
    offsets = [offset for entry in header.values() for offset in entry["data_offsets"]]
    start, stop = min(offsets), max(offsets)
    moved = {
        name: entry | {"data_offsets": [offset - start for offset in entry["data_offsets"]]}
        for name, entry in header.items()
    }
    text = json.dumps(moved).encode()
    text += b" " * (-len(text) % 8)  # Aligns the tensors.
    progress = tqdm.tqdm(
        desc="Image tower", total=stop - start, unit="B", unit_scale=True, disable=None
    )
    with progress, files.atomic(to) as partial, partial.open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for chunk in _stream(url, data_at + start, data_at + stop):
            progress.update(out.write(chunk))


def _stream(url: str, start: int, stop: int) -> Iterator[bytes]:
    """The bytes from `start` up to `stop`, even from a server that sends the whole file."""
    from huggingface_hub import constants, get_session
    from huggingface_hub.utils import build_hf_headers

    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    with get_session().stream(
        "GET",
        url,
        headers=build_hf_headers() | headers,
        follow_redirects=True,
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
    ) as response:
        response.raise_for_status()
        position = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        for chunk in response.iter_bytes():
            yield chunk[max(start - position, 0) : stop - position]
            position += len(chunk)
            if position >= stop:
                return
    raise ConnectionError("the transfer stopped early")
