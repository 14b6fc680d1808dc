"""Reading and checking what users pass in. Fitting and predicting go through the same readers."""

from .arrays import Cells, float_type, own, read_cells, read_matrix, read_numbers
from .data import read_design, read_kernels, read_new_rows, read_points, read_response
from .frames import Names, as_frame, by_name, check_aligned, check_index, column_names, index_digest, is_categorical
from .labels import read_labels
from .limits import check_memory
from .missing import check_finite, fill_incomplete
from .options import check_count, check_flag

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
