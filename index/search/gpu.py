"""FAISS-GPU. It cannot load fast-scan codes, but the same bytes are valid 8-bit codes, which it can."""

import logging
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import faiss
import numpy as np

from index import gpus
from schemas.errors import GpuError
from schemas.options import Device

MOST_RESULTS = 2048  # a GPU index takes no larger k, and scans no more lists, in one call
_LEAST_GENERATION = 7  # that the faiss-gpu wheel has kernels for
_SPARE_BYTES = 3 << 30  # FAISS's 1.5 GiB of scratch memory, and room for a query worker's networks
_GROWTH = 2  # an allowance for the GPU's separate allocation of each list

logger = logging.getLogger(__name__)
lock = threading.Lock()  # GPU indexes are not safe even for concurrent reads


def cloned(indexes: Sequence[tuple[Any, int]], quantizer: Any, device: Device) -> list[Any]:
    """For each fast-scan index and its size in bytes, a copy on the GPU with the most room, or else None.

    With CUDA asked for, an index that cannot be copied is an error.
    """
    room = _room()
    copies = []
    for index, size in indexes if room else ():
        number = max(room, key=room.__getitem__)
        try:
            if room[number] < _GROWTH * size:
                raise MemoryError("the GPU has too little free memory")
            with lock:
                copies.append(_on_gpu(as_8_bit(index, quantizer), number))
            room[number] -= _GROWTH * size
        except (RuntimeError, MemoryError) as error:
            cause = str(error).strip().splitlines()[0]
            if device is Device.CUDA:
                raise GpuError(f"Cannot load the index on a GPU: {cause}.\nLeave out --device cuda.") from None
            logger.warning("A shard is searched on the CPU: %s.", cause)
            copies.append(None)
    return copies or [None] * len(indexes)


def as_8_bit(fast_scan: Any, quantizer: Any) -> Any:
    """Pair up the 4-bit sub-quantizers: byte `16 * high + low` stands for both of their centroids."""
    pq = fast_scan.pq
    books = faiss.vector_to_array(pq.centroids).reshape(pq.M // 2, 2, 16, pq.dsub)
    paired = np.concatenate([np.tile(books[:, 0], (1, 16, 1)), np.repeat(books[:, 1], 16, axis=1)], axis=2)
    index = faiss.IndexIVFPQ(quantizer, fast_scan.d, fast_scan.nlist, pq.M // 2, 8, faiss.METRIC_INNER_PRODUCT)
    faiss.copy_array_to_vector(paired.ravel(), index.pq.centroids)
    index.is_trained = True
    unpack_codes(fast_scan, index.invlists)
    index.ntotal = fast_scan.ntotal
    return index


def unpack_codes(fast_scan: Any, lists: Any) -> None:
    """Add an index's codes and ids to these inverted lists, in the plain layout."""
    fast_scan.orig_invlists = lists
    fast_scan.reconstruct_orig_invlists()
    fast_scan.orig_invlists = None


def _room() -> dict[int, int]:
    """The bytes that indexes may take on each GPU that FAISS can use."""
    # FAISS is asked last, because it ends the process if the driver does not answer as expected.
    usable = [each for each in gpus.visible() if each.generation >= _LEAST_GENERATION]
    if not (usable and faiss.get_num_gpus()):
        return {}
    return {each.number: gpus.free_memory(each) - _SPARE_BYTES for each in usable}


def _on_gpu(index: Any, number: int) -> Any:
    options = faiss.GpuClonerOptions()
    options.useFloat16 = True  # look-up tables
    return faiss.index_cpu_to_gpu(_resources(), number, index, options)


@cache
def _resources() -> Any:
    return faiss.StandardGpuResources()
