"""Leaving out groups of rows under a family: by one Newton step, or by going on to the true refit."""

import jax.numpy as jnp
from jax import Array, lax

from jaxloo._core.control import take
from jaxloo._inputs.folds import Folds
from jaxloo._linalg import lapack
from jaxloo._linalg.factorisations import inverted, solve
from jaxloo._linalg.tolerances import tolerance
from jaxloo._models.dense.hat import ProjectedHat
from jaxloo._models.glm import newton
from jaxloo._models.glm.levels import LevelProblem
from jaxloo._models.glm.problem import Mode, Problem, applied
from jaxloo._models.glm.span import joined


def fold_shifts(
    problem: Problem, mode: Mode, slopes: tuple[Array, Array], gaussian: ProjectedHat, folds: Folds
) -> tuple[Array, Array]:
    """How far each row's η moves when its fold is left out, (n, m), and the rows where that is undefined."""
    (n, m), r, covariance = problem.offset.shape, problem.span.width, problem.keep(mode.inverse)

    def one_step(rows: Array) -> Array:
        span, (g, c), size = problem.span.on_rows(rows), (take(a, rows) for a in slopes), len(rows)
        if isinstance(problem, LevelProblem):
            gram = problem.gram(slopes[1].at[rows].set(0, mode="drop"))
            pull = problem.coordinates(jnp.zeros_like(slopes[0]).at[rows].set(g, mode="drop"))
            return take(problem.times(problem.z_of(problem.solve(gram, inverted(problem.jacobian(gram)), pull))), rows)
        if size >= r:
            jacobian = problem.jacobian(mode.gram - span.gram(c))
            return span.times(problem.keep(solve(jacobian, span.coordinates(g).reshape(-1, 1))).reshape(m, r))
        # Woodbury's identity gives a system as large as the fold.
        B = joined(span.parts)
        Q = jnp.einsum("ir,arbs,js->iajb", B, covariance.reshape(m, r, m, r), B)
        system = jnp.eye(size * m, dtype=Q.dtype) - jnp.einsum("iac,icjb->iajb", c, Q).reshape(size * m, -1)
        return applied(Q.reshape(size * m, -1), solve(system, g.reshape(-1, 1))).reshape(size, m)

    def refit(rows: Array) -> Array:
        without = problem.replace(w=problem.w.at[rows].set(0, mode="drop"))
        v = newton.with_derivatives(without, newton.solve(without, mode.v))
        return take(problem.times(problem.z_of(v) - mode.z), rows)

    def fold(rows: Array) -> tuple[Array, Array]:
        undefined = _loses_rank(gaussian, rows)
        return (refit if folds.exact else one_step)(jnp.where(undefined, n, rows)), undefined

    least = min(stack.shape[1] for stack in folds.dropped)
    return folds.each(
        fold, m * m * r * (1 + (n + m * r) // least if folds.exact or isinstance(problem, LevelProblem) else 1)
    )


def _loses_rank(gaussian: ProjectedHat, rows: Array) -> Array:
    """Whether the other rows leave some unpenalised direction undetermined."""
    free = lax.stop_gradient(take(gaussian.basis.free, rows) * jnp.sqrt(take(gaussian.weights.values, rows))[:, None])
    if not free.size:
        return jnp.array(False)
    largest = lapack.eigh(free.T @ free if len(free) > free.shape[1] else free @ free.T)[0][-1]
    return largest > 1 - tolerance(free)
