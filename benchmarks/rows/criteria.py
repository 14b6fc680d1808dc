"""The other criteria and diagnostics, on one ridge regression."""

import jax
import numpy as np
import optax

import jaxloo as jl
from benchmarks.data import MEDIUM, grid
from benchmarks.row import Row, scaled
from benchmarks.rows.ridge import tuned


def of_ridge(function):
    return lambda X, y: lambda: function(jl.ridge(X, y))


ROWS = {
    "folds": Row("10-fold optimum, 20,000×200", MEDIUM, tuned(jl.fold_cv, folds=np.arange(scaled(20_000)) % 10)),
    "buffer": Row(
        "LOO optimum with a buffer of 2", MEDIUM, tuned(jl.fold_cv, folds=np.arange(scaled(20_000)), buffer=2)
    ),
    "reml": Row("REML optimum", MEDIUM, tuned(jl.reml)),
    "huber": Row("LOO optimum for Huber's loss", MEDIUM, tuned(jl.loo, loss=optax.huber_loss)),
    "one-se": Row(
        "the one-standard-error choice of 100 λ", MEDIUM, of_ridge(lambda s: jl.one_standard_error(s, grid(100)))
    ),
    "influence": Row("all deletion diagnostics", MEDIUM, of_ridge(lambda s: jl.influence(s, 3.0).cooks_distance.max())),
    "hutchinson": Row(
        "LOO optimum from 64 probes",
        MEDIUM,
        of_ridge(lambda s: jl.tune(jl.hutchinson(s, key=jax.random.key(0)), jl.loo).score),
    ),
}
