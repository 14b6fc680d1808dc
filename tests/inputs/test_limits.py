"""Jobs that cannot fit are refused before they start."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxloo as jl
from jaxloo._inputs import limits

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="these limits are read on Linux")

CAPPED = """
import resource, jax, numpy as np, pytest, jaxloo as jl
from jaxloo.sklearn import KernelRidgeCV

resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30,) * 2)
y, key = np.random.default_rng(0).normal(size=100_000), jax.random.key(0)
table, few = {"a": y, "b": y, "c": y, "g": np.arange(len(y)) // 2}, y[:50]
for message, job in [
    ("coefficients", lambda: jl.additive(table, y, [jl.factor("g")])),
    ("coefficients", lambda: jl.additive(table, y, [jl.tensor("a", "b", "c", k=100)])),
    ("coefficients", lambda: jl.additive(table, y, [jl.spline("a", k=3000)])),
    ("coefficients", lambda: jl.additive({"a": few}, few, [jl.spline("a", k=12_000)])),
    ("buffer", lambda: jl.fold_cv(jl.whittaker(y), 0.0, np.arange(len(y)), buffer=20_000)),
    ("probes", lambda: jl.hutchinson(jl.whittaker(y), key=key, probes=10**7)),
    ("probes", lambda: jl.matrix_free(few[:, None], few, key=key, probes=10**7)),
    ("kernel", lambda: KernelRidgeCV().fit(y[:15_000, None], y[:15_000])),
    ("Streaming", lambda: jl.stream(y[None], y[:1])),
]:
    with pytest.raises(ValueError, match=f"{message}.*GB"):
        job()
"""


@linux_only
def test_refusals_under_a_memory_cap():
    child = subprocess.run([sys.executable, "-c", CAPPED], capture_output=True, text=True, timeout=300)
    assert child.returncode == 0, child.stderr[-2000:]


@pytest.fixture(params=[("0::/job/step", "job/memory.max"), ("4:memory:/elsewhere", "memory/memory.limit_in_bytes")])
def container_of_1_gb(request, tmp_path, monkeypatch):
    line, file = request.param
    (tmp_path / "cgroup").write_text(f"5:cpu:/\n{line}\n")
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text(f"{10**9}\n")
    (tmp_path / "memory.max").write_text("max\n")
    monkeypatch.setattr(limits, "OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)


@linux_only
def test_a_containers_limit(container_of_1_gb):
    sharded = jax.device_put(np.zeros(4), jax.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows")))
    for beside in (None, np.zeros(4), sharded):
        limits.check_memory("This", 1e8, np.float64, "", beside)
        with pytest.raises(ValueError, match="1.6 GB.*1.0 GB"):
            limits.check_memory("This", 2e8, np.float64, "", beside)
    # Each of these would fit in float32.
    with pytest.raises(ValueError, match="GB"):
        jl.ridge(np.broadcast_to(np.float32(1), (10**6, 100)), np.zeros(10**6))
    with pytest.raises(ValueError, match="GB"):
        jl.kernel_ridge(np.broadcast_to(np.float32(1), (6000, 6000)), np.zeros(6000, np.float32))


def test_the_limit_is_that_of_the_devices_that_hold_the_data(monkeypatch):
    def memory_stats(device):
        return {"bytes_limit": 10**9 * (1 + device.id)}

    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", memory_stats)
    mesh = jax.make_mesh((4,), ("rows",))
    places = {3: jax.devices()[2], 1: jax.NamedSharding(mesh, jax.P()), 4: jax.NamedSharding(mesh, jax.P("rows"))}
    for gigabytes, place in places.items():
        with pytest.raises(ValueError, match=f"limit is {gigabytes}.0 GB"):
            limits.check_memory("This", 1e9, np.float64, "", jax.device_put(np.zeros(4), place))
    with jax.default_device(jax.devices()[1]), pytest.raises(ValueError, match="limit is 2.0 GB"):
        limits.check_memory("This", 1e9, np.float64, "", np.zeros(4))
