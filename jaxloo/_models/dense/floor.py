"""The least λ that a dense smoother can serve in its float type."""

import jax
import numpy as np
from jax import Array

from jaxloo._core.compiled import numpy_or_jit
from jaxloo._core.control import segment_reduce
from jaxloo._core.precision import USE_FLOAT64
from jaxloo._core.tree import Tree, is_concrete, namespace, static
from jaxloo._core.types import Numbers
from jaxloo._linalg.arithmetic import divide, squares
from jaxloo._models.dense.penalties import Penalties

_SLACK = 1e-3  # in log λ, so that a search can stand on the floor whatever its rounding


class Floor(Tree):
    log_lam: Array  # (k,)
    serves_zero: Numbers | np.bool_  # whether the rank is so clear that λ = 0 has an answer, though a tiny λ has none
    strict: bool = static(default=True)  # whether lower λ are refused, or only left out of searches

    def admits(self, log_lam: Numbers) -> Array | np.bool_:
        return ((log_lam >= self.log_lam - _SLACK) | ((log_lam == -np.inf) & self.serves_zero)).all()

    def check(self, log_lam: Numbers) -> None:
        if self.strict and is_concrete((self, log_lam)) and not jax.tree.map(np.asarray, self).admits(log_lam):
            raise ValueError(
                f"For this data, float32 cannot resolve a log λ below {np.round(self.log_lam, 2).squeeze()}, because "
                f"the rounding of some column would show in the fit. {USE_FLOAT64}"
            )


@numpy_or_jit()
def hiding(noise: Array, penalties: Penalties) -> Array:
    """The log λ, (k,), that outweigh `noise` in the columns of X, wherever the penalties act."""
    xp, scale, roots = namespace(noise), noise.max(), penalties.inverse_roots
    unit = divide(noise, scale)
    each = unit**2 if roots is None else squares(roots * unit.astype(roots.dtype)[None], 1)
    totals = segment_reduce("add", each, penalties.owners.labels, penalties.owners.count)
    return xp.log(totals).astype(noise.dtype) + 2 * xp.log(scale)
