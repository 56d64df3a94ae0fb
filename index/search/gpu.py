"""FAISS-GPU. It cannot load fast-scan codes, but the same bytes are valid 8-bit codes, which it can."""

import threading
from functools import cache
from typing import Any

import faiss
import numpy as np

MOST_RESULTS = 2048  # a GPU index takes no larger k, and scans no more lists, in one call

lock = threading.Lock()  # GPU indexes are not safe even for concurrent reads


def available() -> bool:
    return bool(faiss.get_num_gpus() > 0)


def cloned(index: Any) -> Any:
    """A copy of a CPU index on the first GPU."""
    options = faiss.GpuClonerOptions()
    options.useFloat16 = True  # look-up tables
    return faiss.index_cpu_to_gpu(_resources(), 0, index, options)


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


@cache
def _resources() -> Any:
    return faiss.StandardGpuResources()
