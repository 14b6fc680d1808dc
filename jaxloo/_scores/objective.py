"""A criterion together with its keywords, in a form that can cross `jit` without compiling again."""

import dataclasses
import functools
import inspect
import pickle
from abc import abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial, PyTreeDef

from jaxloo._contract.model import Model, Solution
from jaxloo._core.tree import Tree, is_concrete, namespace, static
from jaxloo._core.types import ArrayLike, Numbers, PyTree
from jaxloo._inputs.folds import Folds
from jaxloo._scores.built_in import Criterion, declaration_of, offering
from jaxloo._scores.dispatch import (
    Function,
    M,
    evaluate_checked,
    evaluate_in_numpy,
    in_numpy,
    options_of_type,
    with_padding,
)

Keywords = dict[str, Any]

_NUMBERS_PER_DROPPED_ROW = 256  # roughly what leaving out a fold holds for each of its rows
_MOST_FOLD_NUMBERS = 2**20  # beyond this, folds go through in chunks of their own


class Objective(Tree):
    """`log_lam` has shape (k,) or (targets, k) here, whatever the user's shape."""

    built_in: ClassVar[bool]  # whether it needs nothing but the solution at `log_lam`, and takes padded rows
    is_likelihood: bool = static(default=True)  # whether it may compare the values of a family's parameter

    @abstractmethod
    def scored(self, smoother: Model, log_lam: Array, surrogate: Model) -> tuple[Array, Array | None]:
        """The score, and df if that comes with it. The surrogate is right at `log_lam`."""

    @property
    @abstractmethod
    def folds(self) -> PyTree:
        """The folds that it leaves out, or None."""

    def prepared(self, smoother: M, log_lam: Array) -> M:
        """The form of the smoother in which to score it at this one λ."""
        return smoother

    def in_numpy(self, smoother: Model) -> Callable[[Array], tuple[Array, Array]] | None:
        """The score and df as a function of one log λ that compiles nothing, if there is one."""
        return None

    def guarded(self) -> "Objective":
        """The score that a search should see, which is raised where `Solution.distrust` says."""
        return self

    @property
    def has_natural_zero(self) -> bool:
        """Whether the score is known to have no large offset."""
        return False

    @property
    def footprint(self) -> int:
        """Roughly how many numbers a score holds beyond the solution's own."""
        dropped = sum(np.size(leaf) for leaf in jax.tree.leaves(self.folds))
        return min(_NUMBERS_PER_DROPPED_ROW * dropped, _MOST_FOLD_NUMBERS)

    def with_df(self, smoother: Model, log_lam: Array, surrogate: Model | None = None) -> tuple[Array, Array | None]:
        score, df = self.scored(smoother, log_lam, surrogate or smoother)
        return _checked(score, smoother), df

    def __call__(self, smoother: Model, log_lam: Array, surrogate: Model | None = None) -> Array:
        return self.with_df(smoother, log_lam, surrogate)[0]


def _checked(score: Array, smoother: Model) -> Array:
    if np.shape(score) not in [(), smoother.response.y.shape[1:]]:
        raise ValueError(f"criterion must give one score, or one a target, but gave shape {np.shape(score)}.")
    return namespace(score).asarray(score).astype(smoother.dtype)


@dataclasses.dataclass(frozen=True)
class _WithDf:
    """Both come from one solution, which for most smoothers is nearly all of the work."""

    of_solution: Function

    def __call__(self, smoother: Model, solution: Solution, options: PyTree) -> tuple[Array, Array]:
        return self.of_solution(smoother, solution, options), solution.df()


@dataclasses.dataclass(frozen=True)
class _Guarded:
    of_solution: Function
    is_log: bool

    def __call__(self, smoother: Model, solution: Solution, options: PyTree) -> Array:
        score = self.of_solution(smoother, solution, options)
        return score + solution.distrust() if self.is_log else score * (1 + solution.distrust())


class BuiltIn(Objective):
    options: PyTree
    of_solution: Function = static()
    direct: bool = static()  # as for `Model.prepared`

    built_in: ClassVar[bool] = True

    def scored(self, smoother: Model, log_lam: Array, surrogate: Model) -> tuple[Array, Array]:
        return evaluate_checked(_WithDf(self.of_solution), surrogate, log_lam, self.options)

    def __call__(self, smoother: Model, log_lam: Array, surrogate: Model | None = None) -> Array:
        return _checked(evaluate_checked(self.of_solution, surrogate or smoother, log_lam, self.options), smoother)

    def prepared(self, smoother: M, log_lam: Array) -> M:
        return smoother.prepared(log_lam, self.direct)  # type: ignore[return-value]

    def in_numpy(self, smoother: Model) -> Callable[[Array], tuple[Array, Array]] | None:
        if (both := in_numpy(smoother, self.options)) is None:
            return None

        def scored(log_lam: Array) -> tuple[Array, Array]:
            score, df = evaluate_in_numpy(_WithDf(self.of_solution), both[0], log_lam, both[1])
            return _checked(score, smoother), df

        return scored

    def guarded(self) -> Objective:
        return self.replace(of_solution=_Guarded(self.of_solution, self.is_likelihood))

    @property
    def folds(self) -> PyTree:
        return options_of_type(self.options, Folds) or None

    @property
    def has_natural_zero(self) -> bool:
        return not options_of_type(self.options, Partial)


@dataclasses.dataclass(frozen=True)
class _Labels:
    """An array-like that stays concrete under `jit`, and is compared by its contents."""

    value: ArrayLike = dataclasses.field(compare=False)
    contents: bytes = dataclasses.field(repr=False)


class Custom(Objective):
    """A user's criterion. Each leaf of its keywords is in `numbers` or in `constants`, and None in the other."""

    numbers: list[Numbers | float | None]
    constants: tuple[Hashable, ...] = static()
    structure: PyTreeDef = static()
    criterion: Criterion = static()

    built_in: ClassVar[bool] = False

    @property
    def keywords(self) -> Keywords:
        constants = (leaf.value if isinstance(leaf, _Labels) else leaf for leaf in self.constants)
        leaves = [constant if n is None else n for n, constant in zip(self.numbers, constants, strict=True)]
        return jax.tree.unflatten(self.structure, leaves)

    @property
    def folds(self) -> PyTree:
        return self.keywords.get("folds")

    def scored(self, smoother: Model, log_lam: Array, surrogate: Model) -> tuple[Array, None]:
        log_lam = smoother.user_shape(log_lam)
        with offering(smoother, log_lam, surrogate):
            return self.criterion(smoother, log_lam, **self.keywords), None


def read_objective(smoother: Model, criterion: Criterion, keywords: Keywords, trial: bool = True) -> Objective:
    """Without `trial`, nothing is evaluated on the smoother."""
    if not callable(criterion):
        raise TypeError(f"criterion must be a function such as jaxloo.gcv or jaxloo.loo, but is {criterion!r}.")
    criterion, bound = _unbound(criterion)
    keywords = {**bound, **keywords}
    if declaration := declaration_of(criterion):
        declaration.check(smoother)
        if keywords and (unknown := set(keywords) - set(inspect.signature(criterion).parameters)):
            raise TypeError(f"{criterion.__name__} takes no keyword {', '.join(sorted(unknown))}.")
        options = declaration.read_options(smoother, **keywords)
        return BuiltIn(
            options=declaration.trial(smoother, options) if trial and declaration.trial else options,
            of_solution=declaration.of_solution,
            direct=declaration.direct,
            is_likelihood=declaration.is_likelihood,
        )
    if "folds" in keywords and is_concrete(keywords["folds"]):
        keywords["folds"] = _labels(keywords["folds"])  # they set shapes
    leaves, structure = jax.tree.flatten(keywords)
    return Custom(
        numbers=[leaf if _is_numeric(leaf) else None for leaf in leaves],
        constants=tuple(None if _is_numeric(leaf) else _constant(leaf) for leaf in leaves),
        structure=structure,
        criterion=criterion,
    )


def padded_pair(smoother: M, objective: Objective, others: PyTree = None) -> tuple[M, Objective]:
    """`with_padding`, unless the criterion is a user's, which must see the rows as they are."""
    return with_padding(smoother, objective, others) if objective.built_in else (smoother, objective)


def _unbound(criterion: Criterion) -> tuple[Criterion, Keywords]:
    """A `partial` of a built-in criterion is that criterion with keywords. A user's may need its own concrete."""
    if isinstance(criterion, functools.partial) and not criterion.args and declaration_of(criterion.func):
        return criterion.func, criterion.keywords
    return criterion, {}


def _is_numeric(leaf: object) -> bool:
    return isinstance(leaf, float | np.floating | Array) or (
        isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
    )


def _constant(leaf: Hashable) -> Hashable:
    return _labels(leaf) if hasattr(leaf, "__array__") else leaf


def _labels(value: ArrayLike) -> _Labels:
    value = np.asarray(value) if isinstance(value, Array) else value
    return _Labels(value, pickle.dumps(value))


def criterion_name(criterion: Criterion) -> str:
    name = getattr(_unbound(criterion)[0], "__name__", "<none>")
    return name.upper() if name in ("gcv", "loo", "reml") else name if name.isidentifier() else "score"
