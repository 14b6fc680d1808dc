"""Exact leave-one-out and generalised cross-validation for linear smoothers, in JAX."""

from .criteria import df, gcv, hat_diag, log_lam_range, loo, loo_error, loo_residuals, reml
from .dense.kernel import kernel_ridge
from .dense.penalties import Penalty
from .dense.regression import ols, penalized, ridge
from .diagnostics import Influence, influence
from .fitting import Fit, fit
from .folds import fold_cv
from .kernels import matern, rbf
from .local import local_polynomial
from .paths import Path, one_standard_error, path
from .probes import hutchinson, probe_error
from .smoother import Smoother
from .tuning.tune import History, Tuned, tune
from .additive_models.model import AdditiveFit, additive
from .additive_models.terms import factor, linear, spline, tensor
from .statespace.series import smoothing_spline, whittaker
from .tuning.jointly import tune_jointly
