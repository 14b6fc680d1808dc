"""How `path` and `tune` recognise the built-in scores, and how a surrogate reaches those and nothing else.

`Model.along_axes` and `Model.taylor_model` are right only at the λ that a search asks about, but a user's
criterion may evaluate its smoother anywhere. So that criterion always gets the exact smoother, and the surrogate
is offered beside it. A built-in takes the offer if it is called with the very smoother and log λ that the
criterion was given.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

from jax import Array

from jaxloo._contract.model import Model
from jaxloo._contract.smoother import Smoother, check_smoother
from jaxloo._core.tree import Tree
from jaxloo._core.types import ArrayLike, F, PyTree
from jaxloo._scores.dispatch import Function

Criterion = Callable[..., Array]


class AtLambda(Tree):
    """A smoother with its λ, which a function of the two takes in place of both."""

    smoother: Smoother
    log_lam: Array


def takes_tuned(function: F) -> F:
    @functools.wraps(function)
    def wrapped(smoother: Model | AtLambda, *arguments: Any, **keywords: Any) -> Any:
        both = (smoother.smoother, smoother.log_lam) if isinstance(smoother, AtLambda) else (smoother,)
        return function(*both, *arguments, **keywords)

    return cast(F, wrapped)


class _Offer(NamedTuple):
    smoother: Model
    log_lam: Array
    surrogate: Model


_offer: contextvars.ContextVar[_Offer | None] = contextvars.ContextVar("offer", default=None)


@contextlib.contextmanager
def offering(smoother: Model, log_lam: Array, surrogate: Model) -> Iterator[None]:
    token = _offer.set(_Offer(smoother, log_lam, surrogate))
    try:
        yield
    finally:
        _offer.reset(token)


class Declaration(NamedTuple):
    criterion: Criterion
    of_solution: Function
    read_options: Callable[..., PyTree]
    check: Callable[[object], None]
    direct: bool
    standard_error: Criterion | None
    is_likelihood: bool
    trial: Callable[..., PyTree] | None


def built_in(
    of_solution: Function,
    read_options: Callable[..., PyTree] = lambda smoother: None,
    check: Callable[[object], None] = check_smoother,
    direct: bool = True,
    standard_error: Criterion | None = None,
    is_likelihood: bool = False,
    trial: Callable[..., PyTree] | None = None,
) -> Callable[[F], F]:
    """Declare that a function of `(smoother, log_lam)` needs the solution at that λ and no other.

    Args:
        of_solution: what it computes from that solution and its options.
        read_options: makes those options from the smoother and the keywords, for use at many λ.
        check: raises unless the smoother is of a kind that it serves.
        direct: as for `Model.prepared`.
        standard_error: the function that gives its standard error, if there is one.
        is_likelihood: whether it can compare the values of a family's parameter.
        trial: tries the options on the smoother, and returns cheaper ones if those will do.
    """

    def declare(function: F) -> F:
        @takes_tuned
        @functools.wraps(function)
        def declared(smoother: Model, log_lam: ArrayLike = None, *options: Any, **keywords: Any) -> Array:
            check(smoother)
            if (offer := _offer.get()) and smoother is offer.smoother and log_lam is offer.log_lam:
                smoother = offer.surrogate
            return function(smoother, log_lam, *options, **keywords)

        vars(declared)["declaration"] = Declaration(
            declared, of_solution, read_options, check, direct, standard_error, is_likelihood, trial
        )
        return cast(F, declared)

    return declare


def declaration_of(criterion: Criterion) -> Declaration | None:
    declaration = getattr(criterion, "declaration", None)
    # `functools.wraps` copies attributes to a user's wrapper, which promises nothing.
    return declaration if isinstance(declaration, Declaration) and declaration.criterion is criterion else None
