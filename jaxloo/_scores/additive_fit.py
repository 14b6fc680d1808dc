"""What the fit of an additive model reports on its terms."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxloo._contract.model import Model, Solution
from jaxloo._core.compiled import numpy_or_jit
from jaxloo._core.control import take
from jaxloo._core.precision import answer, narrowed
from jaxloo._core.tree import fetched, namespace
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._inputs.limits import check_memory
from jaxloo._models.additive.design import Design, for_matrix_of
from jaxloo._models.additive.model import AdditivePredictor
from jaxloo._models.additive.protocol import Term
from jaxloo._models.additive.table import Columns
from jaxloo._models.glm.variants import LevelHat
from jaxloo._scores.fit import Fit, centred_covariance, kept, times_scale, uncentred
from jaxloo._scores.ranges import log_lam_range
from jaxloo._scores.significance import random_p_value
from jaxloo._scores.summary import Table
from jaxloo._scores.term_tests import Evidence, hint, p_values, penalty_matrix

_COVARIANCE_COPIES = 4  # that are held while it is put together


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
        sums = [(fetched(self.level_df) if layout.apart else each[layout.span]).sum(axis=0) for layout in layouts]
        return dict(zip(self.terms, answer(self.df.dtype, lambda: sums), strict=True))

    @property
    def covariance(self) -> Array:
        if (apart := self.predictor.design.apart) is None:
            return super().covariance
        check_memory(
            "The covariance of all the levels", _COVARIANCE_COPIES * len(self.coef) ** 2, self.df.dtype, "Use .partial."
        )
        parts = self.predictor.uncentring(), self.centred_covariance, self.source.evaluate(_level_covariances)
        return self.answer(_with_levels, *parts, self.scale, span=(1 + apart.start, 1 + apart.stop))

    @kept
    def level_df(self) -> Array:
        return self.source.evaluate(_level_df)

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
        if layout.apart:
            effects, variances = self.parameters["levels"], self.source.evaluate(_level_variances)
            return self.answer(_partial_of_levels, design, effects, variances, self.scale, columns, incomplete)
        block = fetched(self.centred_covariance)[span, span]
        arrays = (self.predictor.replace(table=None), self.parameters["coef"], block, self.scale, columns, incomplete)
        return answer(
            self.df.dtype, lambda: _partial(*for_matrix_of(len(columns) * len(block), arrays), position=position)
        )

    def _tables(self) -> tuple[Table, Table, Table, tuple[str, ...]]:
        predictor, model, layouts = self.predictor, self.source.model, self.predictor.design.layouts
        # Beyond its range a λ changes nothing, and an infinite one would leave ΣλS undefined.
        log_lam = np.clip(self.source.log_lam, *log_lam_range(model)) if model.penalty_count else None  # type: ignore[arg-type]
        source, lam = self.source.replace(log_lam=log_lam), np.exp(log_lam if model.penalty_count else [])  # type: ignore[arg-type]
        unscaled, coef = np.asarray(source.evaluate(centred_covariance)), self.parameters["coef"]
        df, hints = {name: float(value) for name, value in self.term_df.items()}, []

        if self.one_target:
            curvatures, penalty = np.asarray(source.evaluate(_curvatures)), penalty_matrix(predictor, lam)
            evidence = Evidence(
                coef,
                unscaled[1:, 1:],
                float(self.scale),
                self._residual_dof,
                penalty,
                curvatures,
                self.residuals,  # type: ignore[arg-type]
            )
            p = dict(zip(self.terms, p_values(predictor, evidence), strict=True))
            hints = [text for layout in layouts if (text := hint(predictor, layout, df[layout.term.name], evidence))]
        else:
            p, hints = dict.fromkeys(self.terms, np.nan), ["Terms have no p-values under the multinomial family."]
        if (apart := predictor.design.apart) is not None:
            variances, each = self.scale * np.asarray(source.evaluate(_level_variances)), np.asarray(self.level_df)
            p[apart.term.name] = random_p_value(self.parameters["levels"], variances, each, self._residual_dof)  # type: ignore[arg-type]

        plain = np.r_[True, predictor.design.columns_of(lambda term: not (term.is_smooth or term.is_random))]
        names = np.array(["(intercept)", *predictor.design.labels(predictor.table.levels, of_matrix=True)], object)
        variances = np.asarray(uncentred(predictor.uncentring(), unscaled, self.scale)).diagonal().T  # type: ignore[arg-type, assignment]
        estimates = np.concatenate([self.intercept[None], coef])
        return (
            self._coefficient_table(names[plain].tolist(), estimates[plain], variances[plain]),  # type: ignore[arg-type]
            Table("term", ("df", "p-value"), {name: (df[name], p[name]) for name in self.terms}),
            self._variance_components(),
            tuple(hints),
        )

    def _variance_components(self) -> Table:
        """A random effect's variance is the scale over its λ."""
        lam = dict(zip(self.source.model.penalty_names or (), np.ravel(self.source.log_lam), strict=False))  # type: ignore[arg-type]
        scale = float(self.scale) if self.family is None or self.family.has_scale else 1.0
        random = [layout.term.name for layout in self.predictor.design.layouts if layout.term.is_random]
        variances = {name: scale * np.exp(-lam[name]) for name in random}
        variances |= {"residual": scale} if random and self.family is None else {}
        rows = {name: (variance, np.sqrt(variance)) for name, variance in variances.items()}
        return Table("random effect", ("variance", "standard deviation"), rows)  # type: ignore[arg-type]


def _curvatures(model: Model, solution: Solution, _: None) -> Array:
    return solution.curvatures()


def _column_df(model: Model, solution: Solution, _: None) -> Array:
    return solution.column_df()


def _level_df(model: Model, solution: LevelHat, _: None) -> Array:
    return solution.level_df()


def _level_variances(model: Model, solution: LevelHat, _: None) -> Array:
    return solution.level_variances()


def _level_covariances(model: Model, solution: LevelHat, _: None) -> tuple[Array, Array]:
    return solution.level_covariances()


@numpy_or_jit("span")
def _with_levels(
    centre: Array, dense: Array, levels: tuple[Array, Array], scale: Array, span: tuple[int, int]
) -> Array:
    centre, dense, (cross, own), scale = narrowed((centre, dense, levels, scale))
    xp, p = namespace(dense), len(dense)
    order = np.r_[: span[0], p : p + len(own), span[1] : p]
    whole = xp.block([[dense, cross], [cross.T, own]])
    return uncentred(xp.pad(centre, (0, len(own))), whole, scale)[np.ix_(order, order)]


@numpy_or_jit()
def _partial_of_levels(
    design: Design, effects: Array, variances: Array, scale: Array, columns: Columns, incomplete: Numbers | None
) -> Partial:
    design, effects, variances, scale, columns = narrowed((design, effects, variances, scale, columns))
    xp, (codes, values) = namespace(effects), design.level_entries(columns, effects.dtype)
    values = values if incomplete is None else xp.where(incomplete, np.nan, values)
    return Partial(values * take(effects, codes), abs(values) * xp.sqrt(scale * take(variances, codes)))


@numpy_or_jit("position")
def _partial(
    predictor: AdditivePredictor,
    coef: Array,
    block: Array,
    scale: Array,
    columns: Columns,
    incomplete: Numbers | None,
    position: int,
) -> Partial:
    """`block` is the term's part of (XᵀWCX + ΣλS)⁻¹, with a last axis if each target or class has its own."""
    predictor, coef, block, scale, columns = narrowed((predictor, coef, block, scale, columns))
    xp, (layout, learnt) = namespace(block), list(predictor.design.each_term())[position]
    X = predictor.columns_of(layout, learnt, columns, block.dtype)
    variance = times_scale(xp.einsum("ij,jk...,ik->i...", X, block, X, optimize=True), scale, 1)
    partial = Partial(X @ coef[layout.span], xp.sqrt(xp.maximum(variance, 0)))
    if incomplete is None:
        return partial
    return Partial(*(xp.where(incomplete[:, None] if a.ndim == 2 else incomplete, np.nan, a) for a in partial))
