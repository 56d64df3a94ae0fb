"""Sizing an index: pure functions of numbers."""

import math

from schemas.summaries import Plan

EXACT_BELOW = 50_000  # faces

# 64 sub-quantizers of 4 bits. Read as 32 of 8 bits, FAISS-GPU takes them at each of these dimensions.
SUBQUANTIZERS = 64
CODE_BYTES = SUBQUANTIZERS // 2
CODED_DIMENSIONS = (64, 128, 192, 256, 320, 384, 512)

FLAT_ASSIGNMENT_LISTS = 4096  # above this, a face's list is found through an index of the centroids

_ID_BYTES = 8
_BLOCK = 32  # fast-scan pads each list of each shard to a multiple of this many codes
_LEAST_LIST = 384  # faces in one list of one shard; starting on a list costs as much as scanning 100 codes
_ROW_BYTES = 140  # id, path, identity and box
_USABLE_MEMORY = 0.6  # the rest is for the tail, the networks and the page cache

# Rates of one AMD EPYC (Zen 3) core in `python -m benchmarks.index`; they only feed the estimates.
_BUILD_SECONDS_A_FACE, _BUILD_SECONDS_A_VALUE = 4e-5, 9e-8
_CODES_A_SECOND = 5e8
_SHARE_AT_4096_LISTS = 0.3


def shard_size_for(faces: int) -> int:
    """The default limit on the faces in one shard, for a gallery of this size."""
    return min(32_000_000, max(5_000_000, faces // 16))


def lists_for(faces: int, shard_size: int) -> int:
    """The number of inverted lists: a power of two, at most 6 * sqrt(faces), or 0 for exact search."""
    if faces < EXACT_BELOW:
        return 0
    shard_faces = faces / math.ceil(faces / shard_size)
    return 1 << max(4, int(math.log2(min(6 * math.sqrt(faces), shard_faces / _LEAST_LIST))))


def index_bytes(faces: int, lists: int, shards: int) -> int:
    """The memory that codes and ids take."""
    return faces * (CODE_BYTES + _ID_BYTES) + lists * shards * CODE_BYTES * _BLOCK // 2


def fits(size: int, memory: int) -> bool:
    """Whether codes of `size` bytes may be loaded on a machine with `memory` bytes."""
    return size <= _USABLE_MEMORY * memory


def plan_for(faces: int, dimension: int, memory: int, cores: int, shard_size: int | None = None) -> Plan:
    """Estimate an index's layout, size and speed, on nodes that each have `memory` bytes and `cores` cores."""
    if not shard_size:
        shard_size = min(shard_size_for(faces), int(_USABLE_MEMORY * memory / index_bytes(1, 0, 0) / 1.2))
    shards = math.ceil(faces / shard_size)
    lists = lists_for(faces, shard_size)
    ram = index_bytes(faces, lists, shards) if lists else faces * dimension * 4
    shards_a_node = max(1, int(_USABLE_MEMORY * memory / (ram / shards)))
    nodes = math.ceil(shards / shards_a_node)
    # A query's work, relative to scanning the code of every face.
    share = min(1.0, _SHARE_AT_4096_LISTS * (4096 / lists) ** 0.1) if lists else dimension / CODE_BYTES
    return Plan(
        faces=faces,
        dimension=dimension,
        lists=lists,
        code_bytes=CODE_BYTES if lists else 0,
        shards=shards,
        nodes=nodes,
        node_memory_bytes=memory,
        node_cores=cores,
        ram_bytes=ram,
        disk_bytes=faces * (2 * dimension + _ROW_BYTES) + (ram if lists else 0),
        build_seconds=round(faces * (_BUILD_SECONDS_A_FACE + dimension * _BUILD_SECONDS_A_VALUE) / (cores * nodes), 1),
        queries_per_second=round(_CODES_A_SECOND * cores * nodes / (faces * share), 1),
    )
