"""`additive`, and what its fit reports."""

import functools
import operator
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo import _inputs as inputs
from jaxloo._contract.data import observe
from jaxloo._contract.predictor import Fit, Predictor
from jaxloo._contract.smoother import Smoother
from jaxloo._core.compiled import jit, prepare
from jaxloo._core.precision import answer, narrowed
from jaxloo._core.tree import is_concrete, static
from jaxloo._inputs.axis import Axis, read_covariate
from jaxloo._inputs.float32 import check_not_flattened
from jaxloo._inputs.weights import Weights
from jaxloo._models.additive.design import Columns, Design, Layout, Levels, design_for, key, lay_out, size_of
from jaxloo._models.additive.table import check_not_measured, read_factor, read_table, select_columns
from jaxloo._models.additive.terms import Factor, Smooth, Term
from jaxloo._models.dense.linear import Linear
from jaxloo._models.dense.orthonormal import Centre
from jaxloo._models.dense.penalties import Penalties, analyse, owners_of, read_penalties
from jaxloo._models.dense.projected import Projected, ProjectedHat
from jaxloo._models.dense.regression import regression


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

    def term(self, which: Any) -> Term:
        """One of the terms, given itself, its name or its position."""
        name = getattr(which, "name", which)
        if name not in self.terms and not (isinstance(name, int) and 0 <= name < len(self.terms)):
            raise ValueError(f"term must be one of {self.terms} or its position, but is {which!r}.")
        return self.predictor.design.layouts[name if isinstance(name, int) else self.terms.index(name)].term

    def partial(self, term: Any, new: Any = None) -> Partial:
        """A term's partial effect, with the Bayesian standard error that mgcv reports.

        Args:
            term: the term, its name, or its position among the terms.
            new: data with the term's columns, or just the values if it has one. The default is the fit's own rows.
        """
        index = self.terms.index(self.term(term).name)
        columns = self.predictor.rows if new is None else self.predictor.read(new, only=index)
        incomplete = self.predictor.incomplete if new is None else None
        arrays = (self.predictor, self.parameters, self.shared["inverse"][index], columns, incomplete)
        return answer(self.df.dtype, lambda: _partial(*arrays, index))


@jit("index")
def _partial(
    predictor: "AdditivePredictor",
    parameters: Any,
    inverse: Array,
    columns: Columns,
    incomplete: Array | None,
    index: int,
) -> Partial:
    predictor, parameters, inverse, columns = narrowed((predictor, parameters, inverse, columns))
    layout, centre = predictor.design.layouts[index], predictor.centre
    span = slice(layout.start, layout.stop)
    X = (predictor.design.term(index, columns, inverse.dtype) - centre.origin[span]) - centre.offset[span]
    spread = jnp.einsum("ij,jk...,ik->i...", X, inverse, X)
    spread = spread[:, None] if spread.ndim < parameters["coef"].ndim else spread
    found = Partial(X @ parameters["coef"][span], jnp.sqrt(jnp.maximum(spread, 0) * parameters["variance"]))
    return found if incomplete is None else Partial(*(jnp.where(incomplete, jnp.nan, part.T).T for part in found))


class AdditivePredictor(Predictor):
    design: Design
    centre: Centre
    axes: dict[str, Axis]
    rows: Columns
    incomplete: Array | None  # as in `Smoother`
    levels: tuple[tuple[Hashable, tuple[Any, ...]], ...] = static()
    names: inputs.Names = static()

    fit_type: ClassVar[Any] = AdditiveFit

    def read(self, new: Any, only: int | None = None) -> Columns:
        layouts = self.design.layouts if only is None else self.design.layouts[only : only + 1]
        numeric, categorical = _columns_used([layout.term for layout in layouts])
        used, frame = list(dict.fromkeys(numeric + categorical)), inputs.as_frame(new)
        if len(used) == 1 and frame is None and not isinstance(new, Mapping) and np.ndim(new) == 1:
            table = {used[0]: new}
        else:
            table = read_table("new", new)
            if self.names is not None and frame is not None:  # a position means the column that stood there
                stood = {c: c if c in self.names else self.names[c] for c in used}  # type: ignore[call-overload]
                table = select_columns("new", table, list(stood.values()))
                table = {c: table[stood[c]] for c in used}
        table = select_columns("new", table, used)
        numbers = {key(c): self.axes[key(c)].measure(f"Column {c!r}", table[c]) for c in numeric}
        codes = {key(c): read_factor(c, table[c], dict(self.levels)[c])[1] for c in categorical}
        return Columns(numbers=numbers, codes=codes)

    def grid(self, column: Hashable, points: int) -> np.ndarray:
        """Even steps over a numeric column's range, in its own units."""
        x = np.asarray(self.rows.numbers[key(column)], float)
        return self.axes[key(column)].values_at(np.linspace(x.min(), x.max(), points))

    def predict(self, parameters: Any, new: Columns) -> Array:
        return self.centre(self.design.matrix(new, self.centre.origin.dtype)) @ parameters["coef"] + parameters["level"]

    def coef(self, parameters: Any) -> Array:
        return parameters["coef"]

    def intercept(self, parameters: Any) -> Array:
        return parameters["level"]


class Additive(Linear):
    terms: AdditivePredictor

    def predictor(self) -> AdditivePredictor:
        return self.terms

    def parameters(self, hat: ProjectedHat) -> dict[str, Array]:
        return {**super().parameters(hat), "variance": hat.rss() / hat.residual_df()}

    def shared(self, hat: ProjectedHat) -> dict[str, list[Array]]:
        spans = [slice(layout.start, layout.stop) for layout in self.terms.design.layouts]
        inverse = self.inverse(hat, jnp.eye(self.X.shape[1], dtype=self.X.dtype))
        each = self.column_df(hat)
        return {"term_df": [jnp.sum(each[span]) for span in spans], "inverse": [inverse[span, span] for span in spans]}


def _columns_used(terms: list[Term]) -> tuple[list[Hashable], list[Hashable]]:
    numeric = [
        c for t in terms if not isinstance(t, Factor) for c in (t.columns if isinstance(t, Smooth) else [t.column])
    ]
    categorical = [t.column if isinstance(t, Factor) else getattr(t, "by", None) for t in terms]
    return list(dict.fromkeys(numeric)), list(dict.fromkeys(c for c in categorical if c is not None))


def _read_terms(terms: Any) -> list[Term]:
    listed = list(terms) if isinstance(terms, Iterable) else [terms]
    if not listed or not all(isinstance(term, Term) for term in listed):
        raise TypeError(f"terms must be a list made with jaxloo.spline, tensor, linear and factor, but is {terms!r}.")
    names = [term.name for term in listed]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"terms lists {sorted(repeated)} more than once; keep one of each.")
    return listed


def additive(data: Any, y: Any, terms: Any, *, weights: Any = None) -> Smoother:
    """An additive model: an intercept plus the terms. Its fit is an `AdditiveFit`.

    There is one λ for each penalty, in the order of the terms, then of a `by` factor's sorted levels,
    then of a tensor's margins.

    Args:
        data: a pandas or Polars frame, a dict of columns or a 2-D array. Dates count in seconds.
        y, weights: as for `ols`.
        terms: a list made with `spline`, `tensor`, `linear` and `factor`.
    """
    terms = _read_terms(terms)
    numeric, categorical = _columns_used(terms)
    table = select_columns("data", read_table("data", data), numeric + categorical)
    arguments = {**{f"column {c!r}": values for c, values in table.items()}, "y": y, "weights": weights}
    inputs.check_aligned(arguments)
    given = inputs.read_response(y, weights, len(next(iter(table.values()))))
    given = given._replace(index_digest=inputs.index_digest(*arguments.values()))
    y, weights, _ = given

    read = {key(c): read_covariate(f"Column {c!r}", table[c], weights) for c in numeric}
    listed, levels, codes = {term.column: term.levels for term in terms if isinstance(term, Factor)}, {}, {}
    for c in categorical:
        levels[c], codes[key(c)] = read_factor(c, table[c], listed.get(c), weights)
        if c not in listed:
            check_not_measured(c, table[c], levels[c])
            terms.append(Factor(c))
    incomplete = None
    if weights is not None:
        incomplete = _any_of([*(c.incomplete for c in read.values()), *(code < 0 for code in codes.values())])
        codes = {name: code.clip(0) for name, code in codes.items()}
    columns = Columns(numbers={name: covariate.distances for name, covariate in read.items()}, codes=codes)
    for column in {c for term in terms if isinstance(term, Smooth) for c in term.columns}:
        x = columns.numbers[key(column)]
        if is_concrete((x, weights)) and np.ptp(x if weights is None else x[np.asarray(weights) > 0]) == 0:
            raise ValueError(f"Column {column!r} has only one distinct value, and a spline needs two; drop the term.")

    _check_memory(terms, levels, y)
    layouts, penalty_list, penalty_names = lay_out(terms, levels)
    if (width := layouts[-1].stop) == 0:
        raise ValueError("terms holds only factors with one level, which leaves nothing to fit.")
    observed = observe(given, *(c.given for c in read.values()), incomplete=incomplete, others=codes)
    row_weights, dtype = observed.weights, observed.dtype
    check_not_flattened({f"Column {name}": covariate.given for name, covariate in read.items()}, row_weights)
    columns = columns.replace(numbers={name: inputs.own(x, dtype) for name, x in columns.numbers.items()})
    axes = {name: covariate.axis for name, covariate in read.items()}
    design, X = prepare(
        _build, columns, {name: axis.origin for name, axis in axes.items()}, row_weights, layouts=layouts
    )

    blocks, shape = read_penalties(penalty_list, width, None) if penalty_list else ((), ())
    penalties = analyse(blocks, width) if blocks else Penalties(owners=owners_of(np.zeros(width, int), 1))
    smoother = regression(X, observed, True, penalties, (), shape if blocks else None, None, penalty_names)
    assert isinstance(smoother, Projected) and isinstance(smoother.model, Linear)
    predictor = AdditivePredictor(
        design=design,
        centre=smoother.model.centre,
        axes=axes,
        rows=columns,
        incomplete=incomplete,
        levels=tuple(levels.items()),
        names=inputs.column_names(data),
    )
    spans = [np.arange(width, dtype=np.int32)[penalty.columns] for penalty in penalty_list] or [np.arange(0)]
    supports = np.repeat(np.arange(len(spans), dtype=np.int32), list(map(len, spans))), np.concatenate(spans)
    model = Additive(**{**vars(smoother.model), "supports": supports}, terms=predictor)
    return smoother.replace(model=model)


def _any_of(masks: list[Any]) -> Any:
    """The union of masks, or None if it is known to be empty."""
    masks = [mask for mask in masks if mask is not None and (not is_concrete(mask) or mask.any())]
    return functools.reduce(operator.or_, masks) if masks else None


def _check_memory(terms: list[Term], levels: Levels, y: Any) -> None:
    (width, penalised), n = size_of(terms, levels), len(y)
    job, remedy = (
        f"A model of {n:,} rows and {width:,} coefficients",
        "Lower k or the number of levels, or use matrix_free.",
    )
    # The penalties are taken apart on the host, and a float32 model matrix is often factorised in float64.
    inputs.check_memory(job, (12 * penalised + 4 * width) * width, np.float64, remedy)
    inputs.check_memory(job, 2 * n * width + 4 * min(n, width) ** 2, np.float64, remedy, y)


@jit("layouts")
def _build(
    columns: Columns, origins: dict[str, Array], weights: Weights, layouts: tuple[Layout, ...]
) -> tuple[Design, Array]:
    design = design_for(layouts, columns, origins, weights.values)
    return design, design.matrix(columns, weights.values.dtype)
