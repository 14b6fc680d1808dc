"""A penalised regression on the columns of X, dense or sparse."""

import warnings
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse
from sklearn.exceptions import EfficiencyWarning

from jaxloo._contract.smoother import Smoother
from jaxloo._estimators.reading import Matrix
from jaxloo._inputs.limits import check_memory
from jaxloo._models.constructors import kernel_ridge, ridge
from jaxloo._scores.fit import Fit

_QUIET_BYTES = 2**30  # a dense copy of sparse X that is larger than this is announced
_DENSE_COPIES = 3  # the copy, the library's own, and its basis
_USE_MATRIX_FREE = "jaxloo.matrix_free keeps X sparse."


class Problem(NamedTuple):
    X: Matrix
    y: np.ndarray  # as splitters and scorers see it
    coded: np.ndarray  # (n, targets), on the scale of the mean
    w: np.ndarray
    groups: np.ndarray | None  # each column's penalty
    intercept: bool
    family: str = "gaussian"

    def rows(self, rows: np.ndarray) -> Self:
        """Those of them that count."""
        rows = rows[self.w[rows] > 0]
        return self._replace(X=self.X[rows], y=self.y[rows], coded=self.coded[rows], w=self.w[rows])

    @property
    def _by_kernel(self) -> bool:
        """Whether X is sparse, and XXᵀ for each group is smaller than its dense copy."""
        (n, p), count = self.X.shape, 1 if self.groups is None else self.groups.max() + 1
        return scipy.sparse.issparse(self.X) and count * n < p

    @property
    def _columns(self) -> list[np.ndarray | slice]:
        if self.groups is None:
            return [slice(None)]
        return [np.flatnonzero(self.groups == group) for group in range(self.groups.max() + 1)]

    def smoother(self) -> Smoother:
        (n, p), X, y = self.X.shape, self.X, self.coded
        if self.family != "gaussian":
            y = y.argmax(axis=1) if self.family == "multinomial" else y[:, 0]
        if self._by_kernel:
            _check_dense(X, len(self._columns) * n * n)
            parts = (scipy.sparse.csr_array(X[:, columns]) for columns in self._columns)
            K = np.stack([(part @ part.T).toarray() for part in parts])
            K = K[0] if self.groups is None else K
            return kernel_ridge(K, y, weights=self.w, intercept=self.intercept, family=self.family)
        if not isinstance(X, np.ndarray):
            _check_dense(X, n * p)
            X = X.toarray()
        return ridge(X, y, weights=self.w, groups=self.groups, intercept=self.intercept, family=self.family)

    def coef(self, fitted: Fit) -> np.ndarray:
        """(columns, targets)."""
        if not self._by_kernel:
            return np.reshape(fitted.coef, (self.X.shape[1], -1))
        duals = np.reshape(fitted.coef, (-1, *self.coded.shape))
        coef = np.empty((self.X.shape[1], self.coded.shape[1]))
        for columns, dual in zip(self._columns, duals, strict=True):
            coef[columns] = self.X[:, columns].T @ dual
        return coef


def _check_dense(X: Matrix, count: int) -> None:
    job, size = f"An exact fit to sparse X of shape {X.shape}", count * X.dtype.itemsize
    check_memory(job, _DENSE_COPIES * count, X.dtype, _USE_MATRIX_FREE)
    if size > _QUIET_BYTES:
        warnings.warn(f"{job} makes a dense array of {size / 1e9:.1f} GB; {_USE_MATRIX_FREE}", EfficiencyWarning, 2)
