"""Smoothing splines and Whittaker smoothers."""

import jaxloo as jl
from benchmarks.data import noisy_sine
from benchmarks.row import Row, in_r, no_worse


def smooth_spline(x, y):
    score = "mean((y - predict(fit, x)$y)^2) / (1 - fit$df / length(y))^2"
    return in_r("", "fit <- smooth.spline(x, y, all.knots = TRUE)", score, x=x, y=y)


def smooth_optimal(x, y):
    from whittaker_eilers import WhittakerSmoother

    def call():
        found = WhittakerSmoother(1.0, 2, len(y)).smooth_optimal(y, break_serial_correlation=False)
        return found.get_optimal().get_cross_validation_error() ** 2

    return call


ROWS = {
    "spline": Row(
        "GCV optimum, 1,000,000 points",
        noisy_sine(10**6),
        lambda x, y: lambda: jl.tune(jl.smoothing_spline(x, y)).score,
        smooth_spline,
        no_worse,
    ),
    "whittaker": Row(
        "LOO optimum, 100,000 points",
        noisy_sine(10**5, regular=True),
        lambda x, y: lambda: jl.tune(jl.whittaker(y), jl.loo).score,
        smooth_optimal,
        no_worse,
    ),
}
