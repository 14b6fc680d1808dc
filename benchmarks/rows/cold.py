"""First calls, and loops in which no shape comes twice. Compiling is included."""

import importlib
import itertools

import jax
import numpy as np
import optax
import psutil
from scipy.interpolate import make_smoothing_spline

import jaxloo as jl
from benchmarks.data import additive_rows, linear, noisy_sine
from benchmarks.row import Row, as_good, scaled
from benchmarks.rows.gradients import step_row
from benchmarks.rows.ridge import tuned


def lbfgs_loop(X, y):
    jax.config.update("jax_enable_x64", True)
    optimizer = optax.lbfgs()

    def quadratic(x):
        return ((X @ x - y) ** 2).mean()

    def step(_, carry):
        x, state = carry
        value, gradient = optax.value_and_grad_from_state(quadratic)(x, state=state)
        updates, state = optimizer.update(gradient, state, x, value=value, grad=gradient, value_fn=quadratic)
        return x + updates, state

    solve = jax.jit(lambda x: jax.lax.fori_loop(0, 10, step, (x, optimizer.init(x)))[0])
    return lambda: solve(np.zeros(X.shape[1]))


def first_fit(build):
    """Build, tune and predict. The answer is the mean squared residual."""
    return lambda x, y: lambda: np.mean((np.asarray(jl.tune(build(x, y)).predict(x)) - y) ** 2)


def whittaker(x, y):
    return jl.whittaker(y)


def three_groups(X, y):
    return jl.ridge(X, y, groups=np.arange(X.shape[1]) % 3)


def a_spline_for_each_column(X, y):
    return jl.additive(X, y, [jl.spline(j) for j in range(X.shape[1])])


def positions(n):
    def data(random):
        y = noisy_sine(n, regular=True)(random)[1]
        return np.arange(len(y)), y

    return data


def series_of_many_lengths(random):
    """Each is x, y, and a second y to predict."""
    xs = [(np.arange(n) + random.uniform(0, 0.8, n)) / n for n in range(600, 600 + scaled(200))]
    return [(x, *(np.sin(12 * x) + random.normal(size=(2, len(x))))) for x in xs]


def each_series(fit):
    """`fit(x, y)` gives the tuned curve as a function."""
    return lambda *series: lambda: np.mean([np.mean((np.asarray(fit(x, y)(x)) - new) ** 2) for x, y, new in series])


def subsets_of_a_table(random):
    """Each is X and y, then other rows of the same columns to predict."""
    X = random.normal(size=(1000, 30))
    y = X @ random.normal(size=30) / np.sqrt(30) + random.normal(size=1000)

    def subset():
        rows, columns = random.permutation(500)[: random.integers(250, 500)], random.permutation(30)
        columns = columns[: random.integers(5, 31)]
        return X[np.ix_(rows, columns)], y[rows], X[500:, columns], y[500:]

    return [subset() for _ in range(scaled(60))]


def each_subset(module):
    def side(*subsets):
        model = importlib.import_module(module).RidgeCV
        return lambda: np.mean([np.mean((model().fit(X, y).predict(new) - want) ** 2) for X, y, new, want in subsets])

    return side


MIXED_SMOOTHERS = [
    jl.ridge,
    three_groups,
    lambda X, y: jl.smoothing_spline(X[:, 0], y),
    whittaker,
    lambda X, y: a_spline_for_each_column(X[:, : 1 + X.shape[1] % 4], y),
    lambda X, y: jl.kernel_ridge(jl.rbf(X[:, :3]), y),
    lambda X, y: jl.local_polynomial(X[:, 0], y),
]


def tables_of_many_shapes(random):
    lengths = 60 + random.choice(scaled(1200), scaled(300), replace=False)
    tables = [random.normal(size=(n, random.integers(3, 40))) for n in lengths]
    return [(X, np.sin(2 * X[:, 0]) + random.normal(size=len(X))) for X in tables]


def what_many_shapes_leave(*tables):
    def call():
        for (X, y), build in zip(tables, itertools.cycle(MIXED_SMOOTHERS)):
            np.asarray(jl.tune(build(X, y), jl.loo).fit.fitted)
        process = psutil.Process()
        return process.memory_info().rss / 1e6, len(process.memory_maps(grouped=False))

    return call


def cold(work, data, ours, peer=None, **more):
    """Where there is a peer, the answers are errors on new data."""
    return Row(work, data, ours, peer, as_good, first_call=True, **more)


UNIT = "first-call"  # its peer's time is the unit U
ROWS = {
    "first-ridge": cold("build, tune and predict, 500×30", linear(500, 30), first_fit(jl.ridge)),
    "first-spline": cold(
        "the same, a smoothing spline on 1,000 points", noisy_sine(1000), first_fit(jl.smoothing_spline)
    ),
    "first-whittaker": cold("the same, a Whittaker smoother on 1,000 points", positions(1000), first_fit(whittaker)),
    "first-additive": cold(
        "the same, 5 splines on 500 rows", additive_rows(500, 5), first_fit(a_spline_for_each_column)
    ),
    "first-groups": cold("the same, 500×30 in 3 groups", linear(500, 30), first_fit(three_groups)),
    "first-step": step_row(256, 128, first_call=True),
    "first-step-large": step_row(4096, 256, first_call=True),
    "first-call": Row(
        "tune on 442×10, compilation included", linear(442, 10), tuned(), lbfgs_loop, lambda *_: (True, ""), True
    ),
    "lengths": cold(
        "200 smoothing splines of 600 to 799 points, one by one",
        series_of_many_lengths,
        each_series(lambda x, y: jl.tune(jl.smoothing_spline(x, y)).predict),
        each_series(make_smoothing_spline),
    ),
    "subsets": cold(
        "sklearn.RidgeCV on 60 subsets of a table's rows and columns",
        subsets_of_a_table,
        each_subset("jaxloo.sklearn"),
        each_subset("sklearn.linear_model"),
    ),
    "shapes": cold(
        "the memory held after tuning 300 shapes of 7 smoothers",
        tables_of_many_shapes,
        what_many_shapes_leave,
        wording="{:,.0f} MB resident, {:,.0f} memory maps",
    ),
}
