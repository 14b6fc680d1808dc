"""What is particular to families: hard data, bad data, many targets, θ, and transformations of a search."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.api as sm
from family_cases import CASES
from oracles import close
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import jaxloo as jl

random = np.random.default_rng(0)
X = random.normal(size=(80, 4)) + 0.5 * random.normal(size=(80, 1))
SIGNAL = X @ [1, -0.5, 0, 0.2]
LABELS, COUNTS = SIGNAL + random.logistic(size=80) > 0, random.negative_binomial(2, 2 / (2 + np.exp(1 + SIGNAL / 2)))
OFFSET = random.uniform(-1, 1, 80)


def check_stationary(fit, X, y, lam, rtol=1e-8):
    """For a canonical link."""
    errors = y - np.asarray(fit.fitted)
    sizes = np.abs(X - X.mean(axis=0)).T @ np.abs(errors)
    assert np.all(np.abs((X - X.mean(axis=0)).T @ errors - lam * np.asarray(fit.coef)) <= rtol * sizes)
    assert abs(errors.sum()) <= rtol * np.abs(errors).sum()


def test_lambda_is_one_over_scikit_learns_c():
    labels = np.array(list("cab"))[np.digitize(SIGNAL + random.normal(size=80), [-0.5, 0.5])]
    for y, family in [(LABELS, "binomial"), (labels, "multinomial")]:
        ours = jl.fit(jl.ridge(X, y, family=family), np.log(4))
        theirs = LogisticRegression(C=1 / 4, solver="newton-cholesky", tol=1e-14).fit(X, y)
        close(ours.coef.T, np.squeeze(theirs.coef_), 1e-8)
        close(ours.predict(X[:5]), theirs.predict_proba(X[:5])[:, 1 if family == "binomial" else slice(None)], 1e-8)
    assert ours.family.classes == ("a", "b", "c")


def test_unpenalised_fits_are_those_of_statsmodels():
    fit = jl.fit(model := jl.ridge(X, COUNTS, family="poisson", offset=OFFSET), -np.inf)
    theirs = sm.GLM(COUNTS, sm.add_constant(X), sm.families.Poisson(), offset=OFFSET).fit(tol=1e-13)
    close(fit.covariance, theirs.cov_params(), 1e-7)
    bounds = theirs.get_prediction(sm.add_constant(X), offset=OFFSET).conf_int(alpha=0.1)
    close(np.transpose(fit.interval(X, 0.9, offset=OFFSET)), bounds, 1e-7)
    ours, theirs = jl.influence(model, -np.inf), theirs.get_influence()
    close(ours.leverage, theirs.hat_matrix_diag, 1e-7)
    close(ours.cooks_distance, theirs.cooks_distance[0], 1e-7)
    close(ours.dfbetas, theirs.dfbetas, 1e-7)
    h = theirs.hat_matrix_diag
    likelihood = np.sqrt(theirs.results.resid_deviance**2 + h * theirs.results.resid_pearson**2 / (1 - h))
    close(ours.studentized, np.sign(theirs.results.resid_response) * likelihood, 1e-7)


@pytest.mark.parametrize("log_lam", [0.0, -10.0, -30.0])
def test_separable_data_has_a_finite_fit(log_lam):
    model = jl.ridge(X, SIGNAL > 0, family="binomial")
    fit = jl.fit(model, log_lam)
    errors = np.where(SIGNAL > 0, expit(-np.asarray(fit.link)), -expit(np.asarray(fit.link)))
    close(X.T @ errors, np.exp(log_lam) * fit.coef, 1e-7)
    assert np.isnan(jl.fit(model, -np.inf).coef).all() and np.isnan(jl.loo(model, -np.inf))


def test_rare_classes_raw_columns_and_huge_counts():
    raw = X * [1e-6, 1, 1e6, 1] + [0, 1.7e9, 0, 0]
    rare = np.arange(80) == 3
    check_stationary(jl.fit(jl.ridge(raw, rare, family="binomial"), 0.0), raw, rare, 1, 1e-6)

    groups = np.eye(4)[np.arange(80) % 4]
    counts = random.poisson(groups @ [0, 2, 1e4, 1e9])
    model = jl.ridge(groups, counts, family="poisson")
    best = jl.tune(model)
    assert best.converged
    close(best.predict(np.eye(4))[2:], (groups.T @ counts / 20)[2:], 1e-4)
    fit = jl.fit(model, 0.0)
    np.testing.assert_allclose(groups.T @ (counts - np.asarray(fit.fitted)), fit.coef, rtol=1e-3)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_huber_in_any_units(unit):
    y = SIGNAL + random.standard_cauchy(80)
    want = jl.fit(jl.ridge(X, y, family=jl.families.huber(0.01)), -3.0)
    got = jl.fit(jl.ridge(X, unit * (y + 1e3), family=jl.families.huber(0.01 * unit)), -3.0)
    close(got.coef / unit, want.coef, 1e-8)
    close(X.T @ np.clip(want.residuals, -0.01, 0.01), np.exp(-3) * want.coef, 1e-8)


@pytest.mark.parametrize("seed", range(4))
def test_the_search_is_not_lured_by_separable_data(seed):
    """With the last seed, one step's score is lowest as λ → 0, where the loss on new data is 0.47."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(4060, 3))
    y = X @ [1, 0.5, 0] > 0
    best = jl.tune(jl.ridge(X[:60], y[:60], family="binomial"))
    link = np.asarray(best.predict(X[60:], scale="link"))
    assert best.converged and np.logaddexp(0, np.where(y[60:], -link, link)).mean() < 0.15
    close(best.score, jl.loo(best.smoother, best.log_lam))


@pytest.mark.parametrize("expensive_step", [1e9, 0], ids=["small", "large"])
def test_nor_is_reml(expensive_step, monkeypatch):
    """Laplace's approximation falls without bound as the intercept loses its curvature."""
    monkeypatch.setattr("jaxloo._tuning.surface._EXPENSIVE_STEP", expensive_step)
    labels = np.arange(80) % 3
    best = jl.tune(jl.ridge(X + 9 * np.eye(4)[labels], labels, groups=[0, 0, 1, 1], family="multinomial"), jl.reml)
    assert best.converged and np.abs(best.fit.link).max() < 30


def test_many_targets_are_separate_problems():
    Y = np.column_stack([COUNTS, 1000 * COUNTS[::-1]])
    together = jl.ridge(X, Y, family=jl.families.negative_binomial([2, 5]), offset=OFFSET)
    apart = [
        jl.ridge(X, y, family=jl.families.negative_binomial(t), offset=OFFSET) for y, t in zip(Y.T, [2, 5], strict=True)
    ]
    for function in (jl.loo, jl.df, jl.hat_diag, jl.reml, lambda *both: jl.fit(*both).predict(X, OFFSET)):
        close(function(together, 1.0), np.stack([function(model, 1.0) for model in apart], axis=-1))
    close(jax.jit(jl.loo)(together, 1.0), jl.loo(together, 1.0))
    close(jl.tune(together, per_target=True).log_lam, [jl.tune(model).log_lam for model in apart], 1e-6)
    shared = jl.tune(together)
    assert shared.score.mean() < min(jl.loo(together, shared.log_lam + step).mean() for step in (-0.01, 0.01))
    assert "mean over targets" in repr(shared)


def test_theta_is_estimated_with_lambda():
    def at(theta):
        return jl.ridge(X, COUNTS, family=jl.families.negative_binomial(theta))

    best = jl.tune(at(None), jl.reml, history=True)
    theta = float(best.fit.family.theta)
    assert best.converged and best.log_lam.shape == () and best.history.log_lam.shape == (1000,)
    close(best.score, jl.reml(at(theta), best.log_lam))
    assert all(
        jl.reml(at(theta * a), best.log_lam + b) > best.score for a, b in [(1.01, 0), (0.99, 0), (1, 0.01), (1, -0.01)]
    )
    close(pickle.loads(pickle.dumps(best)).predict(X), jl.fit(at(theta), best.log_lam).fitted)
    with pytest.raises(ValueError, match="θ is unknown"):
        jl.loo(at(None), 0.0)
    with pytest.raises(ValueError, match="Only reml"):
        jl.tune(at(None), jl.loo)


@pytest.mark.parametrize("groups", [None, [0, 0, 1, 1]], ids=["one", "several"])
@pytest.mark.parametrize("criterion", [jl.loo, jl.reml])
def test_the_search_for_large_data(groups, criterion, monkeypatch):
    model = jl.ridge(X, LABELS, groups=groups, family="binomial")
    thorough = jl.tune(model, criterion)
    monkeypatch.setattr("jaxloo._tuning.surface._EXPENSIVE_STEP", 0)
    quick = jl.tune(model, criterion)
    assert quick.converged and quick.score <= thorough.score * (1 + 2e-4)
    close(quick.score, criterion(model, quick.log_lam))


def test_a_gaussian_offset():
    y = SIGNAL + random.normal(size=80)
    shifted, plain = jl.ridge(X, y + OFFSET, offset=OFFSET), jl.ridge(X, y)
    close(jl.loo(shifted, 0.0), jl.loo(plain, 0.0))
    close(jl.loo_predictions(shifted, 0.0), y + OFFSET - jl.loo_residuals(plain, 0.0))
    close(jl.fit(shifted, 0.0).fitted, jl.fit(plain, 0.0).fitted + OFFSET)
    close(jl.tune(shifted).predict(X, offset=OFFSET), jl.tune(plain).predict(X) + OFFSET)
    slope = jax.grad(lambda offset: jl.fit(jl.ridge(X, y, offset=offset), 0.0).fitted[0])(OFFSET)
    close(slope, np.eye(80)[0] - jl.fit(jl.ridge(X, np.eye(80)), 0.0).fitted[0])


def test_a_loss_sees_the_response_residuals():
    model = jl.ridge(X, LABELS, family="binomial")
    close(jl.loo(model, 0.0, loss=jnp.square), np.mean((LABELS - np.asarray(jl.loo_predictions(model, 0.0))) ** 2))
    close(jl.loo_residuals(model, 0.0), LABELS - expit(np.asarray(jl.loo_predictions(model, 0.0, "link"))))


def test_missing_rows_and_frames():
    frame, w = pd.DataFrame(X, columns=list("abcd")), 1.0 * (np.arange(80) > 1)
    frame.iloc[0, 0], y = np.nan, pd.Series(np.where(np.arange(80) == 1, np.nan, COUNTS + 0.5))
    with np.errstate(divide="ignore"):
        got = jl.fit(jl.ridge(frame, y, weights=w, family="gamma", offset=np.log(w)), 0.0)
    close(got.coef, jl.fit(jl.ridge(X[2:], COUNTS[2:] + 0.5, family="gamma"), 0.0).coef)
    assert np.isnan(got.fitted[0]) and np.isfinite(got.fitted[1:]).all() and np.isnan(got.residuals[:2]).all()


SEPARATING = {"x": X[:, 0], "site": np.where(np.arange(80) < 9, "none", "some")}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jl.ridge(X, np.arange(80) // 40 * 2, family="binomial"), ValueError, "2 at row 40.*0 or 1"),
        (lambda: jl.ridge(X, np.r_[np.ones(79), -1], family="poisson"), ValueError, "-1 at row 79"),
        (lambda: jl.ridge(X, np.c_[np.ones(80), np.arange(80)], family="gamma"), ValueError, "row 0 of target 1"),
        (lambda: jl.ridge(X, np.zeros(80), family="binomial"), ValueError, "y is 0 in every row"),
        (lambda: jl.ridge(X, ["a"] * 80, family="multinomial"), ValueError, "only the class 'a'"),
        (lambda: jl.ridge(X, ["a", "b"] * 39 + ["a", None], family="multinomial"), ValueError, "position 79"),
        (lambda: jl.ridge(X, X, family="multinomial"), ValueError, "one label a row"),
        (lambda: jl.ridge(X, LABELS, family="logit"), ValueError, "family must be one of"),
        (lambda: jl.ridge(X, COUNTS, family="poisson", offset=OFFSET[1:]), ValueError, "offset must have shape"),
        (lambda: jl.ridge(X, COUNTS, offset=np.r_[OFFSET[1:], -np.inf]), ValueError, "offset has an inf.*row 79"),
        (lambda: jl.families.tweedie(2), ValueError, "between 1 and 2"),
        (lambda: jl.families.huber(-1), ValueError, "delta must be positive"),
        (lambda: jl.fit(jl.ridge(X, COUNTS, family="poisson", offset=OFFSET), 0).predict(X), TypeError, "offset"),
        (lambda: jl.influence(CASES["multinomial"].model(), 0.0), TypeError, "multinomial"),
        (lambda: jl.fit(jl.ridge(X, LABELS, family="binomial"), 0).interval(X, kind="prediction"), TypeError, "kind"),
        (
            lambda: jl.additive(X, X[:, 1] > 0, map(jl.linear, range(3)), family="binomial"),
            ValueError,
            r"linear\(1\) is",
        ),
        (
            lambda: jl.penalized(X, X[:, 2] > 0, jl.Penalty(np.eye(2), [0, 1]), family="binomial"),
            ValueError,
            "Column 2 of X is unpenalised and separates",
        ),
        (
            lambda: jl.additive(
                SEPARATING, COUNTS * (np.arange(80) > 8), [jl.spline("x"), jl.factor("site")], family="poisson"
            ),
            ValueError,
            r"factor\(site\) is unpenalised and separates",
        ),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_batch_of_searches_and_a_bad_member():
    Y = np.stack([COUNTS, COUNTS[::-1], COUNTS - 1])
    batch = jax.vmap(lambda y: jl.tune(jl.ridge(X, y, family="poisson")).score)(Y)
    close(batch[:2], [jl.tune(jl.ridge(X, y, family="poisson")).score for y in Y[:2]])
    assert np.isnan(batch[2])


@pytest.mark.slow
def test_the_gradient_through_a_search():
    def best(X):
        return jl.tune(jl.ridge(X, LABELS, family="binomial")).log_lam

    direction, h = random.normal(size=X.shape), 1e-4
    close(np.vdot(jax.grad(best)(X), direction), (best(X + h * direction) - best(X - h * direction)) / (2 * h), 1e-4)


@pytest.mark.slow
def test_tuning_a_kernel_jointly():
    def build(log_scale):
        return jl.kernel_ridge(
            jl.rbf(X[:, :1], length_scale=jnp.exp(log_scale)), np.sin(3 * X[:, 0]) + OFFSET > 0, family="binomial"
        )

    best = jl.tune_jointly(build, 0.0)
    assert best.converged and best.score < jl.tune(build(0.0)).score
    close(best.score, jl.tune(build(best.params)).score, 1e-6)
    # The joint search is local, and this score has a second basin at a far higher λ. So λ moves only a little.
    for step in (-0.1, 0.1):
        nearby = build(best.params + step)
        assert all(jl.loo(nearby, best.log_lam + shift) > best.score for shift in np.linspace(-2, 2, 9))


@pytest.mark.slow
def test_a_network_trains_through_a_logistic_head(x64_off):
    inputs = np.float32(random.normal(size=(128, 4)))
    labels = jnp.asarray(inputs[:, 0] * inputs[:, 1] + 0.2 * random.logistic(size=128) > 0)

    def loss(W):
        return jl.loo(jl.ridge(jax.nn.relu(inputs @ W), labels, family="binomial"), 0.0)

    def step(carry, _):
        value, gradient = jax.value_and_grad(loss)(carry[0])
        with jax.numpy_dtype_promotion("standard"):  # as optax needs
            updates, state = optimizer.update(gradient, carry[1])
        return (carry[0] + updates, state), value

    optimizer, W = optax.adam(0.03), np.float32(random.normal(size=(4, 16)) / 2)
    losses = jax.lax.scan(step, (W, optimizer.init(W)), length=100)[1]
    assert losses.dtype == np.float32 and np.isfinite(losses).all() and losses[-1] < 0.8 * losses[0]
    close(
        losses[0],
        jl.loo(jl.ridge(np.maximum(inputs @ W, 0).astype(float), np.asarray(labels), family="binomial"), 0.0),
        1e-4,
    )
