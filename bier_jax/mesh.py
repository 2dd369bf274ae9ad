"""Devices, shardings and process start-up."""

import contextlib
import dataclasses
import functools
import ipaddress
import math
import os
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from bier_jax import files, host
from bier_jax.errors import UserError, look_up, may_pass

HEARTBEAT_SECONDS = 30
_CPU_PIXEL_BYTES = 1 << 30
_SMALLEST_SHARDED_ARRAY = 1 << 12


def start_distributed(coordinator: str | None, processes: int | None, process: int | None) -> None:
    """Joins a multi-host run. With no arguments JAX looks for a TPU pod or a Slurm job."""
    given = [value is not None for value in (coordinator, processes, process)]
    if any(given) and not all(given):
        raise UserError("Give --coordinator, --processes and --process-id together.")
    # The training loop handles SIGTERM itself.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        coordinator,
        processes,
        process,
        coordinator_bind_address=_bind_address(coordinator) if coordinator else None,
        cluster_detection_method="deactivate" if coordinator else None,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
    )


def _bind_address(coordinator: str) -> str:
    """A host's name often means loopback on that host alone, so it stands for every interface."""
    name, _, port = coordinator.rpartition(":")
    if not name or not port.isdecimal():
        raise UserError(f"--coordinator must be HOST:PORT, not '{coordinator}'.")
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        if not {"localhost", "ip6-localhost"} & set(name.lower().split(".")):
            return f"[::]:{port}"
    return coordinator


def prepare_process() -> None:
    """Keeps compiled programs between runs, and on a CPU keeps scratch memory between steps.

    It changes the whole process, so it is for the command line to call.
    """
    host.keep_scratch_memory()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = files.cache_dir("compiled")
        if os.access(folder, os.W_OK):  # Without a cache, programs are compiled each time.
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def compiler_options(*, brief: bool = False) -> dict[str, Any]:
    """XLA's settings for a backbone's program, or for one too `brief` to repay any tuning."""
    if jax.default_backend() != "gpu":
        return {}
    return {
        # Searching among Triton's matrix products takes far longer than it gains over cuBLAS.
        "xla_gpu_enable_triton_gemm": False,
        # Joining attention's three projections costs copies to part them again.
        "xla_gpu_dot_merger_threshold_mb": 0,
        **({"xla_gpu_autotune_level": 0} if brief else {}),
    }


def compute_dtype(precision: str) -> jnp.dtype:
    """The backbone's arithmetic. `"auto"` is bfloat16 where the device has it, else float32."""
    types = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}
    automatic = types["bfloat16" if _has_bfloat16() else "float32"]
    return jnp.dtype(look_up("precision", precision, {**types, "auto": automatic}))


def _has_bfloat16() -> bool:
    """NVIDIA's cards have it from Ampere on, which is compute capability 8."""
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return not on_cpu() and not (major.isdecimal() and int(major) < 8)


def gather(local: np.ndarray) -> np.ndarray:
    """Every host's `local`, stacked on a new leading axis. All hosts must call it."""
    if jax.process_count() == 1:
        return local[None]
    return np.asarray(multihost_utils.process_allgather(local))


def on_any_host(flag: bool) -> bool:
    return bool(gather(np.array(flag, np.int32)).any())


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """If the block meets a mistake or an I/O fault on one host, it raises on all."""
    try:
        yield
    except (UserError, OSError) as error:
        gather(np.array([True, may_pass(error)], np.int32))
        raise
    failed, passing = gather(np.zeros(2, np.int32)).max(axis=0)
    if passing:
        raise ConnectionError("Another host lost a connection. Its log has the cause.")
    if failed:
        raise UserError("Another host refused this run. Its log has the cause.")


def from_first_host(tree: Any) -> Any:
    """The first host's arrays on every host, since hosts may round differently."""
    return tree if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(tree)


def host_share() -> tuple[int, int]:
    return jax.process_index(), jax.process_count()


@dataclasses.dataclass(frozen=True)
class Devices:
    """One data axis over devices: those of every host, or this process's own."""

    mesh: Mesh

    @classmethod
    def first(cls, count: int | None = None) -> "Devices":
        # In host order, so that each host holds one contiguous run of a batch's rows.
        ordered = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
        return cls._over(ordered[:count])

    @classmethod
    def local(cls) -> "Devices":
        """This process's devices, for work that the other hosts take no part in."""
        return cls._over(jax.local_devices())

    @classmethod
    def _over(cls, devices: list[Any]) -> "Devices":
        return cls(Mesh(np.array(devices), ("data",), axis_types=(AxisType.Auto,)))

    @functools.cached_property
    def hosts(self) -> list[int]:
        """The processes that these devices belong to."""
        return sorted({device.process_index for device in self.mesh.devices.flat})

    @property
    def count(self) -> int:
        return self.mesh.size

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def by_row(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec("data"))

    @property
    def pixel_budget(self) -> int:
        """The bytes of decoded images that may stay on each device."""
        limit = (self.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
        return limit // 3 if limit else _CPU_PIXEL_BYTES // self.count

    def spread(self, array: Any) -> NamedSharding:
        """Shards a large array along its longest axis that the devices divide."""
        axes = [axis for axis, size in enumerate(array.shape) if size % self.count == 0]
        if not axes or math.prod(array.shape) < _SMALLEST_SHARDED_ARRAY:
            return self.replicated
        longest = max(axes, key=lambda axis: array.shape[axis])
        return NamedSharding(self.mesh, PartitionSpec(*[None] * longest, "data"))

    def check_batch_size(self, size: int) -> None:
        if size % self.count:
            below = size // self.count * self.count
            nearest = " or ".join(str(n) for n in (below, below + self.count) if n)
            raise UserError(
                f"A batch of {size} does not divide among {self.count} devices. "
                f"Set train.batch_size to {nearest}."
            )

    def own_rows(self, batch: np.ndarray) -> np.ndarray:
        """This host's share of a global batch."""
        shares = batch.reshape(len(self.hosts), -1, *batch.shape[1:])
        return shares[self.hosts.index(jax.process_index())]

    def join_rows(self, own: np.ndarray) -> jax.Array:
        """The global batch, from each host's `own_rows`."""
        return jax.make_array_from_process_local_data(self.by_row, own)

    def place(self, tree: Any, shardings: Any = None) -> Any:
        """Puts arrays that every host holds whole on the devices, replicated by default."""

        def put(array: Any, sharding: NamedSharding) -> jax.Array:
            whole = np.asarray(array)
            return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

        return jax.tree.map(put, tree, shardings or jax.tree.map(lambda _: self.replicated, tree))

    def shapes(self, tree: Any) -> Any:
        """The shapes and shardings that `place(tree)` has."""
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self.replicated),
            tree,
        )

    def to_host(self, tree: Any) -> Any:
        """NumPy copies of whole arrays, however they are sharded. All hosts must call it."""
        if len(self.hosts) > 1:
            tree = jax.device_put(tree, self.replicated)
        return jax.tree.map(np.array, jax.device_get(tree))
