"""Estimators for scikit-learn. This module needs the `sklearn` extra."""

from jaxloo._estimators.additive import AdditiveClassifier, AdditiveRegressor
from jaxloo._estimators.kernel import KernelRidgeCV
from jaxloo._estimators.logistic import LogisticRegressionCV
from jaxloo._estimators.ridge import RidgeClassifierCV, RidgeCV

__all__ = [
    "AdditiveClassifier",
    "AdditiveRegressor",
    "KernelRidgeCV",
    "LogisticRegressionCV",
    "RidgeCV",
    "RidgeClassifierCV",
]

for _name in __all__:
    globals()[_name].__module__ = __name__  # so that a pickle names no private module
