"""`matrix_free`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxloo import _inputs as inputs
from jaxloo._contract.data import Data, Response, observe
from jaxloo._contract.model import RANGE_MARGIN
from jaxloo._contract.smoother import Smoother
from jaxloo._core.compiled import jit, prepare
from jaxloo._core.precision import eps
from jaxloo._core.tree import is_concrete
from jaxloo._linalg.arithmetic import squares
from jaxloo._models.iterative.operators import Operator, entries, read_design, read_operator
from jaxloo._models.iterative.solver import Iterative
from jaxloo._models.probes import check_probe_memory, draw_probes, probed, read_probes


def matrix_free(
    X: Any,
    y: Any,
    *,
    key: Array,
    probes: int = 64,
    penalties: Any = None,
    weights: Any = None,
    intercept: bool = True,
    coef_shape: Any = None,
    preconditioner: Any = None,
    max_iterations: int = 500,
) -> Smoother:
    """Penalised regression that never factorises, with leverages and df estimated as by `hutchinson`.

    A score whose solves did not converge is NaN.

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
    options = {
        "coef_shape": shape,
        "intercept": inputs.check_flag("intercept", intercept),
        "max_iterations": inputs.check_count("max_iterations", max_iterations, 2),
        "penalty_shape": (len(penalties),) if several else (),
        "names": inputs.column_names(X),
    }
    arrays = (operator, listed, preconditioner and Partial(preconditioner), data)
    solver, faults = prepare(_solver, *arrays, **options)
    for fault, found in faults.items() if is_concrete(faults) else ():
        if found:
            raise ValueError(fault)
    check_probe_memory(solver, count, operator.shape[1])
    response, on_probes = prepare(_respond, solver, key, count=count)
    return probed(solver.replace(response=response, index_digest=data.index_digest), on_probes)


@jit("coef_shape", "intercept", "max_iterations", "penalty_shape", "names")
def _solver(
    X: Operator,
    penalties: tuple[Operator, ...] | None,
    preconditioner: Any,
    data: Data,
    coef_shape: tuple[int, ...],
    intercept: bool,
    max_iterations: int,
    penalty_shape: tuple[int, ...],
    names: inputs.Names,
) -> tuple[Iterative, dict[str, Array]]:
    y, weights, valid = data.response.y, data.weights, data.valid
    solver = Iterative(
        **vars(data),
        penalty_shape=penalty_shape,
        X=X,
        penalties=penalties,
        preconditioner=preconditioner,
        diagonals=valid,
        ends=valid,
        coef_shape=coef_shape,
        intercept=intercept,
        max_iterations=max_iterations,
        shares_krylov=penalties is None and preconditioner is None,
        names=names,
    )
    constant, w = lax.stop_gradient(solver), lax.stop_gradient(weights.values)
    trial = jax.random.normal(jax.random.key(0), (X.shape[1], 4), y.dtype)
    image = constant.X.apply(jnp.column_stack([trial, trial[:, 0] - 2 * trial[:, 1]]))
    slack = eps(y) ** 0.5
    faults = {
        "X must be a linear function with finite values, with no constant term.": ~(
            squares(image[:, 4] - image[:, 0] + 2 * image[:, 1]) <= slack**2 * squares(image)
        )
    }
    asymmetric = indefinite = jnp.array(False)

    trace = w @ squares(constant.centre(image[:, :4]), 1) / 4
    exact = constant.X.column_squares(w)
    if exact is not None and intercept:
        exact = jnp.maximum(exact - constant.X.transpose(w[:, None])[:, 0] ** 2 / jnp.sum(w), slack * exact)
    diagonals = [jnp.full(X.shape[1], trace / X.shape[1]) if exact is None else exact]
    for S in constant.penalties or [None]:
        form = trial.T @ (trial if S is None else S.apply(trial))
        asymmetric |= ~(squares(form - form.T) <= slack**2 * squares(form))
        exact = jnp.ones(X.shape[1], y.dtype) if S is None else S.diagonal()
        diagonals.append(jnp.full(X.shape[1], jnp.trace(form) / trial.size) if exact is None else exact)
        indefinite |= jnp.any(jnp.diagonal(form) < 0) | jnp.any(diagonals[-1] < 0)
    faults["penalties must be symmetric; for ‖Dβ‖², pass DᵀD."] = asymmetric
    faults["penalties must be positive semi-definite; for ‖Dβ‖², pass DᵀD."] = indefinite

    stacked = jnp.stack(diagonals)
    # The spectrum is unknown, so the range is set by the ratio of the diagonals where each penalty acts.
    ratios = jnp.where((stacked[1:] > 0) & (stacked[0] > 0), stacked[0] / stacked[1:], jnp.nan)
    typical, total = (
        jnp.nan_to_num(jnp.nanmean(jnp.log(ratios), axis=1)),
        jnp.log(jnp.fmax(jnp.nansum(ratios, axis=1), 1e-30)),
    )
    high = total + RANGE_MARGIN if penalties is None else typical + RANGE_MARGIN + 3
    ends = jnp.stack([typical - RANGE_MARGIN, jnp.maximum(high, typical + 1)])
    return solver.replace(
        diagonals=stacked, ends=ends, valid=valid & ~jnp.any(jnp.stack(list(faults.values())))
    ), faults


@jit("count")
def _respond(solver: Iterative, key: Array, count: int) -> tuple[Response, Response]:
    """y and the probes go through as one block, so that X is read once for both."""
    y = solver.response.y
    both = solver.respond(jnp.concatenate([y, draw_probes(key, solver.weights, count)], axis=1))
    response, probes = (
        jax.tree.map(lambda a, part=part: a[..., part], both) for part in (slice(y.shape[1]), slice(y.shape[1], None))
    )
    return response.replace(missing=solver.response.missing), probes
