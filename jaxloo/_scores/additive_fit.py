"""What the fit of an additive model reports on its terms."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxloo._contract.model import Model, Solution
from jaxloo._core.compiled import numpy_or_jit
from jaxloo._core.precision import answer, narrowed
from jaxloo._core.tree import fetched, namespace
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._models.additive.design import Design, for_matrix_of
from jaxloo._models.additive.model import AdditivePredictor
from jaxloo._models.additive.protocol import Term
from jaxloo._models.additive.table import Columns
from jaxloo._models.dense.orthonormal import Centre
from jaxloo._scores.fit import Fit, kept, times_scale


class Partial(NamedTuple):
    """A term's contribution to the prediction, and its pointwise standard error."""

    effect: Array
    standard_error: Array


class AdditiveFit(Fit):
    """A `Fit` that also reports on each term. η is `.intercept`, plus the terms' partial effects and any offset."""

    predictor: AdditivePredictor

    @property
    def terms(self) -> tuple[str, ...]:
        """The terms' names, such as "spline(age)"."""
        return tuple(layout.term.name for layout in self.predictor.design.layouts)

    @property
    def term_df(self) -> dict[str, Array]:
        """Each term's degrees of freedom. With the intercept's, they add up to `.df`."""
        each, layouts = fetched(self.column_df), self.predictor.design.layouts
        sums = answer(self.df.dtype, lambda: [each[layout.span].sum(axis=0) for layout in layouts])
        return dict(zip(self.terms, sums, strict=True))

    @kept
    def column_df(self) -> Array:
        return self.source.evaluate(_column_df)

    def term(self, which: Term | str | int) -> Term:
        """One of the terms, given itself, its name, its position, or a column that no other term uses."""
        return self.predictor.design.layouts[self.predictor.position(which)].term

    def partial(self, term: Term | str | int, new: ArrayLike = None) -> Partial:
        """A term's partial effect xᵀβ, with the Bayesian standard error that mgcv reports.

        That is √(xᵀ·`covariance`·x), where x is a row that is zero outside the term's columns. It is centred on the
        data, except for a random effect or a varying coefficient.

        Args:
            term: as for `term`.
            new: data with the term's columns, or just the values if it has one. The default is the fit's own rows.

        Returns:
            A `Partial`, whose parts are (rows,) or (rows, targets).

        >>> import jaxloo as jl
        >>> line = jl.fit(jl.additive({"x": [0, 1, 2]}, [1, 3, 5], [jl.linear("x")]))
        >>> round(float(line.partial("x", [3]).effect[0]), 6)
        4.0
        """
        position, design, table = self.predictor.position(term), self.predictor.design, self.predictor.table
        layout = design.layouts[position]
        columns = table.rows.used_by(layout.term) if new is None else table.read(new, [layout.term])
        span, incomplete = slice(1 + layout.start, 1 + layout.stop), table.incomplete if new is None else None
        block = fetched(self.centred_covariance)[span, span]
        arrays = (design, self.predictor.centre, self.coef, block, self.scale, columns, incomplete)
        return answer(
            self.df.dtype, lambda: _partial(*for_matrix_of(len(columns) * len(block), arrays), position=position)
        )


def _column_df(model: Model, solution: Solution, _: None) -> Array:
    return solution.column_df()


@numpy_or_jit("position")
def _partial(
    design: Design,
    centre: Centre,
    coef: Array,
    block: Array,
    scale: Array,
    columns: Columns,
    incomplete: Numbers | None,
    position: int,
) -> Partial:
    """`block` is the term's part of (XᵀWCX + ΣλS)⁻¹, with a last axis if each target or class has its own."""
    design, centre, coef, block, scale, columns = narrowed((design, centre, coef, block, scale, columns))
    xp, (layout, learnt) = namespace(block), list(design.each_term())[position]
    span, X = layout.span, layout.matrix(learnt, layout.covariates(columns, block.dtype))
    X = jax.tree.map(lambda a: a[span], centre)(X) if layout.term.is_centred else X
    variance = times_scale(xp.einsum("ij,jk...,ik->i...", X, block, X, optimize=True), scale, 1)
    partial = Partial(X @ coef[span], xp.sqrt(xp.maximum(variance, 0)))
    if incomplete is None:
        return partial
    return Partial(*(xp.where(incomplete[:, None] if a.ndim == 2 else incomplete, np.nan, a) for a in partial))
