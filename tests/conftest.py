import os

import jax
import numpy as np
import pytest

from jaxloo._core import platforms

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
# The problems are tiny, so nearly all the time goes to compiling.
jax.config.update("jax_disable_most_optimizations", True)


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
