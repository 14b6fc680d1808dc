"""How a regression and a kernel model predict."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxloo import _inputs as inputs
from jaxloo._contract.predictor import Predictor, WithCoefficients, variances_at
from jaxloo._core.control import updated
from jaxloo._core.precision import eps, is_untransformed
from jaxloo._core.small import as_numpy
from jaxloo._core.tree import Tree, fetched, is_concrete, is_numpy, namespace, static
from jaxloo._core.types import ArrayLike, Numbers, PyTree, T
from jaxloo._inputs import Names, read_new_rows
from jaxloo._models.dense.hat import Parameters
from jaxloo._models.dense.orthonormal import Centre

_MOST_NARROWING = 0.01  # of y's spread: how far the rounding of narrowed columns may move a prediction


class Groups(Tree):
    """Every pair of a penalty and a column that it acts on."""

    labels: Numbers
    columns: Numbers
    count: int = static()

    def check_partition(self, width: int) -> None:
        if is_concrete(self):
            owners = np.bincount(np.asarray(self.columns), minlength=width)
            if (owners == 1).all():
                return
            column = int(np.argmax(owners != 1))
            cause = f"column {column} is under {owners[column] or 'no'} penalties"
        elif len(self.columns) == width:
            return
        else:
            cause = "these overlap or leave some out"
        raise ValueError(f"split=True needs penalties that divide the columns among them, but {cause}.")

    def products(self, left: Array, right: Array) -> Iterator[Array]:
        """`left @ right` over each group's columns alone."""
        for label in range(self.count):
            own = self.labels == label
            if self.count == 1:
                yield left @ right
            elif is_numpy((self, left, right)):
                yield left[:, self.columns[own]] @ right[self.columns[own]]
            else:
                inside = jnp.zeros(len(right), bool).at[self.columns].max(own)
                yield jnp.where(inside[None], left, 0) @ right


class LinearPredictor(WithCoefficients):
    centre: Centre
    column_names: Names = static()
    made_in_float64: bool = static()
    groups: Groups | None = None
    split: bool = static(default=False)

    uses_namespace: ClassVar[bool] = True

    def read(self, new: ArrayLike) -> Numbers:
        return read_new_rows(new, self.centre.origin.shape[-1], self.column_names)

    def uncentring(self) -> Array:
        centre = fetched(self.centre)
        return centre.origin + centre.offset

    def grouped(self, supports: tuple[Numbers, Numbers], count: int) -> Self:
        return self.replace(groups=Groups(labels=supports[0], columns=supports[1], count=max(count, 1)))

    def in_parts(self) -> Self:
        assert self.groups is not None
        self.groups.check_partition(self.centre.origin.shape[-1])
        return self.replace(split=True)

    def predict(self, parameters: Parameters, new: Array) -> Array:
        coef, origin = parameters["coef"], self.centre.origin
        if self.split and self.groups is not None:
            value = namespace((new, coef)).stack(list(self.groups.products(new.astype(origin.dtype), coef)))
        else:
            value = self.centre(new.astype(origin.dtype)) @ coef + parameters["level"][None]
        if self.made_in_float64 and origin.dtype == jnp.float32:
            # The caller's transformation has narrowed the columns, which may have flattened one.
            flattened = eps(origin) * abs(origin) @ abs(coef) > _MOST_NARROWING * parameters["spread"]
            return namespace(value).where(flattened.reshape((1,) * (value.ndim - 1) + (-1,)), jnp.nan, value)
        return value


def linear_parameters(coef: Array, level: Array, spread: Array, centre: Centre) -> Parameters:
    """What a `LinearPredictor` needs. `level` is the fit at the centre, and `spread` is y's."""
    return {"coef": coef, "level": level, "intercept": level - (centre.origin + centre.offset) @ coef, "spread": spread}


class Cross(NamedTuple):
    """New rows, as a kernel's standard errors need them."""

    kernel: Array  # between them and the old rows
    diagonal: Array | None  # between each and itself


class KernelPredictor(WithCoefficients):
    shape: tuple[int, ...] = static()  # of one row of the cross-kernel: (n,) or (k, n)
    split: bool = static(default=False)

    uses_namespace: ClassVar[bool] = True

    def read(self, new: ArrayLike) -> Numbers:
        cross = inputs.read_numbers("new", new)
        if cross.ndim != len(self.shape) + 1 or (*cross.shape[:-2], cross.shape[-1]) != self.shape:
            wanted = ", ".join(map(str, (*self.shape[:-1], "rows", self.shape[-1])))
            raise ValueError(
                f"new must be the kernel between new and old rows, of shape ({wanted}), but has {cross.shape}."
            )
        inputs.check_finite("new", cross)
        return cross

    def in_parts(self) -> Self:
        return self.replace(split=True)

    def variances(self, evaluate: Callable[..., PyTree], new: ArrayLike, diagonal: ArrayLike = None) -> Array:  # type: ignore[override]
        cross = self.read(new)
        if diagonal is not None:
            diagonal = inputs.read_numbers("diagonal", diagonal)
            if diagonal.shape not in [(), cross.shape[:-1]]:
                raise ValueError(
                    f"diagonal must be the kernel between each new row and itself, of shape {cross.shape[:-1]}, "
                    f"but has shape {diagonal.shape}."
                )
            inputs.check_finite("diagonal", diagonal)
            if is_concrete(diagonal) and (np.asarray(diagonal) < 0).any():
                raise ValueError("diagonal is negative, which no kernel between a row and itself is.")
        return evaluate(variances_at, Cross(cross, diagonal))  # type: ignore[arg-type]

    def for_predicting(self, options: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in options.items() if name != "diagonal"}

    def map_new(self, function: Callable[[Array], T], new: Array, rows: int) -> T:
        return super().map_new(lambda block: function(block.swapaxes(0, -2)), new.swapaxes(0, -2), rows)

    def predict(self, parameters: Parameters, new: Array) -> Array:
        terms = new.astype(parameters["coef"].dtype) @ parameters["coef"]
        if self.split:
            return terms.reshape(-1, *terms.shape[-2:])
        return (terms if terms.ndim == 2 else terms.sum(axis=0)) + parameters["intercept"][None]


class _Dual(Predictor):
    """For many targets. Each has one `dual` vector, and a number in `gains` for each group, but no coefficients."""

    def run(self, parameters: Parameters, new: Array, one_target: bool) -> Array:
        if not one_target and is_untransformed() and (in_numpy := as_numpy((self, parameters, new))) is not None:
            return in_numpy[0].predict(*in_numpy[1:])  # whatever its size, since it is only products
        return super().run(parameters, new, one_target)


def _from_dual(crosses: Iterator[Array] | Array, parameters: Parameters, base: Array | None) -> Array:
    """`base` plus each group's cross-kernel times its dual coefficients; or, with no base, the stack of those."""
    dual, gains = parameters["dual"], parameters["gains"]
    parts = ((cross @ dual) * gain[None] for cross, gain in zip(crosses, gains, strict=True))
    return namespace(dual).stack(list(parts)) if base is None else sum(parts, base[None])


class DualLinearPredictor(_Dual, LinearPredictor):
    rows: Array  # (r, p): a group's coefficients are its columns of these, times the dual vector and the gain
    spreads: Array  # (p,): each column's range, or infinity if it has none
    apart: Numbers  # the few targets whose dual vectors would lose digits, and their coefficients
    apart_coef: Array | None

    def predict(self, parameters: Parameters, new: Array) -> Array:
        assert self.groups is not None
        xp, origin, new = namespace(self.rows), self.centre.origin, new.astype(self.rows.dtype)
        new, level = (new, None) if self.split else (self.centre(new), parameters["level"])
        value = _from_dual(self.groups.products(new, self.rows.T), parameters, level)
        if self.apart_coef is not None:
            parts = xp.stack(list(self.groups.products(new, self.apart_coef)))
            value = updated(
                value, (..., self.apart), parts if level is None else parts.sum(0) + level[None, self.apart]
            )
        if self.made_in_float64 and origin.dtype == jnp.float32:
            # As for `LinearPredictor`, by each column's own spread.
            flattened = eps(origin) * abs(origin) > _MOST_NARROWING * self.spreads
            return xp.where(flattened.any(), jnp.nan, value)
        return value

    def coef(self, parameters: Parameters) -> Array:
        assert self.groups is not None
        coef = (self.rows.T @ parameters["dual"]) * parameters["gains"][self.groups.labels]
        if self.apart_coef is None:
            return coef
        return updated(coef, (..., self.apart), self.apart_coef) if coef.ndim == 2 else self.apart_coef[:, 0]

    def of_target(self, target: int) -> Self:
        rows, groups, coef = fetched((self.rows, self.groups, self.apart_coef))
        own = np.asarray(self.apart) == target
        coef = coef[:, own] if coef is not None and own.any() else None
        return self.replace(rows=rows, groups=groups, apart=np.zeros(own.sum(), int), apart_coef=coef)


class DualKernelPredictor(_Dual, KernelPredictor):
    def predict(self, parameters: Parameters, new: Array) -> Array:
        crosses = new.astype(parameters["dual"].dtype).reshape(len(parameters["gains"]), *new.shape[-2:])
        return _from_dual(crosses, parameters, None if self.split else parameters["intercept"])

    def coef(self, parameters: Parameters) -> Array:
        return (parameters["gains"][:, None] * parameters["dual"][None]).reshape(
            self.shape + parameters["dual"].shape[1:]
        )
