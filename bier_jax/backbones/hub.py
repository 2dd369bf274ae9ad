"""Downloads, and what their failures mean to the user."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from bier_jax.errors import UserError

_WORTH_RETRYING = (408, 429)


class NotOnHub(UserError):
    """The server answered, and has no such file for this user."""


@contextlib.contextmanager
def downloading(what: str) -> Iterator[None]:
    """Raises a `ConnectionError` where trying again may help, and else a `UserError`."""
    try:
        yield
    except Exception as error:  # The clients have no common base for their transport errors.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", 0)
        status = getattr(getattr(error, "response", None), "status_code", status)
        if 400 <= status < 500 and status not in _WORTH_RETRYING:
            raise NotOnHub(
                f"Could not find {what} (HTTP {status}). Check the name. If the model is private "
                "or gated, get access to it and set HF_TOKEN."
            ) from error
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise UserError(
                f"Could not store {what} ({error}). Set HF_HOME and BIER_CACHE to folders that "
                "you can write to and that have room."
            ) from error
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ConnectionError(
            f"Could not download {what} ({reason}). Check the connection and try again, or fetch "
            "it yourself and give its path."
        ) from error


def hub_file(name: str, file: str, revision: str) -> Path:
    """A file of the model `name`. The hub is asked only for what is not in its cache."""
    import huggingface_hub  # Slow to import, and most commands load a trained model instead.

    with downloading(f"{file} of {name} on the Hugging Face hub"):
        cached = huggingface_hub.try_to_load_from_cache(name, file, revision=revision or None)
        if isinstance(cached, str):
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision or None))
