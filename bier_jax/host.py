"""What can be known and set about this process before JAX starts."""

import contextlib
import ctypes
import importlib.util
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGEST_OPTION = 2**31 - 1


def has_accelerator_plugin() -> bool:
    """Without one there is no accelerator, and starting JAX to ask would only cost time."""
    return any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))


def memory_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or the lowest limit of the control groups around this process."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, name = line.split(":", 2)
        file = "memory.limit_in_bytes" if controllers else "memory.max"  # Version 1, or 2.
        group = Path(name.lstrip("/"))
        # A container may see its own group at the top, and nothing under the listed name.
        for level in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # No such limit, or "max".
                limits.append(
                    int((root / "sys/fs/cgroup" / controllers / level / file).read_text())
                )
    return min(limits)


def keep_scratch_memory() -> None:
    """Stops glibc from handing XLA's CPU buffers back, to fault them in again, at every step."""
    if platform.libc_ver()[0] != "glibc" or has_accelerator_plugin():
        return
    # Aligned buffers fragment the heap into several copies, so the largest are still handed back.
    largest_kept = memory_bytes() // 12
    mallopt = ctypes.CDLL(None).mallopt
    if mallopt(_M_MMAP_THRESHOLD, min(largest_kept, _LARGEST_OPTION)):  # Older versions refuse.
        mallopt(_M_TRIM_THRESHOLD, _LARGEST_OPTION)
        mallopt(_M_ARENA_MAX, 1)
