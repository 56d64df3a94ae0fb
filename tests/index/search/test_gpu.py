"""Loading an index on GPUs."""

from contextlib import ExitStack
from types import SimpleNamespace

import faiss
import numpy as np
import pytest

from index import gpus
from index.search import gpu
from index.search.shard import scan
from schemas.errors import GpuError
from schemas.options import Device
from schemas.settings import Settings
from tests.galleries import view_of
from tests.index.search.conftest import PROBES
from workers.service.session import open_searcher


def test_the_8_bit_loading_that_gpus_take_agrees_with_fast_scan(first_shard):
    shard, trained = first_shard
    eight_bit = gpu.as_8_bit(shard.codes, trained.flat_index())
    projected = trained.project(PROBES[:200])
    lists = trained.probe(projected, 12)
    fast, plain = scan(shard.codes, projected, lists, 20), scan(eight_bit, projected, lists, 20, lists_a_call=5)
    assert (eight_bit.pq.M, eight_bit.pq.nbits, eight_bit.by_residual) == (16, 8, True)
    assert np.abs(fast.scores - plain.scores).max() < 0.02  # fast-scan rounds its tables to bytes
    assert np.mean([len(set(a) & set(b)) for a, b in zip(fast.rows, plain.rows, strict=True)]) > 19


@pytest.fixture
def logical_gpus(monkeypatch):
    """GPUs with the free memory in `free`, whose indexes stay on the CPU. `used` lists the GPU of each copy."""
    state = SimpleNamespace(free=[], used=[], generation=9, failure=None)

    def on_gpu(index, number):
        if state.failure:
            raise RuntimeError(state.failure)
        state.used.append(number)
        return index

    monkeypatch.setattr(gpus, "visible", lambda: [gpus.Gpu(n, 0, state.generation) for n in range(len(state.free))])
    monkeypatch.setattr(gpus, "free_memory", lambda each: state.free[each.number])
    monkeypatch.setattr(faiss, "get_num_gpus", lambda: len(state.free) or pytest.fail("FAISS may abort here"))
    monkeypatch.setattr(gpu, "_on_gpu", on_gpu)
    return state


def nearest_on(objects, device, lasting=True):
    opened = open_searcher(ExitStack(), view_of(objects), Settings.load(device=device), lasting)
    return opened.nearest(PROBES[:20], 1).ranking.scores


@pytest.mark.parametrize(
    ("device", "lasting", "free", "used"),
    [
        ("auto", True, [8e9, 8e9], [0, 1]),
        ("auto", True, [1e9, 8e9], [1, 1]),
        ("auto", True, [1e9], []),
        ("auto", True, [], []),
        ("auto", False, [8e9], []),
        ("cpu", True, [8e9], []),
        ("cuda", False, [8e9], [0, 0]),
    ],
)
def test_shards_go_to_the_gpus_that_are_allowed_and_have_room(indexed, logical_gpus, device, lasting, free, used):
    logical_gpus.free = free
    assert nearest_on(indexed[0], device, lasting) == pytest.approx(nearest_on(indexed[0], "cpu"))
    assert logical_gpus.used == used


def test_a_card_that_faiss_has_no_kernels_for_is_left_alone(indexed, logical_gpus):
    logical_gpus.free, logical_gpus.generation = [8e9], 6
    nearest_on(indexed[0], "auto")
    assert logical_gpus.used == []


def test_a_failed_copy_keeps_the_cpu_codes_unless_cuda_was_asked_for(indexed, logical_gpus):
    logical_gpus.free, logical_gpus.failure = [8e9], "StandardGpuResources: alloc fail"
    assert nearest_on(indexed[0], "auto") == pytest.approx(nearest_on(indexed[0], "cpu"))
    with pytest.raises(GpuError, match="alloc fail"):
        nearest_on(indexed[0], "cuda")


@pytest.mark.gpu
def test_a_gpu_proposes_the_same_candidates(first_shard):
    shard, trained = first_shard
    projected = trained.project(PROBES[:200])
    lists = trained.probe(projected, 12)
    on_cpu = shard.candidates(projected, lists, 20).rows
    (shard.on_gpu,) = gpu.cloned([(shard.codes, 2 << 20)], trained.flat_index(), Device.CUDA)
    assert shard.on_gpu
    on_gpu = shard.candidates(projected, lists, 20).rows
    assert np.mean([len(set(a) & set(b)) for a, b in zip(on_cpu, on_gpu, strict=True)]) > 18.5
