"""Joining the other hosts of a run, and ending with one status on all of them.

JAX aborts every host once one has gone, and a launcher would then see a crash instead of the
cause. So the first host to fail or be stopped posts its status, and all leave together with that.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NoReturn

from bier_jax.commands import output
from bier_jax.errors import Status
from bier_jax.training.stopping import STOP_SIGNALS, deferred_signals

LATE_HOST_SECONDS = 30
CLEAN_UP_SECONDS = 10
_COORDINATOR_STAYS_SECONDS = 2
_FOREVER_MS = 10**12
_STATUS_KEY = "bier_jax/status"

_hosts: "_Hosts | None" = None


def join(coordinator: str | None, processes: int | None, process: int | None) -> None:
    """Joins a multi-host run. A stop signal waits until the others can be told of it."""
    global _hosts
    with deferred_signals() as stop_asked:
        # JAX has no public way to its coordinator's store, which works beside a blocked collective.
        from jax._src.distributed import global_state

        from bier_jax import mesh

        joining = ThreadPoolExecutor(1).submit(
            mesh.start_distributed, coordinator, processes, process
        )
        while not (joining.done() or stop_asked.is_set()):
            wait([joining], timeout=0.1)
        if wait([joining], timeout=LATE_HOST_SECONDS).done:
            joining.result()
            _hosts = _Hosts(global_state.client, is_first=global_state.process_id == 0)
    if stop_asked.is_set():
        if _hosts is None and global_state.process_id == 0:
            time.sleep(_COORDINATOR_STAYS_SECONDS)
        raise KeyboardInterrupt


def leave(status: int) -> None:
    """Ends the process with the run's status, or returns if the run has succeeded."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if _hosts:
        _hosts.leave(status)
    elif status:
        _exit(status)


def _exit(status: int) -> NoReturn:
    """A normal exit would wait for a compilation in progress, or for the other hosts."""
    from bier_jax import files  # Too slow an import for `bier --help`.

    with contextlib.suppress(OSError):
        sys.stdout.flush()
    files.drop_passing_cache()
    os._exit(status)


class _Hosts:
    """Threads do the work, since the main one may be in a collective that will never end."""

    def __init__(self, client: Any, *, is_first: bool) -> None:
        self._client, self._is_first = client, is_first
        self._cleaned_up = threading.Event()
        self._follower = threading.Thread(target=self._follow, daemon=True)
        self._follower.start()
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno())
        threading.Thread(target=self._post_signals, daemon=True).start()

    def leave(self, status: int) -> None:
        if status or self._is_first:  # The first host writes the results: only it knows success.
            self._post(status)
        self._cleaned_up.set()
        self._follower.join()

    def _post(self, status: int) -> None:
        with contextlib.suppress(RuntimeError):  # The first status stands.
            self._client.key_value_set(_STATUS_KEY, str(int(status)))

    def _post_signals(self) -> None:
        while number := self._signals.recv(1)[0]:
            if signal.getsignal(number) is signal.default_int_handler:  # Else it is deferred.
                self._post(Status.STOPPED)

    def _follow(self) -> None:
        try:
            status = int(self._client.blocking_key_value_get(_STATUS_KEY, _FOREVER_MS))
        except RuntimeError:  # The coordinator has gone.
            _exit(Status.UNAVAILABLE)
        if status == Status.DONE:
            return
        if not self._cleaned_up.wait(CLEAN_UP_SECONDS):
            output.tell(f"Leaving with the other hosts, with status {status}.")
        with contextlib.suppress(RuntimeError):  # A dead host never comes.
            self._client.wait_at_barrier("bier_jax/leaving", 1000 * LATE_HOST_SECONDS)
        if self._is_first:
            time.sleep(_COORDINATOR_STAYS_SECONDS)
        _exit(status)
