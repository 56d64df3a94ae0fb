from hypothesis import given
from hypothesis import strategies as st

from index.search.sizing import CODED_DIMENSIONS, EXACT_BELOW, LONG_CODE, SHORT_CODE, plan_for

GIB = 1 << 30
GPU_CODE_BYTES = {1, 2, 3, 4, 8, 12, 16, 20, 24, 28, 32, 40, 48, 56, 64, 96}
GPU_DIMENSIONS_A_BYTE = {1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 28, 32}


@given(st.integers(EXACT_BELOW, 10**10), st.sampled_from([128, 512]), st.integers(1, 512))
def test_every_plan_fits_its_nodes_and_a_gpu(faces, dimension, gibibytes):
    plan = plan_for(faces, dimension, gibibytes * GIB, cores=8)
    assert plan.ram_bytes <= 43 * faces
    assert plan.ram_bytes < plan.nodes * gibibytes * GIB
    assert plan.nodes <= plan.shards
    assert plan.code_bytes in GPU_CODE_BYTES
    assert 39 * plan.lists <= faces


def test_every_coded_dimension_suits_a_gpu():
    assert {
        dimension / code for dimension in CODED_DIMENSIONS for code in (SHORT_CODE, LONG_CODE)
    } <= GPU_DIMENSIONS_A_BYTE


def test_a_billion_faces():
    plan = plan_for(10**9, 512, 32 * GIB, cores=16, faces_a_template=4)
    assert (plan.lists, plan.shards, plan.nodes) == (20_345, 32, 3)
    assert [round(size / 1e9) for size in (plan.ram_bytes, plan.ram_bytes_ungrouped)] == [6, 41]
    assert round(plan.disk_bytes / 1e12, 1) == 1.5


def test_a_small_gallery_needs_no_lists():
    assert plan_for(EXACT_BELOW - 1, 128, GIB, cores=1).lists == 0
