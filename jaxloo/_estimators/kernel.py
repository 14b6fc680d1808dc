"""`KernelRidgeCV`."""

from collections.abc import Callable
from typing import Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags

from jaxloo import _inputs as inputs
from jaxloo._core.types import ArrayLike
from jaxloo._estimators.base import Estimator
from jaxloo._estimators.reading import read_grid
from jaxloo._estimators.splits import CV
from jaxloo._inputs.data import check_kernel_memory
from jaxloo._models.constructors import kernel_ridge, ridge
from jaxloo._models.kernel_functions import matern, rbf


def _default_length_scale(X: np.ndarray, w: np.ndarray) -> np.ndarray:
    X, w = X[w > 0], w[w > 0]
    spread = np.sqrt(X.shape[1] * np.average((X - np.average(X, 0, w)) ** 2, 0, w))
    return np.where(np.ptp(X, axis=0) > 0, spread, 1)


class KernelRidgeCV(MultiOutputMixin, RegressorMixin, Estimator):
    """Kernel ridge regression, ŷ = b + Ka with the penalty λ·aᵀKa, and with λ chosen by leave-one-out.

    Args:
        alphas, fit_intercept, alpha_per_target, criterion: as for `RidgeCV`.
        cv: a number of folds, or a splitter or list of splits that tests each row once, to minimise their pooled
            squared error instead.
        kernel: "rbf", "matern", "linear", "precomputed", or a function of two sets of rows.
        length_scale, nu: as for `jaxloo.matern`. The default length scale of each column is its standard
            deviation times the root of the number of columns.

    Attributes:
        alpha_, best_score_, df_, intercept_, converged_, at_bound_: as for `RidgeCV`.
        dual_coef_, X_fit_: as in scikit-learn's `KernelRidge`.
        coef_: for the linear kernel, as for `RidgeCV`. Predictions use these, which keep more digits.

    >>> from jaxloo.sklearn import KernelRidgeCV
    >>> model = KernelRidgeCV([0.1, 10], kernel="linear").fit([[0], [1], [2], [3]], [1, 3, 5, 7])
    >>> round(float(model.predict([[1.5]])[0]), 2)
    4.0
    """

    def __init__(
        self,
        alphas: ArrayLike = None,
        *,
        kernel: str | Callable[[np.ndarray, np.ndarray], ArrayLike] = "rbf",
        length_scale: ArrayLike = None,
        nu: float = 2.5,
        fit_intercept: bool = True,
        alpha_per_target: bool = False,
        criterion: str = "loo",
        cv: CV = None,
    ) -> None:
        self.alphas = alphas
        self.kernel = kernel
        self.length_scale = length_scale
        self.nu = nu
        self.fit_intercept = fit_intercept
        self.alpha_per_target = alpha_per_target
        self.criterion = criterion
        self.cv = cv

    def _kernel(self, X: np.ndarray) -> np.ndarray:
        match self.kernel:
            case "rbf":
                return np.asarray(rbf(X, self.X_fit_, length_scale=self.length_scale_))
            case "matern":
                return np.asarray(matern(X, self.X_fit_, length_scale=self.length_scale_, nu=self.nu))
            case "precomputed":
                return X
        if not callable(self.kernel):
            raise ValueError(
                f"kernel must be 'rbf', 'matern', 'linear', 'precomputed' or a function, but is {self.kernel!r}."
            )
        return np.asarray(self.kernel(X, self.X_fit_))

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, **metadata: ArrayLike) -> Self:
        matrix, y, w = self._read(X, y, sample_weight)
        splits, X, w = self._route(X, y, sample_weight, metadata).splits, matrix, w.astype(matrix.dtype)
        alphas = None if self.alphas is None else read_grid("alphas", self.alphas)
        inputs.read_response(y, w)
        if self.kernel == "precomputed":
            self.X_fit_ = X.copy()
        else:
            self.X_fit_ = X = np.array(inputs.fill_incomplete("X", X, w, self._names)[0])
        self.length_scale_ = _default_length_scale(X, w) if self.length_scale is None else self.length_scale
        if self.kernel == "linear":
            # XXᵀ would square the columns' distance from zero, and round their variation away.
            smoother = ridge(X.astype(np.float64), y.astype(np.float64), weights=w, intercept=self.fit_intercept)
        else:
            check_kernel_memory(X, len(X))
            weights = None if sample_weight is None else w
            smoother = kernel_ridge(self._kernel(X), y.astype(X.dtype), weights=weights, intercept=self.fit_intercept)
        fitted = self._adopt(self._by_criterion(smoother, splits, alphas, self.alpha_per_target))
        self.dual_coef_, self.intercept_ = np.asarray(fitted.coef), fitted.intercept[()]
        if self.kernel == "linear":
            self.coef_ = np.asarray(fitted.coef).T
            self.dual_coef_ = self._linear_dual_coef(np.asarray(fitted.residuals), w)
        return self

    def _linear_dual_coef(self, residuals: np.ndarray, w: np.ndarray) -> np.ndarray:
        """We/λ. At λ = 0 that is 0/0, and any that give the coefficients will do."""
        dual = (w * residuals.T).T / np.where(self.alpha_ > 0, self.alpha_, 1)
        if np.all(self.alpha_ > 0):
            return dual
        centred = self.X_fit_ - self.fit_intercept * np.average(self.X_fit_, 0, w.astype(np.float64))
        least = np.linalg.lstsq(centred.T * np.sqrt(w), self.coef_.T)[0]
        return np.where(self.alpha_ > 0, dual, (np.sqrt(w) * least.T).T)

    def predict(self, X: ArrayLike) -> np.ndarray:
        X = self._read_new(X)
        if self.kernel == "linear":
            return (X @ self.coef_.T + self.intercept_).astype(np.result_type(X, self.X_fit_))
        return self._kernel(X) @ self.dual_coef_ + self.intercept_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags
