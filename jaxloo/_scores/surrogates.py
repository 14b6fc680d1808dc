"""How a cheap stand-in for a smoother reaches the built-in criteria, and nothing else.

`Smoother.survey` and `Smoother.quadratic` are right only at the λ that a search asks about, but a user's
criterion may evaluate its smoother anywhere. So a criterion always gets the exact smoother, and the stand-in
is offered beside it. A built-in takes the offer if it is called with the very smoother and log λ that the
criterion was given.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from jax import Array

from jaxloo._contract.smoother import Smoother

F = TypeVar("F", bound=Callable[..., Array])
Keywords = dict[str, Any]
KeywordReader = Callable[[Smoother, Keywords], Keywords]


class _Offer(NamedTuple):
    smoother: Smoother
    log_lam: Array
    stand_in: Smoother


_offer: contextvars.ContextVar[_Offer | None] = contextvars.ContextVar("offer", default=None)


@contextlib.contextmanager
def offering(smoother: Smoother, log_lam: Array, stand_in: Smoother) -> Iterator[None]:
    token = _offer.set(_Offer(smoother, log_lam, stand_in))
    try:
        yield
    finally:
        _offer.reset(token)


class Declaration(NamedTuple):
    function: Callable[..., Array]
    read_keywords: KeywordReader
    standard_error: Callable[..., Array] | None


def at_one_lam(
    read_keywords: KeywordReader = lambda _, keywords: keywords, standard_error: Callable[..., Array] | None = None
) -> Callable[[F], F]:
    """Declare that a function of `(smoother, log_lam)` evaluates the smoother there and nowhere else.

    `read_keywords` checks and prepares its keywords before a search traces them.
    """

    def declare(function: F) -> F:
        @functools.wraps(function)
        def declared(smoother: Smoother, log_lam: Any = None, *options: Any, **keywords: Any) -> Array:
            if (offer := _offer.get()) and smoother is offer.smoother and log_lam is offer.log_lam:
                smoother = offer.stand_in
            return function(smoother, log_lam, *options, **keywords)

        vars(declared)["declaration"] = Declaration(declared, read_keywords, standard_error)
        return cast(F, declared)

    return declare


def declaration_of(criterion: Callable[..., Array]) -> Declaration | None:
    declaration = getattr(criterion, "declaration", None)
    # `functools.wraps` copies attributes to a user's wrapper, which promises nothing.
    return declaration if isinstance(declaration, Declaration) and declaration.function is criterion else None
