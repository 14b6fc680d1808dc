"""What all the estimators share: reading the data, and reporting the choice of λ."""

import warnings
from typing import NamedTuple

import jax
import numpy as np
import scipy.sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.validation import check_array, check_is_fitted, check_X_y, validate_data

from jaxloo import _inputs as inputs
from jaxloo._contract.smoother import Smoother
from jaxloo._core.types import ArrayLike
from jaxloo._estimators.choice import Choice, choose, read_criterion
from jaxloo._estimators.reading import FLOATS, Matrix, check_unmasked, plain, read_target, read_weights
from jaxloo._estimators.splits import CV, Split, fold_labels, read_splits
from jaxloo._scores.criteria import loo, loo_residuals, reml
from jaxloo._scores.fit import Fit
from jaxloo._scores.fitting import fit
from jaxloo._scores.folds import fold_cv


class Routed(NamedTuple):
    """What `fit` was given for others."""

    splits: list[Split] | None
    for_scorer: dict[str, ArrayLike] | None  # None if the scorer gets the fit's own weights


class Estimator(BaseEstimator):
    criterion: str | None
    cv: CV

    @property
    def _names(self) -> inputs.Names:
        return tuple(getattr(self, "feature_names_in_", ())) or None

    def _array_options(self, X: ArrayLike) -> dict[str, object]:
        """Dense X is checked for missing cells later, with better messages."""
        sparse = get_tags(self).input_tags.sparse and "csr"
        return {"dtype": FLOATS, "accept_sparse": sparse, "ensure_all_finite": scipy.sparse.issparse(X)}

    def _read(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike) -> tuple[Matrix, np.ndarray, np.ndarray]:
        """X, y and the weights. A missing y in a row of weight zero is filled in."""
        inputs.check_aligned({"X": X, "y": y, "sample_weight": sample_weight})
        matrix, target = check_X_y(
            plain("X", X),
            check_unmasked(y) if is_classifier(self) else read_target(y, sample_weight),
            multi_output=True,
            ensure_min_samples=2,
            y_numeric=not is_classifier(self),
            estimator=self,
            **self._array_options(X),
        )
        validate_data(self, X, skip_check_array=True)
        target = target.toarray() if scipy.sparse.issparse(target) else target
        return matrix, target, read_weights(sample_weight, len(target), np.dtype(np.float64))

    def _read_new(self, X: ArrayLike) -> Matrix:
        check_is_fitted(self)
        rows = check_array(plain("X", X), estimator=self, input_name="X", **self._array_options(X))
        validate_data(self, X, skip_check_array=True, reset=False)
        if isinstance(rows, np.ndarray):
            inputs.check_finite("X", rows, inputs.column_names(X))
        return rows

    def get_metadata_routing(self) -> MetadataRouter:
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        return router.add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))

    def _route(self, X: ArrayLike, y: np.ndarray, sample_weight: ArrayLike, metadata: dict[str, ArrayLike]) -> Routed:
        for_scorer = None
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(self, "fit", sample_weight=sample_weight, **metadata)
            metadata, for_scorer = routed.splitter.split, routed["scorer"].score if "scorer" in routed else None
        elif unknown := sorted(set(metadata) - {"groups"}):
            raise TypeError(f"fit takes {unknown} only after sklearn.set_config(enable_metadata_routing=True).")
        elif self.cv is None and metadata.get("groups") is not None:
            raise ValueError(
                "fit's groups label the rows for a splitter, so they need a cv such as GroupKFold(). "
                "Groups of columns go to the constructor."
            )
        splits = None if self.cv is None else read_splits(self.cv, X, y, is_classifier(self), **metadata)
        return Routed(splits, for_scorer)

    def _by_criterion(
        self, smoother: Smoother, splits: list[Split] | None, alphas: np.ndarray | None = None, per_target: bool = False
    ) -> Choice:
        """By `criterion`, or by the pooled error of the splits."""
        criterion, (n, targets) = read_criterion(self.criterion, smoother), smoother.response.y.shape
        options = {} if splits is None else {"folds": fold_labels(splits, n)}
        criterion = criterion if splits is None else fold_cv
        choice = choose(smoother, alphas, per_target and targets > 1, criterion, **options)
        return choice if criterion is reml else choice._replace(score=choice.score * self._score_unit(smoother))

    def _score_unit(self, smoother: Smoother) -> float:
        """scikit-learn divides the rows' errors by their number, and not by their weight."""
        return float(smoother.weights.total) / len(smoother.response.y)

    def _adopt(self, choice: Choice) -> Fit:
        """Set the attributes that all the estimators have, and return the fit in NumPy."""
        fitted, finite = jax.tree.map(np.asarray, fit(choice.smoother, choice.log_lam)), np.isfinite(choice.score)
        if not finite.all():
            cause = self._why_not_finite(choice)
            warnings.warn(f"The score is not finite, so it could not choose alpha: {cause}.", ConvergenceWarning, 3)
        elif not choice.converged.all():
            cause = "it ran out of steps, or stopped against undefined scores. Try another criterion, or a grid"
            warnings.warn(f"The search for alpha did not converge: {cause}.", ConvergenceWarning, 3)
        self.alpha_, self.at_bound_, self.df_ = choice.alpha[()], choice.at_bound[()], fitted.df[()]
        self.best_score_ = choice.score if finite.ndim else float(choice.score)
        self.converged_ = choice.converged & finite if finite.ndim else bool(choice.converged.all() and finite)
        return fitted

    def _why_not_finite(self, choice: Choice) -> str:
        smoother = choice.smoother
        if np.any(choice.score == np.inf):
            return "the model fits y exactly, so its likelihood has no maximum. Use criterion='gcv'"
        if self.cv is not None:
            return (
                "a fold is too small for its score, or holds the only rows of an unpenalised effect, such as a rare "
                "level. Merge it, or change cv"
            )
        residuals = np.asarray(loo_residuals(smoother, choice.log_lam))
        undefined = np.isnan(residuals).reshape(len(residuals), -1).any(axis=1)
        rows = np.flatnonzero(undefined & (np.asarray(smoother.weights.values) > 0)).tolist()
        if read_criterion(self.criterion, smoother) is loo and rows:
            return (
                f"rows {rows[:10]} have leverage 1, as the only row of a level does, so nothing predicts them once "
                "they are left out. Drop or merge them, or use criterion='gcv'"
            )
        return "the model has as many degrees of freedom as there are rows, or y is too large to square"
