"""Exact leave-one-out and generalised cross-validation for linear smoothers, in JAX."""

from jaxloo import families
from jaxloo._contract.smoother import Smoother
from jaxloo._models.additive.model import additive
from jaxloo._models.additive.terms import factor, linear, spline, tensor
from jaxloo._models.additive.thin_plate import thin_plate
from jaxloo._models.constructors import kernel_ridge, ols, penalized, ridge
from jaxloo._models.dense.penalties import Penalty
from jaxloo._models.iterative.matrix_free import matrix_free
from jaxloo._models.kernel_functions import matern, rbf
from jaxloo._models.local import local_polynomial
from jaxloo._models.probes import hutchinson
from jaxloo._models.series.constructors import smoothing_spline, whittaker
from jaxloo._models.streaming import stream
from jaxloo._scores.additive_fit import AdditiveFit, Partial
from jaxloo._scores.criteria import df, gcv, hat_diag, loo, loo_error, loo_predictions, loo_residuals, reml
from jaxloo._scores.fit import Fit, Interval
from jaxloo._scores.fitting import fit
from jaxloo._scores.folds import fold_cv
from jaxloo._scores.influence import Influence, influence
from jaxloo._scores.jackknife import jackknife_plus
from jaxloo._scores.paths import Path, one_standard_error, path
from jaxloo._scores.probe_error import probe_error
from jaxloo._scores.ranges import log_lam_range
from jaxloo._scores.stream_loo import stream_loo
from jaxloo._scores.summary import Summary
from jaxloo._tuning.descent import History
from jaxloo._tuning.jointly import TunedJointly, tune_jointly
from jaxloo._tuning.result import Tuned
from jaxloo._tuning.tune import tune

__all__ = [
    "AdditiveFit",
    "Fit",
    "History",
    "Influence",
    "Interval",
    "Partial",
    "Path",
    "Penalty",
    "Smoother",
    "Summary",
    "Tuned",
    "TunedJointly",
    "additive",
    "df",
    "factor",
    "families",
    "fit",
    "fold_cv",
    "gcv",
    "hat_diag",
    "hutchinson",
    "influence",
    "jackknife_plus",
    "kernel_ridge",
    "linear",
    "local_polynomial",
    "log_lam_range",
    "loo",
    "loo_error",
    "loo_predictions",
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
    "thin_plate",
    "tune",
    "tune_jointly",
    "whittaker",
]
