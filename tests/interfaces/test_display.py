"""What a tuned result prints, progress bars, and plots."""

import io

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from oracles import close

import jaxloo as jl
from jaxloo import plot

random = np.random.default_rng(0)
NAME = r"cost $\oops$"
DATA = pd.DataFrame({NAME: random.uniform(size=60), "site\n": random.choice(["$a", r"$\b$", "c"], 60)})
DATA.loc[9, NAME] = 300
y = np.sin(5 * DATA[NAME]) + random.normal(0, 0.1, 60)


@pytest.fixture(scope="module")
def best():
    return jl.tune(jl.additive(DATA, y, [jl.spline(NAME, k=5), jl.factor("site\n", random=True)]), history=True)


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.savefig(io.BytesIO())


def test_table(best):
    lines = repr(best).splitlines()
    assert len(lines) == 5 and f"GCV {best.score:.6g}" in lines[0] and "converged" in lines[0]
    assert NAME in lines[2] and f"{best.fit.term_df[f'spline({NAME})']:.2f}" in lines[2]
    assert lines[4] == "rows with leverage above 0.99: 9"


def test_progress(capsys):
    smoother = jl.ridge(random.normal(size=(60, 2)), y)
    traces = []

    def criterion(smoother, log_lam):
        traces.append(None)
        return jl.gcv(smoother, log_lam)

    steps, count = jl.tune(smoother, criterion, progress=True).steps, len(traces)
    assert f"{steps}step" in capsys.readouterr().err
    jl.tune(smoother, criterion, progress=True)
    assert len(traces) == count
    assert "callback" not in jax.jit(jl.tune).lower(smoother).as_text()


def test_path(best, ax):
    assert plot.path(best.smoother, [0.0, -2, 3], ax=ax) is ax
    close(ax.lines[0].get_ydata(), jl.path(best.smoother, [-2.0, 0, 3], jl.loo).scores)


def test_surface_and_convergence(best, ax):
    close(plot.surface(best, ax=ax).lines[-1].get_xydata()[0], best.log_lam)
    assert len(plot.convergence(best, ax=Figure().subplots()).lines[0].get_ydata()) == best.steps


def test_leverage(best, ax):
    close(
        plot.leverage(best.smoother, best.log_lam, ax=ax).lines[1].get_xdata(), jl.hat_diag(best.smoother, best.log_lam)
    )


def test_partial_keeps_names_as_text(best, ax):
    assert [label.get_text() for label in plot.partial(best, 1, ax=ax).get_xticklabels()] == [r"$\b$", "$a", "c"]
    close(plot.partial(best, 0, ax=ax).lines[-1].get_ydata()[-1], best.fit.partial(0).effect[9])
    assert ax.get_xlabel() == NAME


def test_only_a_score_with_a_standard_error_has_a_band(best, ax):
    grid = [-2.0, 0, 3]
    assert not plot.path(best.smoother, grid, jl.gcv, ax=ax).collections
    band = plot.path(best.smoother, grid, ax=ax).collections[0].get_paths()[0].vertices[:, 1]
    scores, errors = (np.asarray(jl.path(best.smoother, grid, f).scores) for f in (jl.loo, jl.loo_error))
    close([band.min(), band.max()], [np.min(scores - errors), np.max(scores + errors)])


def test_partial_of_levels_and_of_a_tensor(ax):
    data = {"u": random.uniform(size=60), "v": random.uniform(size=60), "g": np.arange(60) % 2}
    fit = jl.fit(jl.additive(data, y, [jl.spline("u", k=4, by="g"), jl.tensor("u", "v", k=4)]), 0.0)
    assert [text.get_text() for text in plot.partial(fit, 0, ax=ax).get_legend().get_texts()] == ["g = 0", "g = 1"]
    close(ax.lines[1].get_ydata(), fit.partial(0, {"u": ax.lines[1].get_xdata(), "g": [1] * 200}).effect)
    assert plot.partial(fit, 1, ax=Figure().subplots()).get_ylabel() == "v"
