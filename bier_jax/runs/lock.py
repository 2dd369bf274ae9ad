"""One writer to a folder at a time: a file lock on a disk, and a lease in a bucket."""

import contextlib
import ctypes
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
import fsspec
from etils import epath

from bier_jax import files
from bier_jax.errors import UserError

LEASE_SECONDS = 60.0
_RENEWALS_PER_LEASE = 6
_RELEASED = b"{}"
logger = logging.getLogger(__name__)


def exclusive(folder: epath.Path) -> contextlib.AbstractContextManager[None]:
    """Holds the folder for this process, or says which other run does."""
    return _Lease(folder).held() if files.is_remote(folder) else _locked(folder)


def _this_run() -> dict[str, str]:
    return {"run": f"process {os.getpid()} on {socket.gethostname()}"}


def _in_use(folder: epath.Path, signature: bytes) -> UserError:
    run = json.loads(signature).get("run", "just starting or ending")
    return UserError(f"Another run ({run}) is using {folder}. Choose another --workdir.")


@contextlib.contextmanager
def _locked(folder: epath.Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    owner = folder / ".owner"
    try:
        held = filelock.FileLock(os.fspath(folder / ".lock")).acquire(timeout=0)
    except filelock.Timeout:
        raise _in_use(folder, owner.read_bytes() if owner.exists() else _RELEASED) from None
    with held:
        files.write_json(owner, _this_run())
        yield


class _Lost(BaseException):
    """Ends the holder's work. It is no `Exception`, so that no retry on the way catches it."""


class _Lease:
    """Each holder creates the next numbered file, and signs it again and again while it lives.

    The store lets only one run create a file. None is deleted, so no number is won twice.
    """

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._store, self._root = fsspec.url_to_fs(f"{folder}/.leases", use_listings_cache=False)
        self._period = LEASE_SECONDS / _RENEWALS_PER_LEASE
        self._done = threading.Event()
        self._number = 0
        self._signed_at = 0.0
        self._successor: bytes | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._acquire()
        # Two threads, since a renewal can hang for longer than the lease lasts.
        signer = threading.Thread(target=self._keep_signing, daemon=True)
        guard = threading.Thread(target=self._guard, args=[threading.get_ident()], daemon=True)
        try:
            try:
                signer.start()
                guard.start()
                yield
            finally:
                self._done.set()
                guard.join()
        except _Lost:
            if self._successor:
                raise _in_use(self._folder, self._successor) from None
            raise ConnectionError(f"Could not renew the lease on {self._folder}.") from None
        finally:
            signer.join(self._period)

    def _acquire(self) -> None:
        numbers = [int(name.rpartition("/")[2]) for name in self._store.find(self._root)]
        if numbers:
            self._wait_until_free(max(numbers))
        self._number = max(numbers, default=0) + 1
        signature, self._signed_at = self._signature(), time.monotonic()
        try:
            self._store.pipe_file(self._path(self._number), signature, mode="create")
        except FileExistsError:
            winner = self._store.cat_file(self._path(self._number))
            if winner != signature:  # A request that was sent twice finds its own file.
                raise _in_use(self._folder, winner) from None

    def _wait_until_free(self, number: int) -> None:
        """Watches for a whole lease, since the clocks of two machines cannot be compared."""
        first = latest = self._store.cat_file(self._path(number))
        if first != _RELEASED:
            logger.info("Waiting up to %g s for an earlier run's lease to end.", LEASE_SECONDS)
        for _ in range(_RENEWALS_PER_LEASE):
            if latest == _RELEASED:
                return
            time.sleep(self._period)
            latest = self._store.cat_file(self._path(number))
            if latest not in (first, _RELEASED):
                raise _in_use(self._folder, latest)

    def _keep_signing(self) -> None:
        while not self._done.wait(self._period):
            began = time.monotonic()
            with self._surviving_failure():
                with contextlib.suppress(FileNotFoundError):
                    self._successor = self._store.cat_file(self._path(self._number + 1))
                    return
                self._store.pipe_file(self._path(self._number), self._signature())
                self._signed_at = began
        with self._surviving_failure():
            self._store.pipe_file(self._path(self._number), _RELEASED)

    def _guard(self, holder: int) -> None:
        """Stops the holder before another run may enter. A signal would make it save first."""
        while not self._done.wait(self._period / 4):
            if self._successor or time.monotonic() - self._signed_at > LEASE_SECONDS - self._period:
                raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc
                raise_in_thread(ctypes.c_ulong(holder), ctypes.py_object(_Lost))
                return

    @contextlib.contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The stores' errors share no narrower type.
            logger.warning("Could not write the lease on %s: %s", self._folder, error)

    def _path(self, number: int) -> str:
        return f"{self._root}/{number}"

    def _signature(self) -> bytes:
        return json.dumps(_this_run() | {"signature": uuid.uuid4().hex}).encode()
