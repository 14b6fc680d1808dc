"""Terms beyond plain splines, and a random effect with many levels."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pandas as pd
import pytest
from oracles import close
from scipy.linalg import block_diag

import jaxloo as jl
from jaxloo._models.additive import model

N = 150
random = np.random.default_rng(1)
DATA = pd.DataFrame(
    {
        "x": random.uniform(size=N),
        "z": 3 + random.normal(size=N),
        "g": random.choice(list("abc"), N),
        "h": random.choice([10, 20], N),
        "id": random.integers(25, size=N),
    }
)
DATA["y"] = np.sin(4 * DATA.x) * DATA.z + (DATA.g == "b") * DATA.z + np.cos(DATA.id) + 0.3 * random.normal(size=N)
DATA["count"] = random.poisson(np.exp(DATA.y / 4))
x, z, y = (DATA[c].to_numpy() for c in "xzy")
B, D = oracles.b_splines(x, 6, x), oracles.second_differences(6)
G, H, ID = (pd.get_dummies(DATA[c]).to_numpy(float) for c in ("g", "h", "id"))


def literal(columns, roots):
    X = np.column_stack(columns)
    return oracles.regression(X, y, np.ones(N), [block_diag(*roots)], X)


def free(count):
    return np.zeros((1, count))


@pytest.mark.parametrize(
    ("terms", "log_lam", "columns", "roots"),
    [
        ([jl.spline("x", 6, times="z"), jl.linear("z")], [0], [z[:, None] * B], [D]),
        (
            [jl.spline("x", 6, times="z", by="h")],
            [0, 0],
            [H, *(z[:, None] * level[:, None] * B for level in H.T)],
            [free(2), D, D],
        ),
        ([jl.linear("z", by="g"), jl.linear("z")], None, [G, G * z[:, None]], [free(6)]),
        ([jl.linear("z", by="id", random=True), jl.linear("z")], [0], [ID * z[:, None], z], [np.eye(25), free(1)]),
        ([jl.factor(["g", "h"]), jl.factor("h"), jl.factor("g")], None, [G * H[:, :1], G * H[:, 1:]], [free(6)]),
        ([jl.factor(["g", "h"], random=True)], [0], [G * H[:, :1], G * H[:, 1:]], [np.eye(6)]),
    ],
)
def test_each_term_is_its_definition(terms, log_lam, columns, roots):
    fit = jl.fit(jl.additive(DATA, "y", terms), log_lam)
    close(fit.predict(DATA[::-1])[::-1], literal(columns, roots))
    close(fit.intercept + sum(fit.partial(term).effect for term in fit.terms), fit.fitted)
    assert len(fit.named_coef) == len(fit.coef) and np.linalg.eigvalsh(fit.covariance).min() > 0


def test_names_and_finding_a_term_by_its_column():
    terms = [jl.spline("x", 5), jl.factor("g"), jl.factor(["g", "h"]), jl.linear("z")]
    best = jl.tune(jl.additive(DATA, "y", terms))
    crossed = [f"factor(g, h)[{g}, 20]" for g in "abc"]
    assert list(best.fit.named_coef)[4:] == ["factor(g)[b]", "factor(g)[c]", *crossed, "linear(z)"]
    assert best.fit.term("x") == terms[0]
    with pytest.raises(ValueError, match=r"one of \('factor\(g\)', 'factor\(g, h\)'\)"):
        best.fit.partial("g")
    close(jl.influence(best).cooks_distance, jl.influence(best.smoother, best.log_lam).cooks_distance)
    close(jl.fold_cv(best, DATA.id), jl.fold_cv(best.smoother, best.log_lam, DATA.id))


def test_select_lets_a_term_vanish():
    data = DATA.assign(noise=np.random.default_rng(3).normal(size=N))
    best = jl.tune(
        jl.additive(data, "y", [jl.spline("x"), jl.spline("noise"), jl.tensor("z", "id", k=4)], select=True), jl.reml
    )
    assert best.smoother.penalty_names[:2] == ("spline(x)", "spline(x) null space") and len(best.lam) == 7
    assert best.fit.term_df["spline(noise)"] < 0.01 and best.fit.term_df["spline(x)"] > 2
    close(jl.df(best.smoother, np.full(7, np.inf)), 1.0)


def test_a_random_effect_is_uncentred_and_zero_for_a_new_level():
    fit = jl.fit(jl.additive(DATA, "y", [jl.spline("x", 6), jl.factor("id", random=True)]), [0.0, 1.0])
    effects = oracles.coefficients(np.c_[B, ID], y, np.ones(N), [block_diag(D, np.exp(0.5) * np.eye(25))])[1][6:]
    close(fit.partial("id", np.arange(26)).effect, np.r_[effects, 0])
    stranger = DATA.assign(id=-1)
    close(fit.predict(stranger), fit.fitted - ID @ effects)
    close(fit.predict(DATA[["x"]], exclude=["id"]), fit.predict(stranger))
    close(fit.standard_error(DATA[["x"]], exclude="factor(id)"), fit.standard_error(stranger))
    close(fit.predict(DATA[["id"]], exclude=[0]), fit.intercept + ID @ effects)


def test_a_thin_plate_does_not_depend_on_the_origin_or_the_orientation():
    turned = DATA.assign(x=1e6 + 0.6 * x + 0.8 * z, z=0.8 * x - 0.6 * z)
    fits = [jl.tune(jl.additive(data, "y", [jl.thin_plate("x", "z", k=12)])).predict(data) for data in (DATA, turned)]
    close(*fits, 1e-6)
    with pytest.raises(ValueError, match="only 2 distinct"):
        jl.additive(DATA, "y", [jl.thin_plate("h")])
    with pytest.raises(ValueError, match="on a line"):
        jl.additive(DATA.assign(z=2 * x), "y", [jl.thin_plate("x", "z")])
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.eval_shape(lambda x: jl.additive({"x": x}, y, [jl.thin_plate("x")]), x)


W = np.where(np.arange(N) % 11 == 0, 0, random.uniform(0.5, 2, N))
MIXED = {
    "gaussian": ("y", [jl.spline("x", 6), jl.factor("id", random=True), jl.factor("g", random=True)], "gaussian"),
    "alone": ("y", [jl.factor("id", random=True)], "gaussian"),
    "slopes": ("count", [jl.linear("z", by="id", random=True), jl.linear("z"), jl.spline("x", 6)], "poisson"),
}


@pytest.fixture(params=MIXED)
def both_routes(request, monkeypatch):
    """Builders of the same model, with the factor eliminated and with its columns."""
    name, terms, family = MIXED[request.param]

    def builder(threshold):
        def build(data=DATA, w=W):
            monkeypatch.setattr(model, "MANY_LEVELS", threshold)
            return jl.additive(data, name, terms, weights=w, family=family, offset=x / 3)

        return build

    return builder(10), builder(1000)


def test_a_large_factor_gives_what_its_columns_do(both_routes):
    new = DATA.assign(id=DATA.id + 2)

    def results(smoother):
        log_lam = np.linspace(0.5, -0.5, smoother.penalty_count)
        fit, rows = jl.fit(smoother, log_lam), jl.influence(smoother, log_lam)
        return (
            [
                f(smoother, log_lam)
                for f in (jl.loo, jl.gcv, jl.reml, jl.hat_diag, jl.loo_residuals, jl.loo_predictions)
            ],
            (fit.fitted, fit.df, fit.scale, fit.coef, fit.intercept, fit.covariance, fit.term_df, list(fit.named_coef)),
            (fit.predict(new, 0), fit.standard_error(new), fit.predict(new, 0, exclude=[0] * (len(fit.terms) > 1))),
            (fit.partial("id", new), rows.cooks_distance, rows.studentized),
        )

    eliminated, columns = (build() for build in both_routes)
    assert eliminated.levels is not None and eliminated.penalty_names == columns.penalty_names
    for got, want in zip(*(jax.tree.leaves(results(smoother)) for smoother in (eliminated, columns)), strict=True):
        assert got == want if isinstance(got, str) else close(got, want, 1e-8) is None


@pytest.mark.slow
def test_a_large_factor_compiled(both_routes):
    def total(build, log_lam, x, w):
        smoother = build({**{c: DATA[c].to_numpy() for c in DATA}, "x": x}, w * np.sign(W))
        folds = jl.fold_cv(smoother, log_lam, np.arange(N) % 4)
        return (
            jl.loo(smoother, log_lam)
            + jl.reml(smoother, log_lam)
            + folds
            + jnp.sin(jl.fit(smoother, log_lam).fitted).mean()
        )

    log_lam = np.zeros(both_routes[0]().penalty_count)
    got, want = (
        jax.jit(jax.value_and_grad(total, (1, 2, 3)), static_argnums=0)(build, log_lam, x, W) for build in both_routes
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-9), got, want)
    for criterion in (jl.reml, jl.loo):
        got, want = (jl.tune(build(), criterion) for build in both_routes)
        close(got.score, want.score, 1e-7)
        assert "id" in repr(got)
