"""Exact leave-one-out and generalised cross-validation for linear smoothers, in JAX."""

from .additive_models.model import AdditiveFit, Partial, additive
from .additive_models.terms import factor, linear, spline, tensor
from .criteria import df, gcv, hat_diag, log_lam_range, loo, loo_error, loo_residuals, reml
from .dense.kernel import kernel_ridge
from .dense.penalties import Penalty
from .dense.regression import ols, penalized, ridge
from .diagnostics import Influence, influence
from .fitting import Fit, fit
from .folds import fold_cv
from .iterative.matrix_free import matrix_free
from .kernels import matern, rbf
from .local import local_polynomial
from .paths import Path, one_standard_error, path
from .probes import hutchinson, probe_error
from .smoother import Smoother
from .statespace.series import smoothing_spline, whittaker
from .streaming import stream, stream_loo
from .tuning.descent import History
from .tuning.jointly import TunedJointly, tune_jointly
from .tuning.tune import Tuned, tune

__all__ = [
    "AdditiveFit",
    "Fit",
    "History",
    "Influence",
    "Partial",
    "Path",
    "Penalty",
    "Smoother",
    "Tuned",
    "TunedJointly",
    "additive",
    "df",
    "factor",
    "fit",
    "fold_cv",
    "gcv",
    "hat_diag",
    "hutchinson",
    "influence",
    "kernel_ridge",
    "linear",
    "local_polynomial",
    "log_lam_range",
    "loo",
    "loo_error",
    "loo_residuals",
    "matern",
    "matrix_free",
    "ols",
    "one_standard_error",
    "path",
    "penalized",
    "probe_error",
    "rbf",
    "reml",
    "ridge",
    "smoothing_spline",
    "spline",
    "stream",
    "stream_loo",
    "tensor",
    "tune",
    "tune_jointly",
    "whittaker",
]
