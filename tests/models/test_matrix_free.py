import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse
from jax.experimental.sparse import BCOO
from oracles import close

import jaxloo as jl

KEY = jax.random.key(0)
random = np.random.default_rng(0)
X = scipy.sparse.random_array((90, 30), density=0.15, random_state=random).tolil()
X[3] = 1.0  # a long row, which is stored in pieces
y, w = X @ random.normal(size=30) + 0.5 * random.normal(size=90) + 100, np.r_[0, random.uniform(0.5, 2, 89)]
D = np.diff(np.eye(30), axis=0)


def same_probes(smoother):
    return jl.hutchinson(smoother, key=KEY)


@pytest.mark.parametrize("form", ["scipy", "bcoo", "function"])
def test_ridge_agrees_with_the_factorisation(form):
    dense = X.toarray()
    operator = {"scipy": X, "bcoo": BCOO.fromdense(dense), "function": lambda beta: dense @ beta}[form]
    free, exact = jl.matrix_free(operator, y, weights=w, key=KEY, coef_shape=30), jl.ridge(dense, y, weights=w)
    close(jl.loo(free, 0.0), jl.loo(same_probes(exact), 0.0), 1e-6)
    close(jl.fit(free, 0.0).predict(operator), jl.fit(exact, 0.0).fitted, 1e-8)
    assert abs(jl.gcv(free, 0.0) - jl.gcv(exact, 0.0)) < 3 * jl.probe_error(free, 0.0)


def test_several_penalties_and_their_gradients():
    def free(y, log_lam):
        penalties = [scipy.sparse.csr_array(D.T @ D), lambda beta: beta]
        return jl.loo(jl.matrix_free(X, y, weights=w, penalties=penalties, key=KEY), log_lam)

    def exact(y, log_lam):
        return jl.loo(same_probes(jl.penalized(X.toarray(), y, [D.T @ D, np.eye(30)], weights=w)), log_lam)

    got, want = (jax.tree.leaves(jax.jit(jax.value_and_grad(f, (0, 1)))(y, np.array([0.0, -1]))) for f in (free, exact))
    for a, b in zip(got, want, strict=True):
        close(a, b, 1e-5)


def test_gradient_in_a_traced_sparse_matrix():
    matrix = BCOO.from_scipy_sparse(X)

    def score(data):
        return jl.gcv(jl.matrix_free(BCOO((data, matrix.indices), shape=X.shape), y, key=KEY), 0.0)

    compiled, direction = jax.jit(jax.value_and_grad(score)), random.normal(size=matrix.nse)
    want = (compiled(matrix.data + 1e-4 * direction)[0] - compiled(matrix.data - 1e-4 * direction)[0]) / 2e-4
    close(compiled(matrix.data)[1] @ direction, want, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("penalties", [None, np.eye(30)], ids=["lanczos", "cg"])
def test_an_unfinished_solve_is_not_a_score(penalties):
    hurried = jl.matrix_free(X, y, key=KEY, penalties=penalties, max_iterations=3)
    assert np.isnan(jl.gcv(hurried, -1.0)) and np.isnan(jl.loo(hurried, -1.0))
    assert not jl.tune(hurried).converged


@pytest.mark.slow
def test_accuracy_at_the_default_probes():
    big = scipy.sparse.random_array((6000, 2000), density=0.005, random_state=random)
    target = big @ random.normal(size=2000) + 2 * random.normal(size=6000)
    free, exact = jl.matrix_free(big, target, key=KEY), jl.ridge(big.toarray(), target)
    for criterion in (jl.gcv, jl.loo):
        best = jl.tune(free, criterion)
        assert best.converged
        close(best.score, criterion(exact, best.log_lam), 0.01)
        assert criterion(exact, best.log_lam) < 1.001 * jl.tune(exact, criterion).score


def test_bad_operators():
    with pytest.raises(ValueError, match="linear"):
        jl.matrix_free(jnp.tanh, y, key=KEY)
    with pytest.raises(ValueError, match="symmetric"):
        jl.matrix_free(X, y, key=KEY, penalties=np.triu(D.T @ D))
    with pytest.raises(ValueError, match="row 1, column 2"):
        jl.matrix_free(scipy.sparse.coo_array(([np.nan], ([1], [2])), shape=X.shape), y, key=KEY)


def test_a_frames_columns_are_matched_by_name():
    frame = pd.DataFrame(X.toarray()).add_prefix("x")
    fit = jl.fit(jl.matrix_free(frame, y, key=KEY), 0.0)
    close(fit.predict(frame.iloc[:, ::-1]), fit.fitted)


def test_a_preconditioner_finishes_where_the_diagonal_does_not():
    dense, S, log_lam = X.toarray(), D.T @ D, 1.0
    centred = dense - np.average(dense, 0, w)
    gram = centred.T @ (w[:, None] * centred)
    values, vectors = scipy.linalg.eigh(S, gram)

    def inverse(lam, v):
        return vectors @ (vectors.T @ v / (1 + lam * values))

    default, helped = (
        jl.fit(jl.matrix_free(X, y, weights=w, penalties=S, key=KEY, preconditioner=p, max_iterations=3), log_lam)
        for p in (None, inverse)
    )
    assert np.isnan(default.coef).all()
    close(helped.coef, np.linalg.solve(gram + np.exp(log_lam) * S, centred.T @ (w * y)))
    with pytest.raises(TypeError, match="preconditioner must be a function"):
        jl.matrix_free(X, y, key=KEY, preconditioner=gram)
