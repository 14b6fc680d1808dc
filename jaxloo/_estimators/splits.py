"""The training and test rows that `cv` stands for."""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
from sklearn.model_selection import BaseCrossValidator, check_cv

from jaxloo._core.types import ArrayLike

CV: TypeAlias = int | BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]] | None


class Split(NamedTuple):
    train: np.ndarray
    test: np.ndarray


def read_splits(cv: CV, X: ArrayLike, y: np.ndarray, stratified: bool, **metadata: ArrayLike) -> list[Split]:
    rows = np.arange(len(y))
    pairs = check_cv(cv, y, classifier=stratified).split(X, y, **metadata)
    if not (splits := [Split(rows[train], rows[test]) for train, test in pairs]):
        raise ValueError("cv gave no splits. If it is a generator, an earlier fit has used it up; pass a list.")
    return splits


def is_partition(splits: list[Split], n: int) -> bool:
    """Whether each row is tested once, by a fit to all the rows outside its fold."""
    row_sets = [np.concatenate([test for _, test in splits]), *map(np.concatenate, splits)]
    return all(np.array_equal(np.sort(rows), np.arange(n)) for rows in row_sets)


def fold_labels(splits: list[Split], n: int) -> np.ndarray:
    if not is_partition(splits, n):
        raise ValueError("cv must test each row once and train on all the others, as KFold does.")
    labels = np.empty(n, int)
    for fold, (_, test) in enumerate(splits):
        labels[test] = fold
    return labels
