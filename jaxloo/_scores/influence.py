"""How much each row moves the fit."""

import numpy as np
from jax import Array

from jaxloo._contract.smoother import Hat, Smoother, check_smoother
from jaxloo._core.tree import Tree
from jaxloo._core.types import ArrayLike
from jaxloo._linalg.arithmetic import squares
from jaxloo._scores.dispatch import evaluate, own_rows


class Influence(Tree):
    """Deletion diagnostics, one a row, as R defines them for least squares.

    With a penalty, tr H takes the place of the number of coefficients. A row of weight zero has no
    influence, and a row with leverage 1 has NaN.

    Attributes:
        leverage: hᵢ.
        studentized: the residual over its standard error, with σ estimated without the row.
        cooks_distance, dffits: the change in the fit when the row is deleted.
    """

    leverage: Array
    studentized: Array
    cooks_distance: Array
    dffits: Array
    coefficient_changes: Array | None

    @property
    def dfbetas(self) -> Array:
        """The change in each coefficient over its standard error, (n, coefficients), intercept first."""
        if self.coefficient_changes is None:
            raise AttributeError("dfbetas needs a model with a design matrix, and this smoother has none.")
        return self.coefficient_changes


def influence(smoother: Smoother, log_lam: ArrayLike = None) -> Influence:
    """How much each row moves the fit, in closed form.

    With LOO residuals r, Cook's distance is wr²h/(df·σ²), and DFFITS is r·√(wh) over the σ of the other rows.

    Args:
        smoother, log_lam: as for `loo`.

    Returns:
        An `Influence`: leverages, studentised residuals, Cook's distances, DFFITS and DFBETAS.

    >>> import jaxloo as jl
    >>> int(jl.influence(jl.ols([[0], [1], [2], [3]], [0, 1, 2, 4])).cooks_distance.argmax())
    3
    """
    check_smoother(smoother)
    return evaluate(_influence, smoother, log_lam, trim=own_rows)


def _influence(smoother: Smoother, hat: Hat, _: None) -> Influence:
    xp, counted, rss = hat.xp, smoother.weights.counted, hat.rss()[None]
    w, h, complement = (
        xp.where(counted, a, 1)[:, None] for a in (hat.weights.values, hat.leverages(), hat.complements())
    )
    r, undefined = hat.loo_residuals()
    r = xp.where(undefined[:, None], np.nan, xp.where(counted[:, None], xp.sqrt(w) * r, 0))
    sigma_without = xp.sqrt((rss - complement * r**2) / (hat.residual_df() - 1))
    Z, changes = hat.coefficient_weights(), None
    if Z is not None:
        Z = xp.where(counted[:, None], xp.sqrt(w) * Z, 0)
        changes = (Z / xp.sqrt(squares(Z, 0))[None])[:, :, None] * (r / sigma_without)[:, None]
    by_target = {
        "studentized": r * xp.sqrt(complement) / sigma_without,
        "cooks_distance": r**2 * h * hat.residual_df() / (hat.df() * rss),
        "dffits": r * xp.sqrt(h) / sigma_without,
        "coefficient_changes": changes,
    }
    return Influence(leverage=xp.where(counted, h[:, 0], 0), **smoother.shaped(by_target))
