"""Exact leave-one-out and generalised cross-validation for linear smoothers, in JAX."""

from .criteria import df, gcv, hat_diag, log_lam_range, loo, loo_residuals
from .dense.penalties import Penalty
from .dense.regression import ols, penalized, ridge
from .fitting import Fit, fit
from .paths import Path, path
from .smoother import Smoother
from .tuning.tune import History, Tuned, tune
