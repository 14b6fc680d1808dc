"""Data as users hold it, and the errors for bad input."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from oracles import close

import jaxloo as jl

random = np.random.default_rng(0)
X = random.integers(0, 9, (20, 3)).astype(float)
X[:, 2] = X[:, 2] > 4
y = X[:, 0] + random.integers(0, 5, 20)
FRAME = pd.DataFrame(X, columns=list("abc")).astype({"a": "Int64", "b": "float32", "c": bool})
KEY = jax.random.key(0)


def spoiled(array, index, value):
    array = np.array(array, dtype=object if isinstance(value, str) else float)
    array[index] = value
    return array


@pytest.mark.parametrize(
    "data",
    [X.astype(np.uint8), X.tolist(), np.asfortranarray(X), X.astype(object), FRAME, pl.DataFrame(X, list("abc"))],
    ids=["bytes", "lists", "fortran", "objects", "pandas", "polars"],
)
def test_same_as_clean_data(data):
    assert jl.loo(jl.ridge(data, pd.Series(y.astype(int))), 0) == jl.loo(jl.ridge(X, y), 0.0)


def test_columns_are_matched_by_name():
    fit = jl.fit(jl.ridge(FRAME, y), 0.0)
    close(fit.predict(FRAME[["c", "a", "b"]].assign(note="x")), fit.fitted)
    close(fit.predict(pl.DataFrame(X[:, ::-1], list("cba"))), fit.fitted)
    with pytest.raises(ValueError, match="lacks.*'b'"):
        fit.predict(FRAME[["a", "c"]])
    by_name = jl.penalized(FRAME, y, jl.Penalty(np.eye(2), columns=["c", "a"]))
    close(jl.loo(by_name, 1.0), jl.loo(jl.penalized(X, y, np.diag([1, 0, 1])), 1.0))


def test_inputs_are_neither_changed_nor_shared():
    data, target = X.copy(), y.copy()
    smoother = jl.ridge(data, target)
    assert np.array_equal(data, X) and np.array_equal(target, y)
    data[:], target[:] = 0, 0
    close(jl.fit(smoother, 0.0).fitted, jl.fit(jl.ridge(X, y), 0.0).fitted)


def test_zero_weight_is_deletion():
    padded = jl.ridge(np.vstack([X, 1e6 * X[:4]]), np.r_[y, np.full(4, np.nan)], weights=np.arange(24) < 20)
    for function in (jl.loo, jl.gcv, jl.reml, jl.loo_error):
        close(function(padded, 1.0), function(jl.ridge(X, y), 1.0))


BAD_VALUES = [
    (lambda: jl.ridge(spoiled(X, (4, 1), np.nan), y), "X has a missing value.*row 4, column 1"),
    (lambda: jl.ridge(X, spoiled(y, 7, np.inf)), "y has an infinite value at row 7"),
    (lambda: jl.ridge(FRAME.assign(a=FRAME.a.where(FRAME.index != 3)), y), "row 3, column 'a'"),
    (lambda: jl.ridge(np.ma.masked_equal(X, X[0, 0]), y), "row 0, column 0"),
    (lambda: jl.ridge(FRAME, pd.Series(y)[::-1]), "index of y differs"),
    (lambda: jl.ridge(X[:, 0], y), r"X\[:, None\]"),
    (lambda: jl.ridge(X, y[1:]), "19 rows.*20"),
    (lambda: jl.ridge(X[:0], y[:0]), "no rows"),
    (lambda: jl.ridge(X, y, weights=spoiled(np.ones(20), 2, -1)), "negative.*row 2"),
    (lambda: jl.ridge(X, y, weights=np.zeros(20)), "all zero"),
    (lambda: jl.ridge(X, y, groups=[0, 1]), r"groups must have shape \(3,\)"),
    (lambda: jl.ridge(X, y, groups=["a", None, "b"]), "missing"),
    (lambda: jl.ridge(np.broadcast_to(1.0, (10**7, 10**6)), y), "GB.*matrix_free"),
    (lambda: jl.penalized(X, y, np.triu(np.ones((3, 3)))), "not symmetric"),
    (lambda: jl.penalized(X, y, [np.eye(3), np.diag([1, -1, 1])]), "Penalty 1.*semi-definite"),
    (lambda: jl.penalized(X, y, np.eye(2)), "3 columns"),
    (lambda: jl.penalized(X, y, [jl.Penalty(np.eye(2), [1, 3])]), "not all among"),
    (lambda: jl.kernel_ridge(np.triu(np.ones((20, 20))), y), "not symmetric"),
    (lambda: jl.kernel_ridge(np.ones((20, 20)) - np.eye(20) / 2, y), "semi-definite"),
    (lambda: jl.loo(jl.ridge(X, y), np.zeros(4)), "jaxloo.path"),
    (lambda: jl.loo(jl.ridge(X, y), np.nan), "NaN"),
    (lambda: jl.path(jl.ridge(X, y), 0.0), "log_lams must have shape"),
    (lambda: jl.tune(jl.ridge(X, y), gamma=-1), "gamma"),
    (lambda: jl.tune(jl.ridge(X, y), jl.hat_diag), "one score"),
    (lambda: jl.hutchinson(jl.ridge(X, y), key=KEY, probes=1), "at least 2"),
    (lambda: jl.fold_cv(jl.ridge(X, y), 0.0, np.zeros(20)), "one label"),
    (lambda: jl.local_polynomial(X, y, degree=3), "degree"),
    (lambda: jl.smoothing_spline(np.ones(20), y), "one distinct"),
    (lambda: jl.whittaker(y[:2], order=3), "order is 3"),
    (lambda: jl.additive(FRAME, y, [jl.spline("z")]), "no column 'z'"),
    (lambda: jl.rbf(X, length_scale=[1, 2]), "length_scale"),
]
BAD_TYPES = [
    (lambda: jl.ridge(FRAME.assign(b="text"), y), "column 'b' holds text"),
    (lambda: jl.ridge(spoiled(X, (2, 0), "n/a"), y), "text.*row 2, column 0"),
    (lambda: jl.ridge(X + 1j, y), "complex"),
    (lambda: jl.ridge(scipy.sparse.csr_array(X), y), "matrix_free"),
    (lambda: jl.ridge(X, y, intercept="no"), "intercept"),
    (lambda: jax.jit(lambda g: jl.ridge(X, y, groups=g))(np.arange(3)), "groups.*traced"),
    (lambda: jl.loo(jl.ridge(X, y)), "log_lam is missing"),
    (lambda: jl.loo(jl.ols(X, y), 0.0), "no penalty"),
    (lambda: jl.loo(X, 0.0), "constructor"),
    (lambda: jl.tune(jl.ridge(X, y), "gcv"), "criterion"),
    (lambda: jl.tune(jl.ridge(X, y), optimizer="adam"), "optax"),
    (lambda: jl.hutchinson(jl.ridge(X, y), key=0), "jax.random.key"),
    (lambda: jl.reml(jl.local_polynomial(X[:, 0], y), 0.0), "reml needs"),
    (lambda: jl.additive(FRAME, y, ["a"]), "terms must be"),
]


@pytest.mark.parametrize(
    ("error", "call", "message"),
    [(ValueError, *row) for row in BAD_VALUES] + [(TypeError, *row) for row in BAD_TYPES],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors(error, call, message):
    with pytest.raises(error, match=message):
        call()
