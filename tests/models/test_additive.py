import dataclasses

import jax
import numpy as np
import oracles
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from oracles import close
from scipy.linalg import block_diag
from sklearn.datasets import load_diabetes

import jaxloo as jl
from jaxloo import plot
from jaxloo._core.tree import namespace
from jaxloo._models.additive import design
from jaxloo._models.additive.protocol import Size, Term

N = 200
random = np.random.default_rng(0)
DATA = pd.DataFrame({"a": random.uniform(size=N), "b": random.normal(size=N), "g": random.choice(list("xyz"), N)})
y = (np.sin(4 * DATA.a) * DATA.b + (DATA.g == "y") * DATA.a + 0.2 * random.normal(size=N)).to_numpy()
A, B = (oracles.b_splines(DATA[c].to_numpy(), 5, DATA[c].to_numpy()) for c in "ab")
LEVELS, D = pd.get_dummies(DATA.g).to_numpy(float), oracles.second_differences(5)

# From mgcv_reference.R: each spline's df, then at the first three rows the fit, s5's effect and its error.
MGCV = {
    jl.gcv: (
        [2.915088119, 3.183475885],
        [209.41210615, 73.44618621, 187.00309175],
        [17.63714425, -43.55739158, 3.16363524],
        [3.269475889, 5.814607568, 2.782931330],
    ),
    jl.reml: (
        [2.878069469, 3.122418853],
        [209.2452749, 73.4326463, 187.1007696],
        [17.494615230, -43.555327794, 3.128875923],
        [3.229083290, 5.790547763, 2.749229630],
    ),
}


@pytest.mark.parametrize("criterion", MGCV, ids=["gcv", "reml"])
def test_agrees_with_mgcv(criterion):
    X, target = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    terms = [jl.spline("age"), jl.spline("s5"), jl.linear("bmi"), jl.factor("sex")]
    fit = jl.tune(jl.additive(X, target, terms), criterion).fit
    ours = (list(fit.term_df.values())[:2], fit.fitted[:3], *fit.partial("spline(s5)", X[:3]))
    for got, want in zip(ours, MGCV[criterion], strict=True):
        close(got, want, 1e-4)


def literal(columns, roots):
    X = np.column_stack(columns)
    return oracles.regression(X, y, np.ones(N), [block_diag(*roots)], X)


def test_a_tensor_beside_its_main_effect_and_a_random_effect():
    smoother = jl.additive(DATA, y, [jl.tensor("a", "b"), jl.spline("a", k=5), jl.factor("g", random=True)])
    fit = jl.fit(smoother, 2 * np.log([0.1, 0.2, 3, 4]))
    tensor_root = np.vstack([0.1 * np.kron(D, np.eye(5)), 0.2 * np.kron(np.eye(5), D)])
    close(
        fit.fitted,
        literal([(A[:, :, None] * B[:, None]).reshape(N, -1), A, LEVELS], [tensor_root, 3 * D, 4 * np.eye(3)]),
    )
    close(fit.intercept + sum(fit.partial(term).effect for term in fit.terms), fit.fitted)
    close(1 + sum(fit.term_df.values()), fit.df)
    assert max(fit.partial(term).standard_error.max() for term in fit.terms) < 5


def test_a_curve_for_each_level():
    terms = [jl.spline("a", k=5, by="g"), jl.linear("a")]
    fit = jl.fit(jl.additive(pl.DataFrame(DATA.to_dict("list")), y, terms), 2 * np.log([1, 2, 3]))
    close(fit.predict(DATA[["g", "a"]]), literal([A * level[:, None] for level in LEVELS.T], [D, 2 * D, 3 * D]))
    with pytest.raises(ValueError, match=r"'g' has levels.*\['w'\]"):
        fit.predict(DATA.replace("x", "w"))
    with pytest.raises(ValueError, match="no column 'g'"):
        fit.predict(DATA[["a"]])


def test_beyond_the_data():
    fit = jl.fit(jl.additive(DATA, y, [jl.spline("a", period=(0, 1)), jl.spline("b")]), 0.0)
    cyclic = fit.partial(0, np.array([0, 0.3, 1, 5.3])).effect
    close(cyclic[2:], cyclic[:2])
    steps = np.diff(fit.partial(1, DATA.b.max() + np.array([-1e-6, 0, 1, 2, 3])).effect)
    close(steps * [1e6, 1, 1, 1], np.full(4, steps[-1]), 1e-4)


def test_dates():
    dated = DATA.assign(a=pd.Timestamp("2030-01-01") + pd.to_timedelta(DATA.a, unit="h"))
    close(*(jl.fit(jl.additive(data, y, [jl.spline("a")]), 0.0).predict(data) for data in (dated, DATA)))


@pytest.mark.slow
def test_a_traced_factor_with_its_levels_listed():
    table = np.column_stack([DATA.a, LEVELS.argmax(axis=1)])

    def score(table):
        return jl.gcv(jl.additive(table, y, [jl.spline(0, k=5), jl.factor(1, levels=[0, 1, 2])]), 0.0)

    scores = jax.vmap(score)(np.stack([table, table + [0, 1]]))
    close(scores[0], score(table))
    assert np.isnan(scores[1])


def test_by_takes_a_factor():
    assert jl.tensor(jl.spline("a", 5, by="g"), "b") == jl.tensor("a", "b", by="g")
    with pytest.raises(ValueError, match="one by"):
        jl.tensor(jl.spline("a", by="g"), "b", by="h")
    dose = LEVELS @ [0.5, 1, 2]
    for measured in (DATA.b, dose, np.arange(N)):
        with pytest.raises(ValueError, match="by='g'.*tensor"):
            jl.additive(DATA.assign(g=measured), y, [jl.spline("a", by="g")])
    terms = [jl.spline("a", k=5, by="g"), jl.linear("a")]
    for levels, listed in [(2 * dose, []), (pd.Categorical(dose), []), (dose, [jl.factor("g")])]:
        assert jl.additive(DATA.assign(g=levels), y, terms + listed).penalty_shape == (3,)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Waves(Term):
    """A line and sines in the column less its weighted mean, with a penalty on the sines that depends on the data."""

    count: int

    @property
    def name(self):
        return f"waves({self.numeric[0]})"

    def size(self, levels):
        return Size(1 + self.count, 1)

    def learn(self, rows, origins, w):
        mean = w @ rows.numbers[0] / w.sum()
        return mean, w @ (rows.numbers[0] - mean) ** 2 / w.sum()

    def basis(self, learnt, rows):
        x = rows.numbers[0] - learnt[0]
        return namespace(x).stack([x, *(namespace(x).sin(5 * j * x) for j in range(1, 1 + self.count))], axis=1)

    def penalties(self, learnt, levels):
        return [(self.name, jl.Penalty(learnt[1] * np.eye(self.count), slice(1, None)))]

    def kept(self, levels, lines):
        return range(0 if lines.claim(self.numeric) else 1, 1 + self.count)


def test_a_new_kind_of_term_is_one_class():
    terms = [Waves(numeric=("a",), count=3), Waves(numeric=("b",), count=3), jl.linear("b")]
    a, b = (DATA[c].to_numpy() - DATA[c].mean() for c in "ab")
    columns = [a, b, *(np.sin(5 * np.outer(x, [1, 2, 3])) for x in (a, b))]
    roots = [np.zeros((1, 2)), 2 * a.std() * np.eye(3), 3 * b.std() * np.eye(3)]

    def fitted(a):
        return jl.fit(jl.additive({"a": a, "b": b}, y, terms), 2 * np.log([2, 3])).fitted

    fit = jl.fit(jl.additive(DATA, y, terms), 2 * np.log([2, 3]))
    assert fit.terms == ("waves(a)", "waves(b)", "linear(b)") and fit.coef.shape == (4 + 3 + 1,)
    close(fit.predict(DATA[:9]), literal(columns, roots)[:9])
    close(fit.intercept + sum(fit.partial(term).effect for term in terms), fit.fitted)
    assert len(plot.partial(fit, "waves(b)", ax=Figure().subplots()).lines) == 1
    traced, slope = jax.jit(lambda a: jax.jvp(fitted, (a,), (a,)))(a)
    close(traced, fit.fitted)
    close(slope, (fitted(1.00001 * a) - fitted(0.99999 * a)) / 2e-5, 1e-6)


def mixed(rows):
    data = DATA.assign(c=DATA.a * DATA.b)[:rows]
    terms = [jl.spline("a", k=5), jl.spline("b", k=5), jl.spline("c", k=5, cyclic=True, by="g")]
    return data, jl.additive(data, y[:rows], terms)


def test_small_data_compiles_only_its_first_fit(compilations):
    jl.fit(mixed(N)[1], np.zeros(5))
    compilations.clear()
    data, smoother = mixed(N - 3)
    fit = jl.fit(smoother, np.zeros(5))
    predictions, effects = fit.predict(data[:7]), [fit.partial(term, data[:7]).effect for term in fit.terms]
    own = fit.partial(2).effect
    assert not compilations
    close(predictions, np.asarray(fit.fitted)[:7])
    close(np.sum(effects, axis=0) + float(fit.intercept), predictions)
    close(effects[2], np.asarray(own)[:7])


def test_a_large_model_matrix_is_the_same(monkeypatch, compilations):
    data, smoother = mixed(N)
    new, fit = data.assign(a=3 * data.a - 1), jl.fit(smoother, np.zeros(5))
    small = smoother.model.X, fit.predict(new), *fit.partial(1, new)
    monkeypatch.setattr(design, "NUMPY_NUMBERS", 0)
    large = mixed(N)[1].model.X, fit.predict(new), *fit.partial(1, new)
    assert {"jit(_built)", "jit(_predict)", "jit(_partial)"} <= set(compilations)
    for got, want in zip(large, small, strict=True):
        close(got, want)


def test_like_terms_share_their_code():
    def products(count):
        terms = [jl.spline(j, k=5) for j in range(count)]
        fit = jl.fit(jl.additive(np.random.default_rng(0).normal(size=(N, count)), y, terms), np.zeros(count))
        return jax.jit(fit.predict).lower(np.zeros((3, count))).as_text().count("dot_general")

    assert products(2) == products(6)
