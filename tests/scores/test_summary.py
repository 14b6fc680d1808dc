"""Reports on real data against mgcv's, and the tests behind them."""

import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.stats
import statsmodels.api as sm
from oracles import close

import jaxloo as jl
from jaxloo._models.additive import model
from jaxloo._scores.significance import tail

SCHOOLS = sm.datasets.star98.load_pandas().data.eval("y = NABOVE / (NABOVE + NBELOW)")
FIRMS = sm.datasets.grunfeld.load_pandas().data.eval("y = log(invest)").eval("value = log(value)")
COUPLES = sm.datasets.fair.load_pandas().data[::8].eval("y = affairs > 0")
RANDOM = [jl.spline("value"), jl.factor("firm", random=True), jl.factor("year", random=True)]
PLATES = [("PERHISP", "PERASIAN"), ("LOWINC",)]
MODELS = {
    "splines": (SCHOOLS, [*map(jl.spline, ["LOWINC", "PERASIAN", "PERSPENK", "PTRATIO"]), jl.linear("PCTCHRT")], {}),
    "thin-plate": (
        SCHOOLS,
        [*(jl.thin_plate(*c) for c in PLATES), jl.thin_plate("PCTAF", "PTRATIO", "AVYRSEXP", k=25)],
        {},
    ),
    "varying": (SCHOOLS, [jl.spline("LOWINC", times="AVYRSEXP"), jl.spline("PCTAF")], {}),
    "select": (SCHOOLS, list(map(jl.thin_plate, ["LOWINC", "AVSALK", "PCTYRRND"])), {"select": True}),
    "random": (FIRMS, RANDOM, {}),
    "binomial": (
        COUPLES,
        [jl.spline("age", 5), jl.spline("yrs_married", 6), jl.factor("occupation")],
        {"family": "binomial"},
    ),
}
# From mgcv_reports.R. Its p-values are good to about 1e-6, and a smaller one shows as 0.
MGCV = {
    "splines": {
        "link": [0.527321, 0.131061, 0.23917],
        "error": [0.0147017, 0.0245825, 0.0113068],
        "df": [2.92928, 1, 2.43571, 1],
        "p": [0, 3.55048e-07, 0.00987679, 0.143258, 0.061909],
        "explained": [0.764788],
        "aic": [-583.989],
        "scale": [0.00821121],
    },
    "thin-plate": {
        "link": [0.561194, 0.106588, 0.204608],
        "error": [0.0185958, 0.0343036, 0.0193074],
        "df": [2, 3.52227, 10.9416],
        "p": [0, 0, 0.00125033],
        "explained": [0.797855],
        "aic": [-613.697],
        "scale": [0.007257],
    },
    "varying": {
        "link": [0.510975, 0.217257, 0.258283],
        "error": [0.0171305, 0.0263531, 0.0159028],
        "df": [3.81088, 3.8578],
        "p": [0, 0.000737909],
        "explained": [0.741761],
        "aic": [-557.081],
        "scale": [0.00899377],
    },
    "select": {
        "link": [0.456894, 0.167491, 0.266596],
        "error": [0.0117041, 0.0260659, 0.0124048],
        "df": [3.44381, 1.3696e-08, 1.371],
        "p": [0, 0.83659, 0.00909954],
        "explained": [0.731058],
        "aic": [-550.484],
        "scale": [0.00927658],
    },
    "random": {
        "link": [5.68365, 4.34891, 4.66309],
        "error": [0.108459, 0.0934743, 0.100869],
        "df": [3.49385, 9.72808, 17.5824],
        "p": [0, 0, 0],
        "explained": [0.976314],
        "aic": [53.5843],
        "scale": [0.064804],
    },
    "binomial": {
        "link": [-0.217226, -0.749734, -1.26938],
        "error": [0.264153, 0.176366, 0.278333],
        "df": [1.56195, 2.90835],
        "p": [0.223002, 1.90254e-06, 0.335208],
        "explained": [0.0648608],
        "aic": [957.374],
        "scale": [1],
    },
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in ("varying", "select"))) for name in MODELS]
)
def test_agrees_with_mgcv(name):
    (data, terms, options), want = MODELS[name], MGCV[name]
    best = jl.tune(jl.additive(data, "y", terms, **options), jl.reml)
    summary, new = best.summary(), data.iloc[[0, 49, 99]]
    close(best.predict(new, scale="link"), want["link"], 1e-4)
    close(best.standard_error(new), want["error"], 1e-3)
    close(list(best.fit.term_df.values())[: len(want["df"])], want["df"], 1e-3)
    for ours, theirs in [("deviance explained", "explained"), ("AIC", "aic"), ("scale", "scale")]:
        close([summary.statistics[ours]], want[theirs], 1e-4)
    # Of a term with no unpenalised part, mgcv takes the other smooths to be fixed, and jaxloo to be random.
    np.testing.assert_allclose(
        list(summary.p_values.values()), want["p"], rtol=0.3 if name == "select" else 0.01, atol=1e-6
    )


@pytest.mark.parametrize("threshold", [10, 1000], ids=["eliminated", "columns"])
def test_random_effects_agree_with_mgcv(threshold, monkeypatch):
    monkeypatch.setattr(model, "MANY_LEVELS", threshold)
    fit = jl.tune(jl.additive(FIRMS, "y", RANDOM), jl.reml).fit
    effect, error = fit.partial("firm", FIRMS.iloc[[0, 49, 99]])
    close(effect, [0.757701, -0.360634, 0.664426], 1e-4)
    close(error, [0.354583, 0.296494, 0.278173], 1e-4)
    summary = fit.summary()
    close(
        [row["standard deviation"] for row in summary.variance_components.rows.values()],
        [0.869046, 0.276399, 0.254566],
        1e-4,
    )
    assert summary.p_values["factor(year)"] < 1e-15


@pytest.mark.parametrize(
    ("family", "theirs"),
    [
        ("gaussian", sm.families.Gaussian()),
        ("poisson", sm.families.Poisson()),
        (jl.families.negative_binomial(2), sm.families.NegativeBinomial(alpha=0.5)),
    ],
)
def test_a_regression_agrees_with_statsmodels(family, theirs):
    X, y = SCHOOLS[["LOWINC", "PTRATIO"]], SCHOOLS.NABOVE
    summary = jl.fit(jl.ridge(X, y, family=family), -np.inf).summary()
    want = sm.GLM(y, sm.add_constant(X), theirs).fit(tol=1e-13, use_t=family == "gaussian")
    got = pd.DataFrame.from_dict(summary.coefficients.rows, "index")
    assert list(got.index) == ["(intercept)", "LOWINC", "PTRATIO"]
    close(got["estimate"], want.params, 1e-6)
    close(summary.statistics["deviance explained"], 1 - want.deviance / want.null_deviance, 1e-7)
    close(summary.statistics["AIC"], want.aic + 2 * (family == "gaussian"), 1e-8)  # they do not count the scale
    if isinstance(family, str):  # for others their curvature is the expected one
        close(got["standard error"], want.bse, 1e-6)
        close(got["p-value"], want.pvalues, 1e-5)


@pytest.mark.parametrize("dof", [3, 50, np.inf])
def test_the_tail_of_a_sum_of_chi_squares(dof):
    for count in (1, 2, 7, 3000):
        for p in (0.999, 0.5, 1e-3, 1e-12):
            chi2 = scipy.stats.chi2.isf(p, count)
            want = p if dof == np.inf else scipy.stats.f.sf(chi2 / count, count, dof)
            np.testing.assert_allclose(tail(0.3 * chi2, np.full(count, 0.3), dof), want, rtol=1e-5)
    # Two weights, each twice, make a difference of exponentials.
    close(tail(9.0, np.array([2, 2, 0.5, 0.5]), np.inf), (2 * np.exp(-9 / 4) - 0.5 * np.exp(-9)) / 1.5, 1e-7)


@pytest.mark.slow
def test_p_values_keep_their_level_where_there_is_no_effect(monkeypatch):
    monkeypatch.setattr(model, "MANY_LEVELS", 20)
    random, p = np.random.default_rng(0), []
    terms = [jl.spline("x", 6), jl.spline("z", 6), jl.factor("few", random=True), jl.factor("many", random=True)]
    for _ in range(150):
        data = {
            "x": random.uniform(size=150),
            "z": random.uniform(size=150),
            "few": np.arange(150) % 7,
            "many": np.arange(150) // 5,
        }
        fit = jl.fit(jl.additive(data, np.sin(5 * data["x"]) + random.normal(size=150), terms), [0.0, 3.0, 4.0, 3.0])
        p.append(list(fit.summary().p_values.values())[1:])
    assert np.all(np.mean(np.less(p, 0.05), axis=0) < 0.1) and np.all(np.mean(np.less(p, 0.5), axis=0) > 0.25)


def test_a_hint_where_k_is_too_small():
    random = np.random.default_rng(0)
    x, noise = random.uniform(size=(2, 2000)), random.normal(size=2000)

    def hints(frequency):
        return (
            jl.fit(jl.additive(x.T, np.sin(frequency * x[0]) + 0.3 * noise, [jl.spline(0), jl.spline(1)]), [-1.0, 9.0])
            .summary()
            .hints
        )

    assert not jl.fit(jl.additive(x.T, x[0] + noise, [jl.spline(0), jl.spline(1)]), [5.0, 9.0]).summary().hints
    assert all(len(found) == 1 and "spline(0)" in found[0] for found in map(hints, (20, 200)))


def test_names_stay_text_and_each_target_has_its_own():
    X, Y = SCHOOLS[["LOWINC", "PTRATIO"]].set_axis(["<b>$x$", "new\nline"], axis=1), SCHOOLS[["y", "NABOVE"]]
    fit = jl.fit(jl.ridge(X, Y), [0.0, 9.0])
    summary = fit.summary(target=1)
    assert repr(summary) == repr(jl.fit(jl.ridge(X, Y.NABOVE), 9.0).summary())
    assert (
        "<b>" not in summary._repr_html_() and "&lt;b&gt;" in summary._repr_html_() and r"'new\nline'" in repr(summary)
    )
    with pytest.raises(ValueError, match="target must say"):
        fit.summary()


def test_every_kind_of_fit_has_a_summary():
    x, y = SCHOOLS.LOWINC, SCHOOLS.y
    labels = pd.cut(y, 3, labels=list("abc"))
    for smoother, shown in [
        (jl.smoothing_spline(x, y), "deviance explained"),
        (jl.kernel_ridge(jl.rbf(x / 30), y, family="gamma"), "gamma"),
        (jl.stream(SCHOOLS[["LOWINC"]], y), "LOWINC"),
        (jl.ridge(SCHOOLS[["LOWINC"]], labels, family="multinomial"), "LOWINC [c]"),
        (jl.additive(SCHOOLS, labels, [jl.spline("LOWINC", 5)], family="multinomial"), "no p-values"),
    ]:
        assert shown in repr(jl.fit(smoother, 0.0).summary())
