"""Reading and checking what users pass in. Fitting and predicting go through the same readers."""

from jaxloo._inputs.arrays import Cells, float_type, own, read_cells, read_matrix, read_numbers
from jaxloo._inputs.data import read_design, read_kernels, read_new_rows, read_points, read_response
from jaxloo._inputs.frames import (
    Names,
    as_frame,
    by_name,
    check_aligned,
    check_index,
    column_names,
    index_digest,
    is_categorical,
)
from jaxloo._inputs.labels import read_labels
from jaxloo._inputs.limits import check_memory
from jaxloo._inputs.missing import check_finite, fill_incomplete
from jaxloo._inputs.options import check_count, check_flag

__all__ = [
    "Cells",
    "Names",
    "as_frame",
    "by_name",
    "check_aligned",
    "check_count",
    "check_finite",
    "check_flag",
    "check_index",
    "check_memory",
    "column_names",
    "fill_incomplete",
    "float_type",
    "index_digest",
    "is_categorical",
    "own",
    "read_cells",
    "read_design",
    "read_kernels",
    "read_labels",
    "read_matrix",
    "read_new_rows",
    "read_numbers",
    "read_points",
    "read_response",
]
