"""`matrix_free`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxloo import _inputs as inputs
from jaxloo._contract.data import Response, observe
from jaxloo._contract.model import RANGE_MARGIN
from jaxloo._contract.smoother import Smoother
from jaxloo._core.compiled import jit, prepare
from jaxloo._core.precision import eps
from jaxloo._core.tree import is_concrete
from jaxloo._core.types import ArrayLike
from jaxloo._inputs.weights import Weights
from jaxloo._linalg.arithmetic import squares
from jaxloo._models.iterative.operators import Operator, entries, read_design, read_operator
from jaxloo._models.iterative.solver import Iterative, centred
from jaxloo._models.probes import check_probe_memory, draw_probes, probed, read_probes

_TRIALS = 4  # random vectors, on which the operators are checked and their traces estimated
_GENERAL_MARGIN = 3  # more log λ at the high end, since a general penalty's least eigenvalues lie below its diagonal
_LEAST_TOTAL = 1e-30  # keeps the range finite, in float32 too, if X is zero


def matrix_free(
    X: ArrayLike,
    y: ArrayLike,
    *,
    key: Array,
    probes: int = 64,
    penalties: ArrayLike = None,
    weights: ArrayLike = None,
    intercept: bool = True,
    coef_shape: int | Sequence[int] | None = None,
    preconditioner: Callable[[Array, Array], Array] | None = None,
    max_iterations: int = 500,
) -> Smoother:
    """Penalised regression that never factorises, with leverages and df estimated as by `hutchinson`.

    It minimises Σwᵢ(yᵢ − b − xᵢᵀβ)² + ΣλₖβᵀSₖβ by Lanczos or conjugate gradients.

    Args:
        X: a SciPy or JAX sparse matrix, an array, or a linear JAX function of the coefficients whose output,
            flattened, has a value for each row.
        y, weights, intercept: as for `ols`. Neither makes X dense.
        key, probes: as for `hutchinson`.
        penalties: a symmetric, positive semi-definite S, as a matrix or the function β ↦ Sβ, or a list of
            them. The default is ridge, for which one Lanczos run serves every λ.
        coef_shape: the shape of the array that functions take. The default is (rows,).
        preconditioner: a function `(lam, v)` that approximates (XᵀWX + ΣλₖSₖ)⁻¹v, symmetric and positive
            definite. The default divides by the diagonal.
        max_iterations: for each solve.

    Returns:
        A smoother with a λ for each penalty. A score whose solves did not converge is NaN.

    >>> import jax
    >>> import jaxloo as jl
    >>> doubled = jl.matrix_free(lambda beta: 2 * beta, [5.0, 10.0], key=jax.random.key(0), intercept=False)
    >>> [round(float(beta), 4) for beta in jl.fit(doubled, 0.0).coef]
    [2.0, 4.0]
    """
    count, values = read_probes(key, probes), entries("X", X)
    given, covariates = inputs.read_response(y, weights, beside=X), [] if values is None else [values]
    dtype, n = inputs.float_type(*covariates, given.y, weights=given.weights), len(given.y)
    shape = tuple(np.atleast_1d(n if coef_shape is None else coef_shape).tolist())
    operator, incomplete = read_design(X, given.weights, n, shape, dtype)
    shape = shape if values is None or coef_shape is not None else operator.shape[1:]
    if operator.shape[1] != np.prod(shape):
        raise ValueError(f"X has shape {operator.shape}, but the coefficients have shape {shape}.")

    several = isinstance(penalties, list | tuple)
    listed = (
        None
        if penalties is None
        else tuple(read_operator("penalties", S, shape, dtype) for S in (penalties if several else [penalties]))
    )
    if listed is not None and {S.shape for S in listed} != {(operator.shape[1],) * 2}:
        raise ValueError(
            f"penalties must each have shape {(operator.shape[1],) * 2}, but have {[S.shape for S in listed]}."
        )
    if preconditioner is not None and not callable(preconditioner):
        raise TypeError(f"preconditioner must be a function (lam, v), but is {preconditioner!r}.")

    data = observe(given, *covariates, incomplete=incomplete, others=(operator, listed))
    intercept = inputs.check_flag("intercept", intercept)
    max_iterations = inputs.check_count("max_iterations", max_iterations, 2)
    trial = prepare(_try_operators, operator, listed, data.weights, data.valid, intercept=intercept)
    for fault, present in trial.faults.items() if is_concrete(trial) else ():
        if present:
            raise ValueError(fault)
    solver = Iterative(
        **vars(data.replace(valid=trial.valid)),
        penalty_shape=(len(penalties),) if several else (),
        X=operator,
        penalties=listed,
        preconditioner=None if preconditioner is None else Partial(preconditioner),
        diagonals=trial.diagonals,
        ends=trial.ends,
        coef_shape=shape,
        intercept=intercept,
        max_iterations=max_iterations,
        shares_krylov=penalties is None and preconditioner is None,
        names=inputs.column_names(X),
    )
    check_probe_memory(solver, count, operator.shape[1])
    response, on_probes = prepare(_respond, solver, key, count=count)
    return probed(solver.replace(response=response), on_probes)


class _Trial(NamedTuple):
    diagonals: Array  # as in `Iterative`
    ends: Array
    faults: dict[str, Array]  # messages, and whether each applies
    valid: Array


@jit("intercept")
def _try_operators(
    X: Operator, penalties: tuple[Operator, ...] | None, weights: Weights, valid: Array, intercept: bool
) -> _Trial:
    X, penalties, weights = lax.stop_gradient((X, penalties, weights))
    w, p = weights.values, X.shape[1]
    trial = jax.random.normal(jax.random.key(0), (p, _TRIALS), w.dtype)
    image = X.apply(jnp.column_stack([trial, trial[:, 0] - 2 * trial[:, 1]]))
    # A fault must show in the first half of the digits, which rounding does not.
    linear = squares(image[:, -1] - image[:, 0] + 2 * image[:, 1]) <= eps(w) * squares(image)
    asymmetric = indefinite = jnp.array(False)

    trace = w @ squares(centred(image[:, :-1], weights, intercept), 1) / _TRIALS
    exact = X.column_squares(w)
    if exact is not None and intercept:
        # Centring cancels, so it is believed down to half of the digits.
        exact = jnp.maximum(exact - X.transpose(w[:, None])[:, 0] ** 2 / jnp.sum(w), eps(w) ** 0.5 * exact)
    diagonals = [jnp.full(p, trace / p) if exact is None else exact]
    for S in penalties or [None]:
        form = trial.T @ (trial if S is None else S.apply(trial))
        asymmetric |= ~(squares(form - form.T) <= eps(w) * squares(form))
        exact = jnp.ones(p, w.dtype) if S is None else S.diagonal()
        diagonals.append(jnp.full(p, jnp.trace(form) / trial.size) if exact is None else exact)
        indefinite |= jnp.any(jnp.diagonal(form) < 0) | jnp.any(diagonals[-1] < 0)
    faults = {
        "X must be a linear function with finite values, with no constant term.": ~linear,
        "penalties must be symmetric; for ‖Dβ‖², pass DᵀD.": asymmetric,
        "penalties must be positive semi-definite; for ‖Dβ‖², pass DᵀD.": indefinite,
    }
    stacked = jnp.stack(diagonals)
    return _Trial(stacked, _ends(stacked, penalties is None), faults, valid & linear & ~asymmetric & ~indefinite)


def _ends(diagonals: Array, is_ridge: bool) -> Array:
    """The spectrum is unknown, so the range of log λ is set by the ratio of the diagonals where each penalty acts."""
    ratios = jnp.where((diagonals[1:] > 0) & (diagonals[:1] > 0), diagonals[:1] / diagonals[1:], jnp.nan)
    typical = jnp.nan_to_num(jnp.nanmean(jnp.log(ratios), axis=1))
    largest = jnp.log(jnp.fmax(jnp.nansum(ratios, axis=1), _LEAST_TOTAL)) if is_ridge else typical + _GENERAL_MARGIN
    return jnp.stack([typical - RANGE_MARGIN, jnp.maximum(largest + RANGE_MARGIN, typical + 1)])


@jit("count")
def _respond(solver: Iterative, key: Array, count: int) -> tuple[Response, Response]:
    """y and the probes go through as one block, so that X is read once for both."""
    y = solver.response.y
    both = solver.respond(jnp.concatenate([y, draw_probes(key, solver.weights, count)], axis=1))
    response, probes = (
        jax.tree.map(lambda a, part=part: a[..., part], both) for part in (slice(y.shape[1]), slice(y.shape[1], None))
    )
    return response.replace(missing=solver.response.missing), probes
