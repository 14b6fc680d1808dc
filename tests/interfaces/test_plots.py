"""Plots of terms, fits and residuals."""

import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from oracles import close

import jaxloo as jl
from jaxloo import plot

random = np.random.default_rng(0)
N = 300
DATA = pd.DataFrame({"u": random.uniform(size=N), "z": random.normal(5, 1, N), "g": np.arange(N) % 2})
DATA["v"] = DATA["u"] + random.uniform(0, 0.2, N)
DATA["long"] = [rf"The $\b$ county that has the number {i % 18}" for i in range(N)]
DATA["id"] = np.arange(N) % 220
DATA["date"] = pd.date_range("2020-01-01", periods=N, freq="D", tz="Asia/Tokyo")
y = np.sin(4 * DATA["u"]) * DATA["z"] + random.normal(0, 0.3, N)


def new_axes(width=3, height=2):
    return FigureCanvasAgg(Figure((width, height), layout="constrained")).figure.subplots()


def fit_of(*terms, y=y, **options):
    return jl.fit(jl.additive(DATA, y, terms, **options), 0.0)


def assert_apart(ax, texts):
    ax.figure.canvas.draw()
    boxes = [Text.get_window_extent(text) for text in texts()]
    assert len(boxes) > 1 and not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_labels_are_apart():
    fit = fit_of(jl.factor("long"), jl.spline("date", k=5))
    levels, dates, rows = plot.partial(fit, 0, ax=new_axes(5)), plot.partial(fit, 1, ax=new_axes(2)), new_axes()
    assert_apart(levels, levels.get_yticklabels)
    assert_apart(dates, dates.get_xticklabels)
    assert_apart(plot.leverage(fit.source.model, 0.0, labelled=8, ax=rows), lambda: rows.texts)
    levels.figure.set_figheight(6)
    assert_apart(levels, levels.get_yticklabels)
    assert len({label.get_text() for label in levels.get_yticklabels()}) == 18


def test_a_varying_coefficient_is_drawn_without_its_multiplier():
    x, f = plot.partial(fit_of(jl.spline("u", times="z")), 0, ax=new_axes()).lines[0].get_data()
    assert abs(f - np.sin(4 * x)).max() < 0.08


@pytest.mark.parametrize(
    "term",
    [jl.factor("id", random=True), jl.linear("z", by="id", random=True), jl.factor(["g", "id"], random=True)],
    ids=lambda term: term.name,
)
def test_many_levels_are_sorted(term):
    ax = plot.partial(fit := fit_of(term), 0, ax=new_axes())
    close(ax.lines[0].get_ydata(), np.sort(fit.coef))
    assert list(fit.named_coef)[np.argmax(fit.coef)].endswith(f"[{ax.texts[1].get_text()}]")


def test_a_surface_is_masked_far_from_the_data_and_can_be_sliced():
    fit = fit_of(jl.thin_plate("u", "v", k=8))
    for too_far, is_drawn in [(0.1, False), (np.inf, True)]:
        paths = plot.partial(fit, 0, too_far=too_far, ax=new_axes()).collections[0].get_paths()
        assert (max(np.ptp(path.vertices, axis=1).max(initial=0) for path in paths) > 0.5) == is_drawn
    x, f = plot.partial(fit, 0, at={"v": 0.5}, ax=new_axes()).lines[0].get_data()
    close(f, fit.partial(0, {"u": x, "v": 0 * x + 0.5}).effect)


def test_rows_of_weight_zero_are_not_drawn():
    fit = fit_of(jl.spline("u", k=5), weights=DATA["u"] < 0.5)
    ax = plot.partial(fit, 0, ax=new_axes())
    rug = [mark[0, 0] for mark in ax.collections[-1].get_segments()]
    assert ax.lines[0].get_xdata().max() < 0.5 and 0.45 < max(rug) < 0.5
    assert len(plot.qq(fit, ax=new_axes()).lines[-1].get_ydata()) == np.sum(DATA["u"] < 0.5)


def test_terms_has_a_panel_for_each_surface_and_a_curve_for_each_class():
    labels = np.array([r"$\a$", "_b", "c"])[np.digitize(y, [0, 3])]
    fit = fit_of(jl.linear("z"), jl.tensor("u", "v", k=4, by="g"), y=labels, family="multinomial")
    panels = [ax for ax in plot.terms(fit, figure=Figure()).axes if ax.get_title("left")]
    assert len(panels) == 1 + 2 * 3 + 1 and panels[6].get_title("left").endswith("c, g = 1")
    assert [text.get_text() for text in panels[0].get_legend().get_texts()] == [r"$\a$", "_b", "c"]
    close(panels[0].lines[2].get_ydata(), fit.partial(0, panels[0].lines[2].get_xdata()).effect[:, 2])


MEAN, TRIALS = np.exp(DATA["u"].to_numpy() - 1), 1 + np.arange(N) % 4
DRAWS = {
    "gaussian": ("gaussian", random.normal(MEAN, 3 / np.sqrt(TRIALS))),
    "binomial": ("binomial", random.binomial(TRIALS, MEAN / (1 + MEAN)) / TRIALS),
    "poisson": ("poisson", random.poisson(TRIALS * MEAN) / TRIALS),
    "gamma": ("gamma", random.gamma(TRIALS, MEAN / TRIALS)),
    "negative": (jl.families.negative_binomial(0.5), random.negative_binomial(TRIALS / 2, 1 / (1 + 2 * MEAN)) / TRIALS),
    "few draws": (jl.families.tweedie(1.5), random.gamma(random.poisson(TRIALS * MEAN**0.5), MEAN**0.5 / TRIALS)),
    "many draws": (
        jl.families.tweedie(1.5),
        random.gamma(random.poisson(900 * TRIALS * MEAN**0.5), MEAN**0.5 / TRIALS),
    ),
    "multinomial": ("multinomial", random.choice(3, N, p=[0.1, 0.6, 0.3])),
}


def normality(family, y):
    fit = jl.fit(jl.ridge(DATA[["u"]], y, weights=TRIALS, family=family), 0.0)
    return scipy.stats.kstest(plot.qq(fit, ax=new_axes()).lines[-1].get_ydata(), "norm").pvalue


@pytest.mark.parametrize("name", DRAWS)
def test_residuals_are_normal_under_the_right_family(name):
    assert normality(*DRAWS[name]) > 0.01


def test_and_not_under_a_wrong_one():
    assert normality("poisson", DRAWS["negative"][1]) < 0.01


def test_a_target_is_drawn_as_if_alone():
    counts, X = random.poisson([3, 9], (N, 2)), DATA[["u"]]
    both = jl.fit(jl.ridge(X, counts, family=jl.families.negative_binomial([2.0, 7.0])), 0.0)
    alone = jl.fit(jl.ridge(X, counts[:, 1], family=jl.families.negative_binomial(7.0)), 0.0)
    drawn = plot.residuals(both, target=1, ax=new_axes()), plot.residuals(alone, ax=new_axes())
    close(*(ax.lines[1].get_xydata() for ax in drawn))


def test_leverage_under_a_family_takes_a_tuned_result():
    counts = random.poisson(4 * MEAN)
    best = jl.tune(jl.ridge(DATA[["u", "z"]], counts, family="poisson"))
    h, r = plot.leverage(best, ax=new_axes()).lines[1].get_data()
    close([np.mean(r**2), h.sum()], [best.score, best.df])
    line = plot.path(best, ax=new_axes()).lines[0]
    close(line.get_xydata()[np.argmin(line.get_ydata())], [best.log_lam, best.score])


def test_curve_of_counts_shows_rates():
    counts = random.poisson(TRIALS * MEAN)
    ax = plot.curve(
        fit := fit_of(jl.spline("u", k=5), y=counts, family="poisson", offset=np.log(TRIALS)), ax=new_axes()
    )
    close(ax.lines[0].get_xydata(), np.c_[DATA["u"], counts / TRIALS])
    band, (lower, upper) = (
        ax.collections[0].get_paths()[0].vertices[:, 1],
        fit.interval(ax.lines[1].get_xdata(), offset=0),
    )
    close([band.min(), band.max()], [lower.min(), upper.max()])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["spline", "whittaker", "local", "kernel"])
def test_curve_passes_through_the_fit(kind):
    x, own = DATA["u"].to_numpy()[:40] + 3, y.to_numpy()[:40]
    K = np.exp(-(np.subtract.outer(x, x) ** 2))
    model, given = {
        "spline": lambda: (jl.smoothing_spline(x, own), {}),
        "whittaker": lambda: (jl.whittaker(own), {}),
        "local": lambda: (jl.local_polynomial(x, own), {}),
        "kernel": lambda: (jl.kernel_ridge(K, own), {"x": x, "new": K, "diagonal": 1}),
    }[kind]()
    data, line = plot.curve(fit := jl.fit(model, -1.0), ax=new_axes(), **given).lines
    close(data.get_xydata(), np.c_[np.arange(40) if kind == "whittaker" else x, own])
    close(np.interp(data.get_xdata(), *line.get_data()), fit.fitted)


@pytest.mark.slow
def test_each_series_keeps_its_own_gaps():
    series = random.normal(size=(30, 2))
    series[:12, 1] = np.nan
    model = jl.whittaker(series, weights=np.isfinite(series))
    assert [np.isfinite(line.get_xdata()).sum() for line in plot.leverage(model, 0.0, ax=new_axes()).lines[1:]] == [
        30,
        18,
    ]
    close(plot.curve(jl.fit(model, 0.0), target=1, ax=new_axes()).lines[0].get_ydata(), series[12:, 1])


def test_errors_name_the_cause():
    fit, ax = fit_of(jl.spline("u"), jl.factor("g")), new_axes()
    for draw, message in [
        (lambda: plot.curve(fit, ax=ax), "one numeric column"),
        (lambda: plot.partial(fit, 0, at={"z": 1}, ax=ax), r"has \['z'\]"),
        (lambda: plot.partial(fit, 1, at={"g": 7}, ax=ax), "no data"),
        (lambda: plot.qq(fit, target=1, ax=ax), "1 targets"),
        (lambda: plot.residuals(fit, "z", ax=ax), "pass its values"),
        (lambda: plot.residuals(fit, [1, 2], ax=ax), "300 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            draw()
