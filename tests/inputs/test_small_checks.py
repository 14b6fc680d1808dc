"""Small concrete data is checked with nothing compiled, and with the verdicts that traced data gets."""

import jax
import numpy as np
import pytest
from oracles import close

from jaxloo import _inputs as inputs
from jaxloo._inputs.axis import axis_for, read_covariate
from jaxloo._inputs.float32 import check_not_flattened, narrowing_noise, not_flattened
from jaxloo._inputs.weights import weigh

N = 23  # no other test has compiled for this
random = np.random.default_rng(0)
X = random.normal(size=(N, 3))
w = np.r_[0, random.uniform(0.5, 2, N - 1)]
GAP = np.where(w[:, None] > 0, X, np.nan)
# Plain, flattened, whole numbers, a constant, a huge constant, and flattened but for a row of weight zero.
COLUMNS = np.float32(np.c_[X[:, 0], 1e4 + X[:, 1] / 9, 1e6 + np.arange(N), 0 * w + 0.3, 0 * w + 1e9, 1e9 * (w > 0)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("hold", [np.asarray, jax.device_put], ids=["numpy", "jax"])
def test_nothing_is_compiled(hold, dtype, compilations):
    x, gap, kernel, weights = (hold(a.astype(dtype)) for a in (X[:, :1], GAP, GAP @ GAP.T, w))
    for read, matrix in [(inputs.read_design, gap), (inputs.read_kernels, kernel)]:
        assert np.array_equal(read(matrix, gap, weights).incomplete, w == 0)
    inputs.read_response(x, hold(w > 0))
    inputs.read_points("x", weights)
    with pytest.raises(ValueError, match="missing value.*row 0"):
        inputs.check_finite("X", gap)
    covariate = read_covariate("x", x, weights)
    close(covariate.axis.measure("new", x), covariate.distances)

    columns, summary = hold(COLUMNS), weigh(weights, N, np.float32)
    with pytest.raises(ValueError, match="Column 1 of X"):
        check_not_flattened({"X": columns}, summary)
    assert narrowing_noise(columns, summary)[0].dtype == np.float32
    assert not compilations


def test_flattened_columns_are_those_found_under_a_trace():
    def verdicts(columns, weights):
        return *narrowing_noise(columns, weights), not_flattened((columns,), weights)

    weights = weigh(w, N, np.float32)
    eager, traced = verdicts(COLUMNS, weights), jax.jit(verdicts)(COLUMNS, weights)
    assert np.flatnonzero(eager[0]).tolist() == [1, 4, 5] and not eager[2]
    for got, want in zip(eager, traced, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.parametrize("points", [5 + X, np.arange(N) + 5], ids=["floats", "integers"])
def test_distances_are_those_under_a_trace(points):
    axis = axis_for(points)
    close(jax.jit(axis.distance)(points), points - points.min(axis=0))
    close(axis.distance(points), points - points.min(axis=0))
