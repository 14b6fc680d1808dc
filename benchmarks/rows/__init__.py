"""The work that is timed, a module for each topic."""

from benchmarks.rows import (
    cold,
    criteria,
    families,
    gpu,
    gradients,
    intervals,
    kernels,
    large,
    penalties,
    ridge,
    series,
    targets,
)

WARM_ROWS = ridge.ROWS | penalties.ROWS | families.ROWS | kernels.ROWS | series.ROWS | gradients.ROWS | criteria.ROWS
WARM_ROWS |= intervals.ROWS | targets.ROWS
ROWS = WARM_ROWS | cold.ROWS | large.ROWS | gpu.ROWS
