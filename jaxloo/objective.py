"""A criterion together with its keywords, in a form that can cross `jit` without compiling again."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .criteria import gcv, read_gamma
from .dispatch import user_shape
from .folds import fold_cv, read_folds
from .smoother import Smoother
from .tree import Tree, static

Criterion = Callable[..., Array]


class Objective(Tree):
    numbers: dict[str, Any]
    settings: tuple[tuple[str, Any], ...] = static()
    criterion: Criterion = static()

    @property
    def footprint(self) -> int:
        """Roughly how many numbers a score holds beyond the fit's own."""
        return min(256 * sum(a.size for a in jax.tree.leaves(self.numbers.get("folds"))), 2**20)

    def __call__(self, smoother: Smoother, log_lam: Array) -> Array:
        """The score at `log_lam`, of shape (k,) or (targets, k)."""
        score = self.criterion(smoother, user_shape(smoother, log_lam), **self.numbers, **dict(self.settings))
        if jnp.shape(score) not in [(), smoother.response.y.shape[1:]]:
            raise ValueError(f"criterion must give one score, or one a target, but gave shape {jnp.shape(score)}.")
        return jnp.asarray(score).astype(smoother.dtype)


def read_objective(smoother: Smoother, criterion: Criterion, keywords: dict[str, Any]) -> Objective:
    if not callable(criterion):
        raise TypeError(f"criterion must be a function such as jaxloo.gcv or jaxloo.loo, but is {criterion!r}.")
    if criterion is gcv and "gamma" in keywords:
        keywords = {**keywords, "gamma": read_gamma(keywords["gamma"])}
    if "folds" in keywords:
        keywords = dict(keywords)
        buffer = keywords.pop("buffer", 0) if criterion is fold_cv else 0
        keywords["folds"] = read_folds(smoother, keywords["folds"], buffer)
    numbers = {name: value for name, value in keywords.items() if _is_numeric(value)}
    settings = tuple((name, value) for name, value in keywords.items() if name not in numbers)
    return Objective(numbers=numbers, settings=settings, criterion=criterion)


def _is_numeric(value: Any) -> bool:
    leaves = jax.tree.leaves(value)
    return bool(leaves) and all(isinstance(leaf, float | np.floating | np.ndarray | jax.Array) for leaf in leaves)


def criterion_name(criterion: Criterion) -> str:
    name = getattr(criterion, "__name__", "<none>")
    return name.upper() if name in ("gcv", "loo", "reml") else name if name.isidentifier() else "score"
