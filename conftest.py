"""Settings and fixtures for tests/ and for the examples in jaxloo's docstrings."""

import os
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxloo._core import platforms

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

# The problems are tiny, so nearly all the time goes to compiling.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update(
    "jax_compilation_cache_dir", os.environ.get("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent / ".jax_cache"))
)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
if jax.__version_info__ < (0, 11):
    # XLA's older code generator compiles three times as fast, and later versions abort on the flag.
    # Setting XLA_FLAGS, even to nothing, tests the default one.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


def pytest_addoption(parser):
    parser.addoption("--accelerator-branches", action="store_true", help="send a CPU down an accelerator's branches")


def pytest_configure(config):
    if config.getoption("--accelerator-branches"):
        platforms.CPU = "tpu"
        os.environ["PJRT_NPROC"] = "16"  # batches of factorisations would deadlock a few threads


@pytest.fixture(autouse=True)
def reseed(request):
    """What a test draws from its module's generator must not depend on which tests ran before it."""
    if isinstance(random := getattr(request.module, "random", None), np.random.Generator):
        random.bit_generator.state = np.random.default_rng(1).bit_generator.state


@pytest.fixture
def x64_off():
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", True)


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    yield
    jax.clear_caches()


@pytest.fixture
def compilations():
    """A list that gains an entry for each program that is compiled, or fetched from the cache on disk."""
    seen = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
