"""Standard errors and intervals, against dense posteriors, peers and simulation."""

import pickle

import jax
import numpy as np
import pytest
import scipy.stats
from cases import CASES, TALL, X1, N, W, Y
from oracles import close
from scipy.interpolate import CubicSpline

import jaxloo as jl
from jaxloo._linalg.student import two_sided_quantile

NEW = np.random.default_rng(5).normal(size=(7, 6))
TIED = np.where(np.arange(N) % 7 == 0, X1[1], X1)
AT = np.r_[-2, 0.31, X1[1], X1[5], 1.7, 2.2, 2.9, 9]


def unscaled(fit, new, **options):
    return np.asarray(fit.standard_error(new, **options)) ** 2 / np.asarray(fit.scale)


def posterior_variances(root, rows):
    """Of rows·β, where β has the precision rootᵀroot."""
    return np.sum(np.linalg.solve(np.linalg.qr(root, mode="r").T, rows.T) ** 2, axis=0)


def spline_variances(x, w, lam, new, derivative=0):
    knots = np.unique(x[w > 0])
    basis, gaps = CubicSpline(knots, np.eye(len(knots)), bc_type="natural"), np.diff(knots)
    gauss = [np.sqrt(lam * gaps / 2)[:, None] * basis(knots[:-1] + gaps * (3 + s * 3**0.5) / 6, 2) for s in (-1, 1)]
    inside = np.clip(new, knots[0], knots[-1])
    rows = basis(inside, derivative) * ((new == inside) | (derivative < 2))[:, None]
    rows += (derivative == 0) * (new - inside)[:, None] * basis(inside, 1)
    return posterior_variances(np.vstack([np.sqrt(w)[:, None] * basis(x), *gauss]), rows)


@pytest.mark.parametrize("log_lam", [-25.0, -3.0, 12.0])
@pytest.mark.parametrize("derivative", range(4))
def test_splines(log_lam, derivative):
    w = W * (TIED.max() > TIED)
    got = unscaled(jl.fit(jl.smoothing_spline(TIED, Y, weights=w), log_lam), AT, derivative=derivative)
    np.testing.assert_allclose(got[:, 0], spline_variances(TIED, w, np.exp(log_lam), AT, derivative), 1e-6)


def grid_rows(new, derivative, size):
    differences = np.diff(np.eye(size), derivative, axis=0)
    return np.array([np.interp(new, np.arange(len(d)) + derivative / 2, d) for d in differences.T]).T


@pytest.mark.parametrize(
    ("order", "derivative"),
    [(2, 0), *(pytest.param(*pair, marks=pytest.mark.slow) for pair in [(1, 3), (4, 1)])],
)
def test_whittaker_is_as_if_rows_of_weight_zero_went_on(order, derivative):
    more, new = 12, np.array([-9, -2.5, -1, -0.3, 0, 0.4, 5, 11.75, 21.5, 22.2, 23, 23.6, 25, 31.5])
    w, y, size = np.pad(W, more), np.pad(Y[:, 0], more), N + 2 * more
    root = np.vstack([np.diag(np.sqrt(w)), np.e * np.diff(np.eye(size), order, axis=0)])
    fit, rows = jl.fit(jl.whittaker(Y, order=order, weights=W), 2.0), grid_rows(new + more, derivative, size)
    np.testing.assert_allclose(unscaled(fit, new, derivative=derivative)[:, 0], posterior_variances(root, rows), 1e-7)
    if derivative:
        f = np.linalg.lstsq(root, np.pad(np.sqrt(w) * y, (0, size - order)))[0]
        close(fit.predict(new, derivative=derivative)[:, 0], rows @ f)


def test_whittaker_slopes_are_numpys():
    fit = jl.fit(jl.whittaker(Y, weights=W), 2.0)
    close(fit.predict(np.arange(N), derivative=1), np.gradient(np.asarray(fit.fitted), axis=0))
    with pytest.raises(ValueError, match="derivative must be"):
        fit.predict([1], derivative=4)


@pytest.mark.parametrize("name", ["spline", "whittaker", "local"])
def test_new_lengths_compile_nothing(name, compilations):
    def errors(n):
        inputs = {key: a[:n] for key, a in CASES[name].inputs.items()}
        return jl.fit(CASES[name].smoother(Y[:n], W[:n], **inputs), 0.0).interval(np.linspace(0, 3, n - 9))

    errors(N)
    compilations.clear()
    assert np.shape(errors(N - 3)) == (2, N - 12, 2)
    assert not compilations


@pytest.mark.parametrize("intercept", [False, True])
def test_kernels_are_gaussian_processes(intercept):
    X = np.vstack([TALL[:, :2], 3 * NEW[:, :2]])
    K, log_lam, used = np.stack([jl.rbf(X), X @ X.T]), np.array([-1.0, 1.0]), np.flatnonzero(W)
    G = np.tensordot(np.exp(-log_lam), K, 1)
    inverse = np.linalg.inv(G[np.ix_(used, used)] + np.diag(1 / W[used]))
    a = G[N:, used] @ inverse
    want = np.diag(G[N:, N:] - a @ G[used, N:]) + intercept * (1 - a.sum(axis=1)) ** 2 / inverse.sum()
    fit = jl.fit(jl.kernel_ridge(K[:, :N, :N], Y[:, 0], weights=W, intercept=intercept), log_lam)
    cross, diagonal = K[:, N:, :N], np.einsum("kii->ki", K)[:, N:]
    close(unscaled(fit, cross), want)
    close(unscaled(fit, cross, diagonal=diagonal + 1), want + np.exp(-log_lam).sum())
    close(fit.interval(cross, diagonal=diagonal), fit.interval(cross))
    with pytest.raises(ValueError, match="diagonal must be"):
        fit.standard_error(cross, diagonal=diagonal[0])


def test_least_squares_far_from_zero():
    api = pytest.importorskip("statsmodels.api")
    used = W > 0
    peer = api.WLS(Y[used, 0], api.add_constant(TALL[used]), W[used]).fit()
    want = peer.get_prediction(api.add_constant(NEW), weights=1.0)
    close(jl.fit(jl.ols(TALL, Y[:, 0], weights=W)).covariance, peer.cov_params())
    fit = jl.fit(jl.ols(TALL + 1e7, Y[:, 0], weights=W))
    for kind in ("mean", "prediction"):
        close(fit.interval(NEW + 1e7, 0.9, kind), want.conf_int(kind == "prediction", 0.1).T, 1e-7)


@pytest.mark.parametrize("level", [1e-3, 0.5, 0.95, 0.999, 1 - 1e-9])
def test_students_quantile(level):
    df = np.array([0.1, 0.3, 0.7, 1, 1.5, 2, 3, 10, 100, 1e4, 1e8])
    np.testing.assert_allclose(two_sided_quantile(level, df), scipy.stats.t.isf((1 - level) / 2, df), 1e-6)


def test_coverage():
    """Each target is a draw from the model's own prior, under which the intervals should hold their level."""
    random, draws = np.random.default_rng(0), 4000
    X, beta = random.normal(size=(41, 10)), random.normal(size=(10, draws)) / 2
    y = 3 + X @ beta + random.normal(size=(41, draws))
    fit = jl.fit(jl.ridge(X[1:], y[1:]), np.log(4))
    for kind, truth in [("mean", 3 + X[0] @ beta), ("prediction", y[0])]:
        lower, upper = np.asarray(fit.interval(X[:1], 0.9, kind))
        assert abs(np.mean((lower < truth) & (truth < upper)) - 0.9) < 3 * np.sqrt(0.9 * 0.1 / draws)


def test_streams_probes_and_operators():
    want = jl.fit(exact := jl.ridge(TALL, Y, weights=W), 1.0)
    streamed = jl.fit(jl.stream(TALL, Y, weights=W), 1.0)
    close(streamed.interval(NEW), want.interval(NEW))
    close(streamed.covariance, want.covariance)
    close(jl.fit(jl.hutchinson(exact, key=jax.random.key(0)), 1.0).standard_error(NEW), want.standard_error(NEW))


@pytest.mark.slow
def test_an_operator_has_no_errors():
    with pytest.raises(TypeError, match="exact smoother"):
        jl.fit(jl.matrix_free(TALL, Y, key=jax.random.key(0)), 1.0).interval(NEW)


def errors_of(name, smoother, log_lam):
    return jl.fit(smoother, log_lam).standard_error(CASES[name].rows(**CASES[name].inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["penalized", "whittaker"])
def test_many_penalties_and_pickles(name):
    case, log_lams = CASES[name], CASES[name].log_lam + np.arange(2.0)
    smoother, new = case.smoother(), case.rows(**case.inputs)
    each = np.array([errors_of(name, smoother, log_lam) for log_lam in log_lams])
    close(pickle.loads(pickle.dumps(jl.fit(smoother, log_lams))).standard_error(new), np.einsum("tit->it", each))
    fits = jax.vmap(lambda log_lam: jl.fit(smoother, log_lam))(log_lams)
    assert len(jax.tree.leaves(fits.source)) == 1  # log λ, and no copy of the data
    close(jax.jit(jax.vmap(lambda fit: fit.standard_error(new)))(fits), each)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["penalized", "kernel", "whittaker"])
def test_derivatives(name):
    case, random = CASES[name], np.random.default_rng(0)
    arguments = jax.tree.map(np.asarray, (case.log_lam, Y, W, case.inputs))
    direction = jax.tree.map(lambda a: random.normal(size=a.shape), arguments)
    new = case.rows(**case.inputs) * 0.98

    def total(step):
        log_lam, y, w, inputs = jax.tree.map(lambda a, d: a + step * d, arguments, direction)
        return jl.fit(case.smoother(y, w * np.sign(W), **inputs), log_lam).interval(new).upper.sum()

    close(jax.jit(jax.grad(total))(0.0), (total(1e-7) - total(-1e-7)) / 2e-7, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kernel", "spline"])
def test_precision(name, x64_off):
    case = CASES[name]
    wide = errors_of(name, case.smoother(), case.log_lam)
    y, w, inputs = jax.tree.map(np.float32, (Y, W, case.inputs))
    narrow = errors_of(name, case.smoother(y, w, **inputs), case.log_lam)
    assert (wide.dtype, narrow.dtype) == (np.float64, np.float32)
    close(narrow, wide, 1e-4)
