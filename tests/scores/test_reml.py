"""REML against the likelihood of the mixed model that each smoother fits."""

import numpy as np
import oracles
import pytest
from cases import CASES, N, W, Y, additive_design
from oracles import close, mixed_model

import jaxloo as jl


def in_groups(labels):
    return lambda lam, X: mixed_model(X, [np.diag(np.sqrt(lam[labels]))])


def kernel(lam, X):
    return np.asarray(CASES["kernel"].rows(X)) / lam, np.ones((N, 1))


def kernels(lam, X):
    return np.tensordot(1 / lam, CASES["kernels"].rows(X), 1), np.empty((N, 0))


# From λ and a case's inputs, the covariance of the random effects, and the fixed columns.
MODELS = {
    "kernel": kernel,
    "kernels": kernels,
    "groups": in_groups([1, 0, 2, 0, 1, 1]),
    "groups-wide": in_groups(np.sign(np.arange(31) % 5)),
    "overlapping": lambda lam, X, root: mixed_model(X, [lam[0] ** 0.5 * root, lam[1] ** 0.5 * np.eye(6)[[4, 1]]]),
    "additive": lambda lam, X: mixed_model(*additive_design(lam, X)),
}


@pytest.mark.parametrize("name", MODELS)
def test_differences_between_penalties(name):
    """REML is defined up to a constant."""
    case = CASES[name]
    smoother = case.smoother()
    log_lams = np.random.default_rng(0).uniform(-5, 5, (6, *np.shape(case.log_lam)))
    got = [np.asarray(jl.reml(smoother, log_lam)) for log_lam in log_lams]
    want = [oracles.reml(Y, W, *MODELS[name](np.exp(log_lam), **case.inputs)) for log_lam in log_lams]
    close(np.diff(got, axis=0), np.diff(want, axis=0))
