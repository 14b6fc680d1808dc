"""From labels to numbers, and from a model's link back to labels and probabilities."""

from abc import abstractmethod
from collections.abc import Hashable
from typing import TypeAlias

import numpy as np
from scipy.optimize import brentq
from scipy.special import log_softmax, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets

from jaxloo import _inputs as inputs
from jaxloo._contract.smoother import Smoother
from jaxloo._core.types import ArrayLike
from jaxloo._estimators.base import Estimator

ClassWeight: TypeAlias = dict[Hashable, float] | str | None

_LOG_SCALES = (-7.0, 14.0)  # from nearly even odds, to firm ones for scores that are shrunk a millionfold


def logits_of(link: np.ndarray) -> np.ndarray:
    """A last axis of classes. With two, the link is the second's log odds."""
    return np.column_stack([np.zeros_like(link), link]) if link.ndim == 1 else link


def softmax_scale(logits: np.ndarray, observed: np.ndarray, w: np.ndarray) -> float:
    """The s at which softmax(s·logits) has the least log loss. `observed` marks each row's class.

    One row's worth of weight is spread over all the classes, or s would be infinite where no row is misclassified.
    """
    doubt = 1 / (max(w.sum(), len(w)) + 1)
    observed = (1 - doubt) * observed + doubt / observed.shape[1]

    def slope(log_scale: float) -> float:
        return w @ ((softmax(np.exp(log_scale) * logits, axis=1) - observed) * logits).sum(axis=1)

    low, high = _LOG_SCALES
    return float(np.exp(low if slope(low) >= 0 else high if slope(high) <= 0 else brentq(slope, low, high)))


class LikelihoodClassifier(ClassifierMixin, Estimator):
    """A classifier of the binomial or the multinomial family."""

    class_weight: ClassWeight

    @abstractmethod
    def _link(self, X: ArrayLike) -> np.ndarray:
        """η at new rows."""

    @property
    def _family(self) -> str:
        return "binomial" if len(self.classes_) == 2 else "multinomial"

    def _read_classes(self, y: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Set `classes_`. Returns each row's position in it, and its weight with the class's."""
        check_classification_targets(y)
        inputs.read_response(np.zeros(len(y)), w)
        if self.class_weight is not None and self.class_weight != "balanced":
            w = w * compute_sample_weight(self.class_weight, y)
        counted, codes = w > 0, np.zeros(len(y), int)
        self.classes_, codes[counted] = np.unique(y[counted], return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y has only one class, {self.classes_.tolist()}, in the rows that count; it needs two.")
        if self.class_weight == "balanced":
            totals = np.bincount(codes, w)
            w = w * (totals.mean() / totals)[codes]
        return codes, w

    def _score_unit(self, smoother: Smoother) -> float:
        """The log loss is half of the deviance."""
        return 0.5

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        link = self._link(X)
        return link.ravel() if len(self.classes_) == 2 else link

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        return log_softmax(logits_of(self.decision_function(X)), axis=1)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: ArrayLike) -> np.ndarray:
        positions = logits_of(self.decision_function(X)).argmax(axis=1)
        return self.classes_[positions]
