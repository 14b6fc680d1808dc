"""Smoothing splines and Whittaker's smoother."""

import numpy as np
import oracles
import pandas as pd
import polars as pl
import pytest
from oracles import close
from scipy.interpolate import make_smoothing_spline

import jaxloo as jl
from jaxloo._models.series import filters

N = 700
random = np.random.default_rng(0)
x = random.integers(0, 150, N).astype(float)
y = np.sin(x / 20) + 0.3 * random.normal(size=N)
w = np.where((x > 60) & (x < 75), 0, random.uniform(0.5, 2, N))


@pytest.fixture(params=["one-scan", "chunks"])
def geometry(request, monkeypatch):
    if request.param == "chunks":
        monkeypatch.setattr(filters, "_ONE_SCAN", 0)


def test_spline_with_ties_and_gaps(geometry):
    smoother, new = jl.smoothing_spline(x, y, weights=w), np.linspace(-20, 170, 77)
    fit = jl.fit(smoother, 5.0)
    close(fit.predict(new), oracles.spline(x, y[:, None], w, np.exp(5), new)[:, 0])
    rows = [0, 1, int(x.argmin()), int(w.argmin())]
    want = [y[i] - oracles.spline(x, y[:, None], w * (np.arange(N) != i), np.exp(5), x[[i]]).item() for i in rows]
    close(jl.loo_residuals(smoother, 5.0)[np.array(rows)], want)
    for derivative in (1, 2):
        slope = (
            fit.predict(new + 1e-5, derivative=derivative - 1) - fit.predict(new - 1e-5, derivative=derivative - 1)
        ) / 2e-5
        close(fit.predict(new, derivative=derivative), slope, 1e-5)


def test_near_ties_are_like_ties():
    jittered = jl.smoothing_spline(x + 1e-11 * random.normal(size=N), y, weights=w)
    close(jl.loo_residuals(jittered, 5.0), jl.loo_residuals(jl.smoothing_spline(x, y, weights=w), 5.0))


def test_no_penalty_interpolates():
    knots, new = np.cumsum(random.uniform(0.5, 1, 12)), np.linspace(1, 6, 9)
    smoother = jl.smoothing_spline(knots, y[:12])
    close(jl.fit(smoother, -np.inf).predict(new), make_smoothing_spline(knots, y[:12], lam=0)(new))
    assert jl.loo(smoother, -np.inf) == np.inf and jl.gcv(smoother, -np.inf) == np.inf


DATES = np.datetime64("2024-03-01", "ns") + (x * 3600).astype("m8[s]")


@pytest.mark.parametrize(
    "times",
    [
        1.7e9 + 3600 * x,
        x * 1e-12,
        DATES,
        DATES.astype(np.int64),
        pd.Series(DATES).dt.tz_localize("UTC").dt.tz_convert("America/New_York"),
        pd.DatetimeIndex(DATES),
        pl.Series(DATES),
        DATES.astype("M8[us]").tolist(),
    ],
    ids=["epoch", "tiny", "numpy", "nanoseconds", "zoned", "index", "polars", "python"],
)
def test_units_of_x_do_not_matter(times):
    want = jl.tune(jl.smoothing_spline(x, y, weights=w)).fit.fitted
    close(jl.tune(jl.smoothing_spline(times, y, weights=w)).predict(times), want, 1e-5)


@pytest.mark.slow
def test_the_search_reaches_heavy_smoothing():
    many = random.uniform(size=50_000)
    best = jl.tune(jl.smoothing_spline(many, np.sin(12 * many) + random.normal(size=len(many))))
    assert best.converged and 10 < best.df < 40


@pytest.mark.parametrize(("order", "geometry"), [(2, "chunks"), (3, "one-scan")], indirect=["geometry"])
def test_whittaker(order, geometry):
    gaps = np.where(np.abs(np.arange(N) - 300) < 40, 0, w)
    fit = jl.fit(jl.whittaker(np.where(gaps > 0, y, np.nan), order=order, weights=gaps), 8.0)
    want = oracles.whittaker(np.pad(y, 3), np.pad(gaps, 3), np.exp(8), order)
    close(fit.predict(np.arange(-3, N + 3)), want, 1e-8)


@pytest.mark.slow
def test_a_buffer_cures_undersmoothing():
    """With correlated noise, neighbours predict a row's noise, and plain LOO rewards following it."""
    t = np.arange(400)
    truth = np.sin(t / 40)
    smoother = jl.whittaker(truth + 0.2 * np.convolve(random.normal(size=405), np.ones(6), "valid"))
    plain, buffered = jl.tune(smoother, jl.loo), jl.tune(smoother, jl.fold_cv, folds=t, buffer=8)
    assert plain.df > 100 and buffered.df < 25
    assert np.mean((buffered.fit.fitted - truth) ** 2) < np.mean((plain.fit.fitted - truth) ** 2) / 2
