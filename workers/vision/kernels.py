"""Choosing among forms of one network by timing them, since processors differ in which kernels they run fastest."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import openvino as ov

_LEAST_ROUNDS, _SECONDS = 3, 1.5
_WORTH_A_CHANGE = 0.96  # of the time

# oneDNN's kernels for channels in blocks, the widest first. By default it takes those for channels last.
_BLOCKED = {
    "Convolution": "cpu:jit_avx512_1x1,cpu:jit_avx512,cpu:jit_avx2_1x1,cpu:jit_avx2",
    "GroupConvolution": "cpu:jit_avx512_dw,cpu:jit_avx2_dw",
}


def write_blocked(model: ov.Model, target: Path) -> None:
    """Write the model as OpenVINO's IR, the only format that can name a layer's kernel. `target` is its XML."""
    ov.save_model(model, target, compress_to_fp16=False)
    graph = ElementTree.parse(target)
    for layer in graph.iter("layer"):
        if kernels := _BLOCKED.get(layer.get("type", "")):
            notes = layer.find("rt_info")
            notes = ElementTree.SubElement(layer, "rt_info") if notes is None else notes
            ElementTree.SubElement(notes, "attribute", name="primitives_priority", version="0", value=kernels)
    graph.write(target)


def quickest(calls: Sequence[Callable[[], object]], clock: Callable[[], float] = time.perf_counter) -> int:
    """The number of the call to use. A later one has to be clearly quicker than the best before it.

    The calls take turns, and each is judged by its best time, so other work on the machine does not decide.
    """
    seconds, until, rounds = np.full(len(calls), np.inf), clock() + _SECONDS, 0
    while (rounds := rounds + 1) <= _LEAST_ROUNDS or clock() < until:
        for number, call in enumerate(calls):
            started = clock()
            call()
            seconds[number] = min(seconds[number], clock() - started)
    best = 0
    for number, its in enumerate(seconds):
        if its < _WORTH_A_CHANGE * seconds[best]:
            best = number
    return best
