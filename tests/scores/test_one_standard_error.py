import jax
import numpy as np
import pytest

import jaxloo as jl

random = np.random.default_rng(0)
X = random.normal(size=(20, 30))
Y = X[:, :2] + random.normal(size=(20, 2))


def test_undefined_scores_are_passed_over():
    smoother, grid = jl.ridge(X, Y), np.linspace(-3, 8, 12)
    choose = jax.jit(lambda grid: jl.one_standard_error(smoother, grid))
    want = jl.one_standard_error(smoother, grid)
    assert np.all(want > grid[1])
    assert np.array_equal(choose(np.r_[np.nan, -np.inf, grid[2:]]), want)
    assert np.isnan(choose(np.full(12, np.nan))).all()
    with pytest.raises(ValueError, match="not finite at any"):
        jl.one_standard_error(smoother, np.full(12, -np.inf))
