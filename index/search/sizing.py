"""Sizing an index: pure functions of numbers."""

import math

from schemas.summaries import Plan

EXACT_BELOW = 50_000  # faces

# A code is two sub-quantizers of 4 bits a byte. Read as 8-bit ones, FAISS-GPU takes either size at each of these
# dimensions. A mean of several photos lies so much nearer to a probe than one photo does that half the code finds it.
SHORT_CODE, LONG_CODE = 16, 32  # bytes
CODED_DIMENSIONS = (64, 128, 192, 256, 320, 384, 512)

FLAT_ASSIGNMENT_LISTS = 4096  # above this, a face's list is found through an index of the centroids

_ID_BYTES = 8
_BLOCK = 32  # fast-scan pads each list of each shard to a multiple of this many codes
_LEAST_LIST = 384  # codes in one list of one shard; starting on a list costs as much as scanning 300
_LEAST_LISTS = 16
_LEAST_REACH = 24
_ROW_BYTES = 232  # id, path, identity and box, and the terms and the key
_USABLE_MEMORY = 0.6  # the rest is for the tail, the networks and the page cache

# Rates of one AMD EPYC core in `python -m benchmarks.index`: Zen 5 for builds, and Zen 3 for searches of one and ten
# million faces. They only feed the estimates.
_BUILD_SECONDS_A_FACE, _BUILD_SECONDS_A_VALUE = 4e-5, 9e-8
_SECONDS_A_QUERY, _SECONDS_A_BYTE = 3e-5, 1e-10  # in each shard, and for each byte of code that is scanned
_EXACT_SECONDS_A_VALUE = 4e-11
_SHARE_AT_1000_LISTS, _SHARE_FALL = 0.39, 0.2  # of the lists that a search scans, and the power by which that falls
_LEFT_BY_ENDING_EARLY = 0.63  # of that scan, if half of the probes have a match. Only the match's own shard ends early


def shard_size_for(faces: int) -> int:
    """About how many faces one shard holds at most by default, in a gallery of this size."""
    return min(32_000_000, max(16_000_000, faces // 16))


def is_exact(faces: int) -> bool:
    """Whether a gallery of this size needs no codes."""
    return faces < EXACT_BELOW


def lists_for(templates: int, shards: int) -> int:
    """The number of inverted lists, for this many templates in all."""
    return max(_LEAST_LISTS, int(min(3 * math.sqrt(templates), templates / shards / _LEAST_LIST)))


def reach(lists: int) -> int:
    """How many lists every search scans at least. A build makes sure that each face finds itself within so many."""
    return max(min(_LEAST_REACH, lists // 2), math.ceil(lists / 16))


def code_bytes_for(faces: int, templates: int) -> int:
    return SHORT_CODE if faces >= 2 * templates else LONG_CODE


def index_bytes(faces: int, templates: int, shards: int) -> int:
    """The memory that codes and ids take."""
    code = code_bytes_for(faces, templates)
    return templates * (code + _ID_BYTES) + lists_for(templates, shards) * shards * code * _BLOCK // 2


def fits(size: int, memory: int) -> bool:
    """Whether codes of `size` bytes may be loaded on a machine with `memory` bytes."""
    return size <= _USABLE_MEMORY * memory


def plan_for(
    faces: int, dimension: int, memory: int, cores: int, shard_size: int | None = None, faces_a_template: float = 1
) -> Plan:
    """Estimate an index's layout, size and speed, on nodes that each have `memory` bytes and `cores` cores.

    The nodes also hold the index of the same faces before they are grouped, which has a code for each.
    """
    if not shard_size:
        shard_size = min(shard_size_for(faces), int(_USABLE_MEMORY * memory / (LONG_CODE + _ID_BYTES) / 1.2))
    shards, templates = math.ceil(faces / shard_size), math.ceil(faces / faces_a_template)
    code = code_bytes_for(faces, templates)
    if is_exact(faces):
        lists, ram = 0, faces * dimension * 4
        ungrouped_ram, seconds = ram, faces * dimension * _EXACT_SECONDS_A_VALUE
    else:
        lists = lists_for(templates, shards)
        ram, ungrouped_ram = index_bytes(faces, templates, shards), index_bytes(faces, faces, shards)
        share = min(1.0, _SHARE_AT_1000_LISTS * (1000 / lists) ** _SHARE_FALL)
        share *= (shards - 1 + _LEFT_BY_ENDING_EARLY) / shards
        seconds = _SECONDS_A_QUERY * shards + share * templates * code * _SECONDS_A_BYTE
    nodes = math.ceil(shards / max(1, int(_USABLE_MEMORY * memory / (ungrouped_ram / shards))))
    records = faces + (templates if templates < faces else 0)
    return Plan(
        faces=faces,
        dimension=dimension,
        faces_a_template=round(faces_a_template, 1),
        lists=lists,
        code_bytes=code if lists else 0,
        shards=shards,
        nodes=nodes,
        node_memory_bytes=memory,
        node_cores=cores,
        ram_bytes=ram,
        ram_bytes_ungrouped=ungrouped_ram,
        disk_bytes=records * 2 * dimension + faces * _ROW_BYTES + (ram if lists else 0),
        build_seconds=round(faces * (_BUILD_SECONDS_A_FACE + dimension * _BUILD_SECONDS_A_VALUE) / (cores * nodes), 1),
        queries_per_second=round(cores * nodes / seconds, 1),
    )
