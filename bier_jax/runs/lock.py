"""One writer to a folder at a time."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator

import filelock
from etils import epath

from bier_jax import files
from bier_jax.errors import UserError

LEASE_SECONDS = 60


@contextlib.contextmanager
def exclusive(folder: epath.Path) -> Iterator[None]:
    """Holds the folder for this process, or says which other run does."""
    folder.mkdir(parents=True, exist_ok=True)
    with (_lease if "://" in str(folder) else _lock)(folder / ".owner"):
        yield


def _sign(owner: epath.Path) -> None:
    files.write_json(owner, {"run": f"process {os.getpid()} on {socket.gethostname()}"})


def _in_use(owner: epath.Path) -> UserError:
    run = files.read_json(owner)["run"] if owner.exists() else "just starting"
    return UserError(f"Another run ({run}) is using {owner.parent}. Choose another --workdir.")


@contextlib.contextmanager
def _lock(owner: epath.Path) -> Iterator[None]:
    try:
        held = filelock.FileLock(os.fspath(owner.parent / ".lock")).acquire(timeout=0)
    except filelock.Timeout:
        raise _in_use(owner) from None
    with held:
        _sign(owner)
        yield


@contextlib.contextmanager
def _lease(owner: epath.Path) -> Iterator[None]:
    """Buckets have no locks, so the owner signs again and again while it lives."""
    if owner.exists():
        signed = owner.stat().mtime
        time.sleep(min(LEASE_SECONDS, max(0, signed + LEASE_SECONDS - time.time())))
        if owner.exists() and owner.stat().mtime != signed:
            raise _in_use(owner)
    done = threading.Event()

    def keep_signing() -> None:
        while not done.wait(LEASE_SECONDS / 4):
            _sign(owner)

    _sign(owner)
    signer = threading.Thread(target=keep_signing, daemon=True)
    signer.start()
    try:
        yield
    finally:
        done.set()
        signer.join()
        owner.unlink(missing_ok=True)
