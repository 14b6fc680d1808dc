"""A criterion together with its keywords, in a form that can cross `jit` without compiling again."""

import dataclasses
import functools
import pickle
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial, PyTreeDef

from jaxloo._contract.smoother import Smoother
from jaxloo._core.tree import Tree, is_concrete, static
from jaxloo._inputs.folds import Folds
from jaxloo._scores.criteria import read_loss
from jaxloo._scores.surrogates import Keywords, declaration_of, offering

Criterion = Callable[..., Array]


@dataclasses.dataclass(frozen=True)
class _Labels:
    """An array-like that stays concrete under `jit`, and is compared by its contents."""

    value: Any = dataclasses.field(compare=False)
    contents: bytes = dataclasses.field(repr=False)


class Objective(Tree):
    """Each leaf of the keywords is in `numbers` or in `constants`, and None in the other."""

    numbers: list[Any]
    constants: tuple[Any, ...] = static()
    structure: PyTreeDef = static()
    criterion: Criterion = static()

    @property
    def keywords(self) -> Keywords:
        constants = (leaf.value if isinstance(leaf, _Labels) else leaf for leaf in self.constants)
        leaves = [constant if n is None else n for n, constant in zip(self.numbers, constants, strict=True)]
        return jax.tree.unflatten(self.structure, leaves)

    @property
    def built_in(self) -> bool:
        """Whether the criterion leaves the exact smoother alone if it is offered a stand-in."""
        return declaration_of(self.criterion) is not None

    @property
    def footprint(self) -> int:
        """Roughly how many numbers a score holds beyond the fit's own."""
        return min(256 * sum(np.size(leaf) for leaf in jax.tree.leaves(self.keywords.get("folds"))), 2**20)

    def __call__(self, smoother: Smoother, log_lam: Array, stand_in: Smoother | None = None) -> Array:
        """The score at `log_lam`, of shape (k,) or (targets, k). A `stand_in` must be right there."""
        log_lam = smoother.user_shape(log_lam)
        with offering(smoother, log_lam, stand_in or smoother):
            score = self.criterion(smoother, log_lam, **self.keywords)
        if jnp.shape(score) not in [(), smoother.response.y.shape[1:]]:
            raise ValueError(f"criterion must give one score, or one a target, but gave shape {jnp.shape(score)}.")
        return jnp.asarray(score).astype(smoother.dtype)


def read_objective(smoother: Smoother, criterion: Criterion, keywords: Keywords) -> Objective:
    if not callable(criterion):
        raise TypeError(f"criterion must be a function such as jaxloo.gcv or jaxloo.loo, but is {criterion!r}.")
    criterion, bound = _unbound(criterion)
    keywords = {**bound, **keywords}
    if declaration := declaration_of(criterion):
        keywords = declaration.read_keywords(smoother, keywords)
        if "loss" in keywords:
            keywords = {**keywords, "loss": read_loss(keywords["loss"])}
    elif "folds" in keywords and is_concrete(keywords["folds"]):
        keywords["folds"] = _labels(keywords["folds"])  # they set shapes
    leaves, structure = jax.tree.flatten(keywords, is_leaf=lambda leaf: isinstance(leaf, Folds | Partial))
    return Objective(
        numbers=[leaf if _is_numeric(leaf) else None for leaf in leaves],
        constants=tuple(None if _is_numeric(leaf) else _constant(leaf) for leaf in leaves),
        structure=structure,
        criterion=criterion,
    )


def _unbound(criterion: Criterion) -> tuple[Criterion, Keywords]:
    """A `partial` of a built-in criterion is that criterion with keywords. A user's may need its own concrete."""
    if isinstance(criterion, functools.partial) and not criterion.args and declaration_of(criterion.func):
        return criterion.func, criterion.keywords
    return criterion, {}


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, float | np.floating | Array | Folds | Partial) or (
        isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
    )


def _constant(leaf: Any) -> Any:
    return _labels(leaf) if hasattr(leaf, "__array__") else leaf


def _labels(value: Any) -> _Labels:
    value = np.asarray(value) if isinstance(value, Array) else value
    return _Labels(value, pickle.dumps(value))


def criterion_name(criterion: Criterion) -> str:
    name = getattr(_unbound(criterion)[0], "__name__", "<none>")
    return name.upper() if name in ("gcv", "loo", "reml") else name if name.isidentifier() else "score"
