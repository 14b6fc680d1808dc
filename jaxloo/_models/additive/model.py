"""`additive`, and how its fit predicts."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jaxloo._contract.data import Data
from jaxloo._contract.family import Family
from jaxloo._contract.predictor import Predictor
from jaxloo._contract.smoother import Smoother
from jaxloo._core.compiled import numpy_or_jit, prepare
from jaxloo._core.control import take
from jaxloo._core.precision import narrowed
from jaxloo._core.small import in_numpy_if_on_host
from jaxloo._core.tree import fetched, is_concrete, is_numpy, namespace, static
from jaxloo._core.types import ArrayLike, Numbers, PyTree, T
from jaxloo._inputs import check_memory
from jaxloo._inputs.frames import Names
from jaxloo._inputs.options import check_flag
from jaxloo._linalg.arithmetic import masked
from jaxloo._models.additive.design import Design, Layout, for_matrix_of, lay_out, learn_design, levels_of
from jaxloo._models.additive.protocol import Term
from jaxloo._models.additive.table import Columns, Table, column_named, read_data
from jaxloo._models.dense.hat import Parameters, ProjectedHat
from jaxloo._models.dense.linear import Linear
from jaxloo._models.dense.orthonormal import Centre
from jaxloo._models.dense.penalties import Penalties, Penalty, analyse, owners_of, read_penalties
from jaxloo._models.dense.stages import Regression, factorised
from jaxloo._models.glm.levels import Levels, levels_for
from jaxloo._models.glm.outcome import read_likelihood

MANY_LEVELS = 200  # from here, eliminating a random effect is quicker than factorising its columns

# Rough counts of the arrays that are held at once, for refusing a model that cannot fit in memory.
_ROOT_COPIES = 12  # as large as the penalties' stacked roots, while those are analysed
_SQUARE_COPIES = 4  # as large as XᵀWX, while it is factorised


class NewRows(NamedTuple):
    columns: Columns
    excluded: np.ndarray | None  # a mask of the model matrix
    has_levels: Numbers | np.bool_ = np.True_  # false if the large factor is excluded


class AdditivePredictor(Predictor):
    design: Design
    table: Table
    centre: Centre
    select: bool = static()

    def position(self, which: Term | str | int) -> int:
        terms, name = [layout.term for layout in self.design.layouts], getattr(which, "name", which)
        if isinstance(name, int | np.integer) and 0 <= name < len(terms):
            return int(name)
        matches = [i for i, term in enumerate(terms) if term.name == name]
        matches = matches or [i for i, term in enumerate(terms) if name in term.columns]
        if len(matches) != 1:
            names = tuple(terms[i].name for i in matches or range(len(terms)))
            raise ValueError(f"term must be one of {names} or its position, but is {which!r}.")
        return matches[0]

    def read(self, new: ArrayLike, exclude: Iterable[Term | str | int] | Term | str | int = ()) -> NewRows:
        terms = [layout.term for layout in self.design.layouts]
        listed = exclude if isinstance(exclude, Iterable) and not isinstance(exclude, str) else [exclude]
        if not (dropped := {terms[self.position(which)] for which in listed}):
            return NewRows(self.table.read(new, terms), None)
        if len(dropped) == len(terms):
            raise ValueError("exclude lists every term, which leaves only .intercept.")
        columns = self.table.read(new, [term for term in terms if term not in dropped])
        has_levels = np.bool_(not any(layout.apart and layout.term in dropped for layout in self.design.layouts))
        return NewRows(
            self.table.filled(columns, len(columns)), self.design.columns_of(dropped.__contains__), has_levels
        )

    def columns_of(self, layout: Layout, learnt: PyTree, rows: Columns, dtype: np.dtype) -> Array:
        """One term's, as its effect is reported."""
        X = layout.matrix(learnt, layout.covariates(rows, dtype))
        return jax.tree.map(lambda a: a[layout.span], self.centre)(X) if layout.term.is_centred else X

    def level_entries(self, new: NewRows) -> tuple[Array, Array]:
        return _level_entries(self.design, self.centre, new)

    def predict(self, parameters: Parameters, new: NewRows) -> Array:
        arrays = self.design, self.centre, parameters, new
        return _predict(*for_matrix_of(len(new.columns) * self.design.width, arrays))

    def run(self, parameters: Parameters, new: NewRows, one_target: bool) -> Array:
        return self.predict(parameters, new)  # which takes either shape, and compiles if it should

    def map_new(self, function: Callable[[NewRows], T], new: NewRows, rows: int) -> T:
        return super().map_new(lambda columns: function(new._replace(columns=columns)), new.columns, rows)

    def uncentring(self) -> Array:
        centre = fetched(self.centre)
        return masked(centre.origin + centre.offset, _uncentred(self.design))

    def coef(self, parameters: Parameters) -> Array:
        if (apart := self.design.apart) is None:
            return parameters["coef"]
        coef, levels = parameters["coef"], parameters["levels"]
        return namespace(coef).concatenate([coef[: apart.start], levels, coef[apart.stop :]])

    def coef_names(self) -> Names:
        return self.design.labels(self.table.levels)

    def intercept(self, parameters: Parameters) -> Array:
        return parameters["intercept"]


def _uncentred(design: Design) -> np.ndarray:
    return design.columns_of(lambda term: not term.is_centred)


def _rows(design: Design, centre: Centre, new: NewRows) -> Array:
    """Of the model matrix. An excluded term stands where its reported effect is zero."""
    X = design.matrix(new.columns, centre.origin.dtype)
    if new.excluded is None:
        return X
    return namespace(X).where(new.excluded[None], masked(centre.origin + centre.offset, ~_uncentred(design))[None], X)


@numpy_or_jit()
def _predict(design: Design, centre: Centre, parameters: Parameters, new: NewRows) -> Array:
    design, centre, parameters, new = narrowed((design, centre, parameters, new))
    link = centre(_rows(design, centre, new)) @ parameters["coef"] + parameters["level"][None]
    if "levels" not in parameters:
        return link
    codes, values = _level_entries(design, centre, new)
    return link + values * take(parameters["levels"], codes)


def _level_entries(design: Design, centre: Centre, new: NewRows) -> tuple[Array, Array]:
    codes, values = design.level_entries(new.columns, centre.origin.dtype)
    return codes, masked(values, new.has_levels)


class Additive(Linear):
    """A regression on the model matrix, which also knows the terms behind its columns."""

    design: Design | None  # these two are for predictions, so the padded form does without them
    table: Table | None
    uncentred: Numbers  # a mask of the columns whose means the intercept does not take in
    select: bool = static()

    def predictor(self) -> AdditivePredictor:
        assert self.design is not None and self.table is not None, "A padded smoother only scores."
        return AdditivePredictor(design=self.design, table=self.table, centre=self.centre, select=self.select)

    def padded(self, rows: int) -> Self:
        return super().padded(rows).replace(design=None, table=None)

    def parameters_from(self, coef: Array, level: Array, spread: Array) -> Parameters:
        means = masked(self.centre.origin + self.centre.offset, self.uncentred)
        return {**super().parameters_from(coef, level, spread), "intercept": level - means @ coef}

    def prediction_variances(self, hat: ProjectedHat, new: NewRows) -> Array:  # type: ignore[override]
        return super().prediction_variances(hat, _rows(self.predictor().design, self.centre, new))

    def name_of(self, coef: np.ndarray) -> str:
        column, layouts = self.strongest_column(coef), self.predictor().design.layouts
        return next(layout.term.name for layout in layouts if layout.start <= column < layout.stop)


def additive(
    data: ArrayLike,
    y: ArrayLike,
    terms: Term | Iterable[Term],
    *,
    weights: ArrayLike = None,
    select: bool = False,
    family: Family | str = "gaussian",
    offset: ArrayLike = None,
) -> Smoother:
    """An additive model, ŷ = β₀ + Σfⱼ(x), which minimises Σwᵢ(yᵢ − ŷᵢ)² + Σλₖ·βᵀSₖβ.

    There is one λ for each penalty, in the order of the terms, then of a `by` factor's sorted levels,
    then of a tensor's margins.

    Args:
        data: a pandas or Polars frame, a dict of columns or a 2-D array. Dates count in seconds.
        y, weights: as for `ols`. y may also be the name of a column.
        terms: a list made with `spline`, `tensor`, `thin_plate`, `linear` and `factor`.
        select: also penalise the straight lines in each smooth, with a λ after its own, so that it can vanish.
        family, offset: as for `ridge`.

    Returns:
        A smoother, whose fit is an `AdditiveFit`.

    >>> import jaxloo as jl
    >>> data = {"x": [0, 1, 2, 3, 4, 5], "site": list("ababab")}
    >>> model = jl.additive(data, [0, 3, 2, 5, 4, 7], [jl.spline("x", k=4), jl.factor("site")])
    >>> round(float(jl.fit(model, 0.0).predict({"x": [6], "site": ["b"]})[0]), 6)
    8.0
    """
    listed, implied = _read_terms(terms)
    y, select = column_named(data, y) if isinstance(y, str) else y, check_flag("select", select)
    likelihood = read_likelihood(y, weights, family, offset, data)
    table, observed = read_data(data, likelihood.y, weights, listed, implied)
    apart = _large_factor(listed, table) if observed.one_target and not likelihood.has_classes else None
    _check_memory([term for term in listed + implied if term != apart], table, observed.response.y)
    layouts = lay_out(listed + implied, table.levels, apart)
    if (width := layouts[-1].stop) == 0:
        raise ValueError("terms holds only factors with one level, which leaves nothing to fit.")
    origins = {name: np.asarray(axis.origin, np.float64) for name, axis in table.axes.items()}
    design = learn_design(layouts, table.rows, origins, observed.weights.values)
    X = prepare(_built, *for_matrix_of(len(table.rows) * width, (design, table.rows)), dtype=observed.dtype)

    named = design.penalties(table.levels, select)
    penalties = [penalty for _, penalty in named if penalty is not None]
    blocks, shape = read_penalties(penalties, width, None) if penalties else ((), None)
    analysed = analyse(blocks, width) if blocks else Penalties(owners=owners_of(np.zeros(width, int), 1))

    def gaussian(data: Data) -> Smoother:
        regression = Regression(
            **vars(data),
            penalty_shape=shape,
            penalty_names=tuple(name for name, penalty in named if penalty is not None),
            X=X,
            penalties=analysed,
            blocks=() if is_concrete(blocks) else blocks,  # they are kept only for their derivatives
            supports=_supports(penalties),
            intercept=True,
            names=None,
        )
        smoother = factorised(regression)
        return smoother.replace(
            model=Additive(
                **vars(smoother.model), design=design, table=table, uncentred=_uncentred(design), select=select
            )
        )

    if design.apart is None:
        return likelihood.model(observed, True, gaussian)
    place = {"count": design.apart.counts[0], "position": [penalty for _, penalty in named].index(None)}
    levels = prepare(_levels, *in_numpy_if_on_host((design, table.rows, observed.weights.values)), **place)
    return likelihood.mixed_model(observed, gaussian, levels, design.apart.term.name)


def _large_factor(terms: Sequence[Term], table: Table) -> Term | None:
    counts = {term: len(table.levels[term.categorical[0]]) for term in terms if term.is_random}
    return next((term for term in counts if counts[term] == max(*counts.values(), MANY_LEVELS)), None)


def _levels(design: Design, columns: Columns, w: Array, count: int, position: int) -> Levels:
    return levels_for(*design.level_entries(columns, w.dtype), w, count, position)


def _read_terms(terms: Term | Iterable[Term]) -> tuple[list[Term], list[Term]]:
    """The terms that the user listed, and the others that those imply."""
    listed = list(terms) if isinstance(terms, Iterable) else [terms]
    if not listed or not all(isinstance(term, Term) for term in listed):
        raise TypeError(f"terms must be a list made with jaxloo.spline, linear, factor and the like, but is {terms!r}.")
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
    remedy = "Lower k, make the largest factor random, or use matrix_free."
    # The penalties are taken apart on the host, and a float32 model matrix is often factorised in float64.
    check_memory(job, (_ROOT_COPIES * root_rows + _SQUARE_COPIES * width) * width, np.float64, remedy)
    check_memory(job, 2 * n * width + _SQUARE_COPIES * min(n, width) ** 2, np.float64, remedy, y)


@numpy_or_jit("dtype")
def _built(design: Design, columns: Columns, dtype: np.dtype) -> Array:
    return design.matrix(columns, dtype if is_numpy((design, columns)) else jax.dtypes.canonicalize_dtype(dtype))
