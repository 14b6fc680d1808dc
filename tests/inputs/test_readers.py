"""Byte orders, masks, indexes and dates give the results of clean data, or an error that names the cause."""

import datetime
import decimal

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracles import close

import jaxloo as jl
from jaxloo import _inputs as inputs
from jaxloo._inputs.axis import read_covariate

N = 20
random = np.random.default_rng(0)
X = random.integers(0, 9, (N, 3)).astype(float)
X[:, 2] = X[:, 2] > 4
y = X[:, 0] + random.normal(size=N)
FRAME, FOLDS, SHUFFLE = pd.DataFrame(X, columns=list("abc")), np.arange(N) % 4, random.permutation(N)
MASK = np.arange(N) == 3
TIMES = pd.date_range("2024-03-30 23:59:59.999999", periods=N, freq="130ns")
DAYS = pd.Series(pd.to_datetime(np.arange(N) % 3, unit="D"))

HOLDERS = {
    "big-endian": X.astype(">f8"),
    "big-endian integers": X.astype(">i4"),
    "big-endian frame": pd.DataFrame(X.astype(">f8"), columns=list("abc")),
    "long double": X.astype(np.longdouble),
    "long double frame": FRAME.astype(np.longdouble),
    "float16": X.astype(np.float16),
    "float16 columns": FRAME.astype({"a": np.float16}),
    "sparse dummies": FRAME.assign(c=pd.get_dummies(FRAME.c, sparse=True)[1.0]),
    "sparse numbers": FRAME.astype(pd.SparseDtype(float, 0)),
    "decimals": FRAME.assign(a=FRAME.a.map(decimal.Decimal)),
    "nothing masked": np.ma.masked_equal(X, -1),
}


@pytest.fixture(scope="module")
def fits():
    terms = [jl.linear(0), jl.linear(1), jl.factor(2)]
    return jl.fit(jl.ridge(X, y), 0.0), jl.fit(jl.additive(X, y, terms))


@pytest.mark.parametrize("holder", HOLDERS)
def test_fitting_and_predicting_read_alike(holder, fits):
    close(jl.fit(jl.ridge(HOLDERS[holder], y), 0.0).coef, fits[0].coef)
    for fit in fits:
        close(fit.predict(HOLDERS[holder]), fit.fitted)


def test_other_big_endian_arguments():
    close(jl.rbf(X.astype(">f8"), X.astype(">i8"), length_scale=np.array(3, ">f8")), jl.rbf(X, length_scale=3.0))
    smoother = jl.ridge(X, y.astype(">f8"))
    close(jl.loo(smoother, np.array(1, ">f8")), jl.loo(jl.ridge(X, y), 1.0))


def test_long_integers_are_not_wrapped(x64_off):
    fit = jl.fit(jl.ridge(X.astype("f4"), y.astype("f4")), 0.0)
    close(fit.predict(2**33 * X.astype(int)), fit.predict(2.0**33 * X))


@pytest.mark.parametrize(
    "times",
    [
        TIMES,
        TIMES.to_series(),
        TIMES.array,
        list(TIMES),
        TIMES.to_series().astype(object),
        TIMES.to_frame(),
        TIMES.to_numpy().astype(">M8[ns]"),
        pl.Series(TIMES.to_numpy()),
        TIMES.tz_localize("Asia/Tokyo"),
        list(TIMES.tz_localize("Asia/Tokyo")),
        TIMES - TIMES[0],
        list(TIMES - TIMES[0]),
    ],
    ids=lambda times: type(times).__name__,
)
def test_nanoseconds_survive(times):
    distances = read_covariate("x", times, None, refuse_sentinels=False).distances
    close(distances - distances[0], 130e-9 * np.arange(N))


def test_long_integers_in_a_series_keep_their_digits():
    distances = read_covariate("x", pd.Series(2**60 + np.arange(N)), None, refuse_sentinels=False).distances
    close(distances - distances[0], np.arange(N, dtype=float))


def test_a_far_first_row_costs_the_others_nothing():
    x = np.r_[1e20, X[1:, 0]]
    close(np.diff(read_covariate("x", x, None, refuse_sentinels=False).distances[1:]), np.diff(x[1:]))
    close(jl.rbf(x)[1:, 1:], jl.rbf(x[1:]))
    close(jl.matern(x.astype("f4"))[0], np.eye(N)[0])


def test_time_zones():
    naive = pd.Series(pd.date_range("2024-03-30", periods=N, freq="7h"))
    zoned = naive.dt.tz_localize("UTC")
    axis, distances, _, _ = read_covariate("x", zoned, None)
    elsewhere = zoned.dt.tz_convert("Europe/Oslo")
    for same in (elsewhere, list(elsewhere.dt.to_pydatetime()), axis.values_at(distances)):
        close(axis.measure("new", same), distances)
    with pytest.raises(TypeError, match="no time zone, but.*a time zone"):
        axis.measure("new", naive)
    with pytest.raises(TypeError, match="a time zone, but.*no time zone"):
        read_covariate("x", naive, None).axis.measure("new", zoned)
    with pytest.raises(TypeError, match="mixes"):
        read_covariate("x", [naive[0], zoned[1]], None)


def test_a_factor_of_dates_in_any_unit():
    fit = jl.fit(jl.additive({"day": DAYS.dt.as_unit("us")}, y, [jl.factor("day")]))
    same = [DAYS.dt.as_unit("ns"), DAYS.dt.date, list(DAYS), DAYS.to_numpy("M8[D]"), DAYS.astype("category")]
    for days in [*same, pl.Series(list(DAYS.dt.date))]:
        close(fit.predict({"day": days}), np.array([y[day == DAYS].mean() for day in DAYS]))
    assert jl.factor("day", levels=DAYS.to_numpy("M8[ns]")) == jl.factor("day", levels=list(DAYS.dt.date))
    with pytest.raises(ValueError, match="does not know"):
        fit.predict({"day": DAYS.dt.tz_localize("Asia/Tokyo")})
    assert len(set(inputs.read_labels("x", TIMES, N)[0])) == N


@pytest.mark.parametrize(
    "call",
    [
        lambda: jl.additive(np.ma.array(X, mask=MASK[:, None] & [True, False, False]), y, [jl.spline(0)]),
        lambda: jl.additive({"g": np.ma.array(np.array(list("ab") * 10), mask=MASK)}, y, [jl.factor("g")]),
        lambda: jl.additive({"g": pd.Series(FOLDS, dtype="Int64").mask(MASK)}, y, [jl.factor("g")]),
        lambda: jl.additive({"g": ["a", "b", "a", np.nan] * 5}, y, [jl.factor("g")]),
        lambda: jl.additive({"g": DAYS.mask(MASK)}, y, [jl.factor("g")]),
        lambda: jl.ridge(list(np.ma.array(X, mask=MASK[:, None] & [True, False, False])), y),
        lambda: jl.ridge(FRAME.assign(a=FRAME.a.astype(object).mask(MASK, pd.NA)), y),
        lambda: jl.smoothing_spline(np.ma.array(TIMES.to_numpy(), mask=MASK), y),
        lambda: jl.smoothing_spline(TIMES.where(~MASK), y),
        lambda: jl.smoothing_spline(list(TIMES.where(~MASK)), y),
        lambda: jl.smoothing_spline([None if m else datetime.date(2024, 1, 1 + i) for i, m in enumerate(MASK)], y),
        lambda: jl.smoothing_spline(pl.Series(TIMES.where(~MASK).to_numpy()), y),
        lambda: jl.fold_cv(jl.ridge(X, y), 0.0, np.ma.array(FOLDS, mask=MASK)),
    ],
)
def test_a_missing_value_is_named(call):
    with pytest.raises(ValueError, match="missing.* (row|position) 3"):
        call()


def test_a_gap_in_a_series_points_to_weights():
    with pytest.raises(ValueError, match="row 3; give its row weight zero"):
        jl.whittaker(np.where(MASK, np.nan, y))


def test_shuffled_indexes(fits):
    shuffled, target, folds = FRAME.iloc[SHUFFLE], pd.Series(y).iloc[SHUFFLE], pd.Series(FOLDS)
    smoother = jl.ridge(shuffled, target)
    close(jl.fold_cv(smoother, 0.0, folds.iloc[SHUFFLE]), jl.fold_cv(smoother, 0.0, FOLDS[SHUFFLE]))
    for call in [
        lambda: jl.fold_cv(smoother, 0.0, folds),
        lambda: jax.jit(lambda log_lam: jl.fold_cv(smoother, log_lam, folds))(0.0),
        lambda: jl.tune(jl.ridge(X, pd.Series(y)), jl.fold_cv, folds=folds.iloc[SHUFFLE]),
        lambda: jl.additive({"a": FRAME.a, "b": shuffled.b}, y, [jl.linear("a"), jl.linear("b")]),
        lambda: jl.additive({"a": FRAME.a}, target, [jl.linear("a")]),
        lambda: fits[1].predict({0: FRAME.a, 1: shuffled.b, 2: FRAME.c}),
    ]:
        with pytest.raises(ValueError, match="index"):
            call()
