"""What every model holds about its rows, and the step that every constructor takes to get it."""

import dataclasses
from typing import Self

import jax
import numpy as np
from jax import Array

from jaxloo._core.compiled import numpy_or_jit, prepare
from jaxloo._core.precision import narrowed
from jaxloo._core.small import padded_to
from jaxloo._core.tree import Tree, is_concrete, namespace, static
from jaxloo._core.types import Numbers, PyTree
from jaxloo._inputs.arrays import float_type, own
from jaxloo._inputs.data import Given
from jaxloo._inputs.float32 import check_not_flattened, not_flattened
from jaxloo._inputs.frames import Names
from jaxloo._inputs.weights import Weights, weigh


class Response(Tree):
    """Everything that depends on y. Each leaf ends in a targets axis, so targets can be split apart."""

    y: Array  # (n, targets), zero where missing
    missing: Array | None = None  # (n, targets): where a row of weight zero lacks y or a covariate
    offset: Array | None = None  # (n, targets), or (n, classes, 1); a Gaussian y has had it taken off
    summary: PyTree = None  # whatever the model computes from y once


class Data(Tree):
    """The weights and the response. A model is made from one as `MyModel(**vars(data), ...)`."""

    weights: Weights
    response: Response
    valid: Array  # false where traced inputs held bad values; every result is then NaN
    one_target: bool = static()  # whether the user's y was (n,)
    incomplete: Array | None = None  # (n,): rows of weight zero whose covariates are fillers
    index_digest: np.ndarray | None = None  # of the data's pandas index, which later arguments must share
    target_names: Names = static(default=None)  # the columns of y, if it was a frame

    @property
    def dtype(self) -> np.dtype:
        return self.response.y.dtype

    @property
    def data(self) -> "Data":
        """These fields alone, without those that a subclass adds."""
        return Data(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Data)})

    def with_summary(self, summary: PyTree, valid: Array) -> Self:
        return self.replace(response=self.response.replace(summary=summary), valid=valid)

    def with_rows(self, rows: int) -> Self:
        """For `Model.padded`: these fields in NumPy, with rows of weight zero appended. The summary stays."""
        response, incomplete = jax.tree.map(
            lambda a: padded_to(a, rows), (self.response.replace(summary=None), self.incomplete)
        )
        weights = self.weights.replace(values=padded_to(self.weights.values, rows))
        response = response.replace(summary=self.response.summary)
        return self.replace(
            weights=weights, response=response, incomplete=incomplete, index_digest=None, target_names=None
        )

    def shaped(self, tree: PyTree) -> PyTree:
        """Drop the targets axis if the user's y had none."""
        return jax.tree.map(lambda a: a[..., 0], tree) if self.one_target else tree


def observe(given: Given, *covariates: Numbers, incomplete: Numbers | None = None, others: PyTree = None) -> Data:
    """Copy checked y and weights into the model's float type.

    Args:
        given: from `read_response`.
        covariates: checked arrays, which have a say in the float type.
        incomplete: the rows that `fill_incomplete` filled.
        others: any further inputs that may be traced. With x64 off, one traced input narrows them all.
    """
    dtype = float_type(*covariates, given.y, weights=given.weights)
    weights, y = weigh(given.weights, len(given.y), dtype), own(given.y, dtype)
    check_not_flattened({"y": given.y}, weights)
    traced = [leaf for leaf in jax.tree.leaves((covariates, others)) if not is_concrete(leaf)]
    cleaned, missing, valid = prepare(_cleaned, y, weights, incomplete, traced)
    if cleaned is None:
        cleaned = y if is_concrete(valid) else narrowed(y)
    return Data(
        weights=weights,
        response=Response(y=cleaned, missing=missing),
        valid=valid,
        one_target=y.ndim == 1,
        incomplete=incomplete,  # type: ignore[arg-type]
        index_digest=given.index_digest,
        target_names=given.target_names,
    )


@numpy_or_jit()
def _cleaned(
    y: Array, weights: Weights, incomplete: Array | None, traced: list[Array]
) -> tuple[Array | None, Array | None, Array]:
    """y as `Response` holds it, its `missing`, and whether all is valid. `traced` only makes this stage traced."""
    xp, columns, missing, valid = namespace((y, weights)), y.reshape(len(y), -1), None, weights.valid
    if weights.given:
        missing = ~xp.isfinite(columns) & ~weights.counted[:, None]
        columns = xp.where(missing, 0, columns)
    if incomplete is not None and missing is not None:
        missing, valid = missing | incomplete[:, None], valid & ~xp.any(incomplete & weights.counted)
    may_be_flattened = y.dtype == np.float32 and not is_concrete(y)
    valid &= not_flattened((columns,), weights) if may_be_flattened else xp.all(xp.isfinite(columns))
    # A compiled function copies what it returns, and with many targets y is the largest array of all.
    return None if y.ndim == 2 and not weights.given else columns, missing, valid
