"""`additive`, and what its fit reports."""

from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jaxloo._contract.predictor import Fit, Predictor
from jaxloo._contract.smoother import Smoother
from jaxloo._core.compiled import numpy_or_jit, prepare
from jaxloo._core.precision import answer, narrowed
from jaxloo._core.tree import is_concrete, namespace, static
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._inputs import check_memory
from jaxloo._models.additive.design import Design, Layout, for_matrix_of, lay_out, learn_design, levels_of
from jaxloo._models.additive.protocol import Term
from jaxloo._models.additive.table import Columns, Table, read_data
from jaxloo._models.dense.hat import Parameters, ProjectedHat
from jaxloo._models.dense.linear import Linear
from jaxloo._models.dense.orthonormal import Centre
from jaxloo._models.dense.penalties import Penalties, Penalty, analyse, owners_of, read_penalties
from jaxloo._models.dense.stages import Regression, factorised

# Rough counts of the arrays that are held at once, for refusing a model that cannot fit in memory.
_ROOT_COPIES = 12  # as large as the penalties' stacked roots, while those are analysed
_SQUARE_COPIES = 4  # as large as XᵀWX, while it is factorised


class Partial(NamedTuple):
    """A term's contribution to the prediction, centred on the data, and its pointwise standard error."""

    effect: Array
    standard_error: Array


class AdditiveFit(Fit):
    """A `Fit` that also reports on each term. The prediction is `.intercept` plus the terms' partial effects."""

    predictor: "AdditivePredictor"

    @property
    def terms(self) -> tuple[str, ...]:
        """The terms' names, such as "spline(age)"."""
        return tuple(layout.term.name for layout in self.predictor.design.layouts)

    @property
    def term_df(self) -> dict[str, Array]:
        """Each term's degrees of freedom. With 1 for the intercept, they add up to `.df`."""
        return dict(zip(self.terms, self.shared["term_df"], strict=True))

    def term(self, which: Term | str | int) -> Term:
        """One of the terms, given itself, its name or its position."""
        return self.predictor.design.layouts[self._position(which)].term

    def partial(self, term: Term | str | int, new: ArrayLike = None) -> Partial:
        """A term's partial effect xᵀβ, with the Bayesian standard error that mgcv reports.

        That is √(σ²·xᵀ(XᵀWX + ΣλS)⁻¹x), where x is a centred row that is zero outside the term's columns.

        Args:
            term: the term, its name, or its position among the terms.
            new: data with the term's columns, or just the values if it has one. The default is the fit's own rows.

        Returns:
            A `Partial`, whose parts are (rows,) or (rows, targets).

        >>> import jaxloo as jl
        >>> line = jl.fit(jl.additive({"x": [0, 1, 2]}, [1, 3, 5], [jl.linear("x")]))
        >>> round(float(line.partial("linear(x)", [3]).effect[0]), 6)
        4.0
        """
        position, design, table = self._position(term), self.predictor.design, self.predictor.table
        term = design.layouts[position].term
        columns = table.rows.used_by(term) if new is None else table.read(new, [term])
        inverse, incomplete = self.shared["inverse"][position], table.incomplete if new is None else None
        arrays = (design, self.predictor.centre, self.parameters, inverse, columns, incomplete)

        def compute() -> Partial:
            return _partial(*for_matrix_of(len(columns) * len(inverse), arrays), position=position)

        return answer(self.df.dtype, compute)

    def _position(self, which: Term | str | int) -> int:
        name = getattr(which, "name", which)
        if name not in self.terms and not (isinstance(name, int) and 0 <= name < len(self.terms)):
            raise ValueError(f"term must be one of {self.terms} or its position, but is {which!r}.")
        return name if isinstance(name, int) else self.terms.index(name)


@numpy_or_jit("position")
def _partial(
    design: Design,
    centre: Centre,
    parameters: Parameters,
    inverse: Array,
    columns: Columns,
    incomplete: Numbers | None,
    position: int,
) -> Partial:
    """`inverse` is the term's block of (XᵀWX + ΣλS)⁻¹, with a last axis if each target has its own λ."""
    design, centre, parameters, inverse, columns = narrowed((design, centre, parameters, inverse, columns))
    xp, (layout, learnt) = namespace(inverse), list(design.each_term())[position]
    span = slice(layout.start, layout.stop)
    X = jax.tree.map(lambda a: a[span], centre)(layout.matrix(learnt, layout.covariates(columns, inverse.dtype)))
    effect, spread = X @ parameters["coef"][span], xp.einsum("ij,jk...,ik->i...", X, inverse, X, optimize=True)
    spread = spread[:, None] if spread.ndim < effect.ndim else spread
    partial = Partial(effect, xp.sqrt(xp.maximum(spread, 0) * parameters["variance"][None]))
    if incomplete is None:
        return partial
    return Partial(*(xp.where(incomplete[:, None] if a.ndim == 2 else incomplete, np.nan, a) for a in partial))


class AdditivePredictor(Predictor):
    design: Design
    table: Table
    centre: Centre

    fit_type: ClassVar[type[Fit]] = AdditiveFit

    def read(self, new: ArrayLike) -> Columns:
        return self.table.read(new, [layout.term for layout in self.design.layouts])

    def predict(self, parameters: Parameters, new: Columns) -> Array:
        return _predict(*for_matrix_of(len(new) * self.design.width, (self.design, self.centre, parameters, new)))

    def run(self, parameters: Parameters, new: Columns, one_target: bool) -> Array:
        return self.predict(parameters, new)  # which takes either shape, and compiles if it should

    def coef(self, parameters: Parameters) -> Array:
        return parameters["coef"]

    def intercept(self, parameters: Parameters) -> Array:
        return parameters["level"]


@numpy_or_jit()
def _predict(design: Design, centre: Centre, parameters: Parameters, new: Columns) -> Array:
    design, centre, parameters, new = narrowed((design, centre, parameters, new))
    return centre(design.matrix(new, centre.origin.dtype)) @ parameters["coef"] + parameters["level"][None]


class Additive(Linear):
    """A regression on the model matrix, which also knows the terms behind its columns."""

    design: Design | None  # these two are for predictions, so the padded form does without them
    table: Table | None
    spans: tuple[tuple[int, int], ...] = static()  # each term's columns

    def predictor(self) -> AdditivePredictor:
        assert self.design is not None and self.table is not None, "A padded smoother only scores."
        return AdditivePredictor(design=self.design, table=self.table, centre=self.centre)

    def padded(self, rows: int) -> Self:
        return super().padded(rows).replace(design=None, table=None)

    def parameters(self, hat: ProjectedHat) -> Parameters:
        return {**super().parameters(hat), "variance": hat.rss() / hat.residual_df()}

    def shared(self, hat: ProjectedHat) -> dict[str, list[Array]]:
        spans, each = [slice(*span) for span in self.spans], self.column_df(hat)
        inverse = self.inverse(hat, hat.xp.eye(self.X.shape[1], dtype=self.X.dtype))
        return {
            "term_df": [hat.xp.sum(each[span]) for span in spans],
            "inverse": [inverse[span, span] for span in spans],
        }


def additive(data: ArrayLike, y: ArrayLike, terms: Term | Iterable[Term], *, weights: ArrayLike = None) -> Smoother:
    """An additive model, ŷ = β₀ + Σfⱼ(x), which minimises Σwᵢ(yᵢ − ŷᵢ)² + Σλₖ·βᵀSₖβ.

    There is one λ for each penalty, in the order of the terms, then of a `by` factor's sorted levels,
    then of a tensor's margins.

    Args:
        data: a pandas or Polars frame, a dict of columns or a 2-D array. Dates count in seconds.
        y, weights: as for `ols`.
        terms: a list made with `spline`, `tensor`, `linear` and `factor`.

    Returns:
        A smoother, whose fit is an `AdditiveFit`.

    >>> import jaxloo as jl
    >>> data = {"x": [0, 1, 2, 3, 4, 5], "site": list("ababab")}
    >>> model = jl.additive(data, [0, 3, 2, 5, 4, 7], [jl.spline("x", k=4), jl.factor("site")])
    >>> round(float(jl.fit(model, 0.0).predict({"x": [6], "site": ["b"]})[0]), 6)
    8.0
    """
    listed, implied = _read_terms(terms)
    table, observed = read_data(data, y, weights, listed, implied)
    _check_memory(listed + implied, table, observed.response.y)
    layouts = lay_out(listed + implied, table.levels)
    if (width := layouts[-1].stop) == 0:
        raise ValueError("terms holds only factors with one level, which leaves nothing to fit.")
    origins = {name: np.asarray(axis.origin, np.float64) for name, axis in table.axes.items()}
    arrays = for_matrix_of(len(table.rows) * width, (table.rows, origins, observed.weights.values))
    design, X = prepare(_built, *arrays, layouts=layouts)

    named = design.penalties(table.levels)
    penalties = [penalty for _, penalty in named]
    blocks, shape = read_penalties(penalties, width, None) if penalties else ((), None)
    regression = Regression(
        **vars(observed),
        penalty_shape=shape,
        penalty_names=tuple(name for name, _ in named),
        X=X,
        penalties=analyse(blocks, width) if blocks else Penalties(owners=owners_of(np.zeros(width, int), 1)),
        blocks=() if is_concrete(blocks) else blocks,  # they are kept only for their derivatives
        supports=_supports(penalties),
        intercept=True,
        names=None,
    )
    smoother, spans = factorised(regression), tuple((layout.start, layout.stop) for layout in layouts)
    return smoother.replace(model=Additive(**vars(smoother.model), design=design, table=table, spans=spans))


def _read_terms(terms: Term | Iterable[Term]) -> tuple[list[Term], list[Term]]:
    """The terms that the user listed, and the others that those imply."""
    listed = list(terms) if isinstance(terms, Iterable) else [terms]
    if not listed or not all(isinstance(term, Term) for term in listed):
        raise TypeError(f"terms must be a list made with jaxloo.spline, tensor, linear and factor, but is {terms!r}.")
    names = [term.name for term in listed]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"terms lists {sorted(repeated)} more than once; keep one of each.")
    return listed, list(dict.fromkeys(other for term in listed for other in term.implied if other.name not in names))


def _supports(penalties: Sequence[Penalty]) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of a penalty and a column that counts towards its df, which the unpenalised ones of its curve do."""
    pairs = [(label, column) for label, penalty in enumerate(penalties) for column in np.asarray(penalty.columns)]
    labels, columns = np.array(pairs, np.int32).reshape(-1, 2).T.copy()
    return labels, columns


def _check_memory(terms: Sequence[Term], table: Table, y: Numbers) -> None:
    sizes, n = [term.size(levels_of(term, table.levels)) for term in terms], len(y)
    width, root_rows = sum(size.width for size in sizes), sum(size.width * size.penalties_per_column for size in sizes)
    job = f"A model of {n:,} rows and {width:,} coefficients"
    remedy = "Lower k or the number of levels, or use matrix_free."
    # The penalties are taken apart on the host, and a float32 model matrix is often factorised in float64.
    check_memory(job, (_ROOT_COPIES * root_rows + _SQUARE_COPIES * width) * width, np.float64, remedy)
    check_memory(job, 2 * n * width + _SQUARE_COPIES * min(n, width) ** 2, np.float64, remedy, y)


@numpy_or_jit("layouts")
def _built(columns: Columns, origins: dict[str, Array], w: Array, layouts: tuple[Layout, ...]) -> tuple[Design, Array]:
    design = learn_design(layouts, columns, origins, w)
    return design, design.matrix(columns, w.dtype)
