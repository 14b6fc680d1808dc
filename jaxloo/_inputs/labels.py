"""Groups, folds and the levels of factors."""

import numpy as np

from jaxloo._core.tree import is_concrete
from jaxloo._core.types import ArrayLike, Numbers
from jaxloo._inputs.arrays import on_host, read_cells
from jaxloo._inputs.times import to_objects


def read_labels(
    name: str, labels: ArrayLike, length: int, weights: Numbers | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels in sorted order, and each item's position among them.

    A label may be missing where `weights` is zero or traced. Its position is −1.
    """
    if not is_concrete(labels):
        raise TypeError(f"{name} sets array shapes, so it cannot be traced; close over it or make it static.")
    cells = read_cells(name, labels)
    values = on_host(cells.values)
    if values.shape != (length,):
        raise ValueError(f"{name} must have shape ({length},), but has shape {values.shape}.")
    missing = cells._replace(values=values).missing
    if missing.any() and is_concrete(weights):
        needed = missing if weights is None else missing & (on_host(weights) > 0)
        if needed.any():
            raise ValueError(f"{name} has a missing label at position {needed.argmax()}; give every item one.")
    codes = np.full(length, -1, np.int32)
    try:
        levels, codes[~missing] = np.unique(values[~missing], return_inverse=True)
    except TypeError as error:
        raise ValueError(f"{name} mixes types; use one sortable type.") from error
    return to_objects(levels, cells.zoned) if levels.dtype.kind in "mM" else levels, codes
