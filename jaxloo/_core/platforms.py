"""The one place that asks where a computation runs. Under a trace that is not known until it is lowered."""

import os
from collections.abc import Callable
from typing import TypeVar

import jax
import psutil
from jax import Array, lax

from jaxloo._core.types import T

S = TypeVar("S")

CPU = "cpu"  # the tests name another platform here, which sends a CPU down an accelerator's branches


def by_platform(compute: Callable[[S], T], *, cpu: S, accelerator: S) -> T:
    """`compute(setting)` for the platform that runs it. If the settings differ, both are traced and one is compiled."""
    if cpu == accelerator:
        return compute(cpu)
    return lax.platform_dependent(**{CPU: lambda: compute(cpu)}, default=lambda: compute(accelerator))


def on_one_cpu(array: object) -> bool:
    """Whether this concrete array is in a JAX buffer that NumPy can share."""
    return isinstance(array, Array) and [device.platform for device in array.devices()] == [CPU]


def on_cpus(array: Array) -> bool:
    """Whether this concrete array is on CPUs, or, being NumPy's, would go to one."""
    array = array if isinstance(array, Array) else jax.device_put(False)
    return all(device.platform == CPU for device in array.devices())


def cpu_threads() -> int:
    """The size of XLA's pool of threads, by its own rule."""
    for name in ("PJRT_NPROC", "NPROC"):
        if (value := os.environ.get(name, "").strip()).isdigit():
            return int(value)
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
