"""The GPU benchmark's rows, lowered for CUDA at full size. No data is allocated, and no card is needed."""

import re

import jax
import pytest
from oracles import assert_no_tf32

from benchmarks.rows.gpu import GPU_JOBS


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", GPU_JOBS)
def test_a_row_stays_on_the_card_at_full_precision(name, dtype):
    job = GPU_JOBS[name]
    constants, arrays = job.constants(), [jax.ShapeDtypeStruct(shape, dtype) for shape in job.shapes]
    traced = jax.jit(lambda X, y: job.ours(X, y, *constants)()).trace(*arrays)
    lowered = traced.lower(lowering_platforms=("cuda",))
    assert lowered.out_info.dtype == dtype
    assert_no_tf32(lowered)
    calls = set(re.findall(r"custom_call @(\w+)", lowered.as_text()))
    assert not [call for call in calls if re.search("callback|lapack|hybrid|gesvd|geqrf|orgqr", call)]
