"""Refusing a job that cannot fit in memory, before it starts."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import psutil
from jax.typing import DTypeLike

from jaxloo._core.precision import immediately
from jaxloo._core.tree import is_concrete
from jaxloo._core.types import Numbers

_LEAST_BYTES = 2**28  # any machine that runs JAX has this much, so a small job asks nothing of the system
OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def check_memory(job: str, count: float, dtype: DTypeLike, remedy: str, beside: Numbers | None = None) -> None:
    """Refuse a job that needs `count` numbers at once, if they plainly cannot fit where the array `beside` is.

    NumPy data is bound for JAX's default device. With no array, the job is in the host's memory.
    """
    needed = count * np.dtype(dtype).itemsize
    if needed >= _LEAST_BYTES and needed > (limit := _host_bytes() if beside is None else _bytes_beside(beside)):
        raise ValueError(
            f"{job} needs about {needed / 1e9:,.1f} GB of memory, and the limit is {limit / 1e9:,.1f} GB. {remedy}"
        )


def _bytes_beside(array: Numbers) -> float:
    if not isinstance(array, jax.Array) or not is_concrete(array):
        shards = 1 if is_concrete(array) else jax.device_count()  # traced data may turn out to be sharded
        with immediately():
            return device_bytes(jax.device_put(False).devices(), shards)
    shards = max(array.size, 1) // max(math.prod(array.sharding.shard_shape(array.shape)), 1)
    return device_bytes(array.sharding.device_set, shards)


def device_bytes(devices: set[jax.Device], shards: int) -> float:
    """The room for data that is cut into this many parts, over these devices."""
    local = [device for device in devices if device.process_index == jax.process_index()]
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in local]
    if limits and all(limits):
        return shards * min(limits)
    # A machine's CPU devices all share its memory.
    return _host_bytes() * min(shards, len({device.process_index for device in devices}))


def _host_bytes() -> float:
    limits = [psutil.virtual_memory().total]
    if sys.platform == "linux":
        limits += [*_container_limits(), *_process_limits()]
    return min(limits)


def _process_limits() -> Iterator[int]:
    """What `ulimit -v` and `ulimit -d` leave."""
    process = psutil.Process()
    memory = process.memory_info()
    for resource, used in [(psutil.RLIMIT_AS, memory.vms), (psutil.RLIMIT_DATA, memory.data)]:
        if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
            yield max(limit - used, 0)


def _container_limits() -> Iterator[int]:
    """Those of the process's control group and of the groups above it, in cgroup v2 or v1."""
    for line in _text(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        group, file = Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in [group, *group.parents]:
            if (limit := _text(CGROUP_ROOT / controllers / folder / file).strip()).isdigit():
                yield int(limit)


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
