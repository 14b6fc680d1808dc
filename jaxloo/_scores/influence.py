"""How much each row moves the fit."""

from jax import Array

from jaxloo._contract.smoother import Hat, Smoother, check_smoother
from jaxloo._core.tree import Tree
from jaxloo._core.types import ArrayLike
from jaxloo._scores.built_in import takes_tuned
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
            raise AttributeError("dfbetas needs a design matrix with a column for every coefficient; this has none.")
        return self.coefficient_changes


@takes_tuned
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
    leverage = hat.xp.where(smoother.weights.counted, hat.leverages(), 0)
    return Influence(leverage=leverage, **smoother.shaped(hat.deletion()._asdict()))
