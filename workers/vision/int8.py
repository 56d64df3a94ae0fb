"""Rewriting an embedder's pointwise convolutions to 8-bit integers, as far as its vectors stay the same.

Such convolutions do most of a mobile network's arithmetic. Each input channel gets its own range. The weights are
rounded one input channel at a time, and each rounding error is made up for in the channels that follow (GPTQ, Frantar
et al. 2022). They take 7 bits, since AVX2 sums two products of 8 bits in 16.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from schemas.arrays import Floats, Pixels, unit

# From a network's file, the names of some of its tensors, and crops, to those tensors for a few crops at a time.
Probe = Callable[[Path, Sequence[str], Sequence[Pixels]], Iterable[list[Floats]]]

# The cosine with the vector in 32 bits, on crops that the ranges were not taken from. Damaged crops lower the mean.
_LEAST_MEDIAN, _LEAST_MEAN = 0.999, 0.998
_SHARES = 1, 0.85, 0.72, 0.6, 0.45  # of the convolutions, from the first on. Errors in the last ones count most
_LEAST_WEIGHTS = 0.05  # share of the convolutions' weights. With fewer pointwise ones, little time would be saved
_HELD_OUT = 4  # every fourth crop
_MARGIN = 0.1  # added to each range, for photos unlike the samples
_PLACES = 100  # of each feature map, that the channels' covariance is measured on
_DAMPING = 0.02
_LEVELS, _LARGEST_WEIGHT = 255, 63
_OPENVINO = "org.openvinotoolkit"


class _Inputs(NamedTuple):
    """What a convolution's input channels hold."""

    low: Floats
    high: Floats
    mean: Floats
    covariance: np.ndarray


def quantise(source: Path, target: Path, crops: Sequence[Pixels], probe: Probe) -> None:
    """Write the network with as many convolutions in 8 bits as keep its vectors, or an empty file if too few do."""
    model = onnx.load(source, format="protobuf")
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    pointwise = _pointwise(model)
    held_out, others = crops[::_HELD_OUT], [crop for number, crop in enumerate(crops) if number % _HELD_OUT]

    def vectors(path: Path) -> Floats:
        parts = probe(path, [model.graph.output[0].name], held_out)
        found = np.concatenate([part.reshape(len(part), -1) for (part,) in parts])
        with np.errstate(all="ignore"):  # a broken network gives NaN, which fails the comparison
            return unit(found)

    if pointwise:
        exact, names = vectors(source), [node.input[0] for node in pointwise]
        layers = {
            node.output[0]: _in_integers(node, weights, inputs)
            for node, inputs in zip(pointwise, _measured(probe(source, names, others)), strict=True)
        }
        for share in _SHARES:
            chosen = dict(list(layers.items())[: math.ceil(share * len(layers))])
            onnx.save(_with_layers(model, chosen), target, format="protobuf")
            cosines = np.vecdot(vectors(target), exact)
            if np.median(cosines) >= _LEAST_MEDIAN and cosines.mean() >= _LEAST_MEAN:
                return
    target.write_bytes(b"")


def _pointwise(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The unpadded 1 x 1 convolutions of constant weights, or none if they are a small part of the network."""
    shapes = {
        each.name: tuple(each.dims) for each in model.graph.initializer if each.data_type == onnx.TensorProto.FLOAT
    }
    convolutions = [node for node in model.graph.node if node.op_type == "Conv" and set(node.input[1:]) <= set(shapes)]
    found = []
    for node in convolutions:
        settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if shapes[node.input[1]][2:] == (1, 1) and settings.get("group", 1) == 1 and not any(settings.get("pads", ())):
            found.append(node)
    ours, in_all = (sum(np.prod(shapes[node.input[1]]) for node in nodes) for nodes in (found, convolutions))
    return found if ours > _LEAST_WEIGHTS * in_all else []


def _measured(batches: Iterable[list[Floats]]) -> Iterator[_Inputs]:
    """Each batch has every convolution's input, as (crops, channels, height, width)."""
    random, parts = np.random.default_rng(0), []
    for batch in batches:
        maps = [tensor.transpose(0, 2, 3, 1).reshape(-1, tensor.shape[1]) for tensor in batch]
        count = _PLACES * len(batch[0])
        parts.append([(each.min(axis=0), each.max(axis=0), random.choice(each, count)) for each in maps])
    for layer in zip(*parts, strict=True):
        lows, highs, places = map(np.vstack, zip(*layer, strict=True))
        low, high = lows.min(axis=0), highs.max(axis=0)
        margin = _MARGIN / 2 * (high - low) + np.float32(1e-6)
        yield _Inputs(low - margin, high + margin, places.mean(axis=0), np.atleast_2d(np.cov(places, rowvar=False)))


def _in_integers(
    node: onnx.NodeProto, weights: dict[str, onnx.TensorProto], inputs: _Inputs
) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
    """The nodes and constants that replace a convolution."""
    matrix = numpy_helper.to_array(weights[node.input[1]])[:, :, 0, 0]
    bias = numpy_helper.to_array(weights[node.input[2]]) if len(node.input) > 2 else 0
    steps = (inputs.high - inputs.low) / _LEVELS
    wanted = matrix * steps  # for inputs that count steps from the low end
    scales = np.maximum(np.abs(wanted).max(axis=1), 1e-12) / _LARGEST_WEIGHT
    rounded = _rounded(wanted / scales[:, None], inputs.covariance / np.outer(steps, steps))
    # The bias makes the output right at the mean input.
    bias = bias + matrix @ inputs.mean - scales * (rounded @ ((inputs.mean - inputs.low) / steps))
    constants = {
        "low": inputs.low.reshape(1, -1, 1, 1),
        "high": inputs.high.reshape(1, -1, 1, 1),
        "zero": np.float32(0),
        "levels": np.float32(_LEVELS),
        "rounded": rounded.astype(np.int8)[:, :, None, None],
        "scales": scales.astype(np.float32).reshape(-1, 1, 1, 1),
        "bias": bias.astype(np.float32),
    }
    names = {name: f"{node.output[0]}/{name}" for name in (*constants, "input", "weights")}
    ends = [names[name] for name in ("low", "high", "zero", "levels")]
    convolution = helper.make_node("Conv", [names["input"], names["weights"], names["bias"]], node.output)
    convolution.attribute.extend(node.attribute)
    nodes = [
        helper.make_node(
            "FakeQuantize", [node.input[0], *ends], [names["input"]], domain=_OPENVINO, levels=_LEVELS + 1
        ),
        helper.make_node("Cast", [names["rounded"]], [f"{names['rounded']}/float"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Mul", [f"{names['rounded']}/float", names["scales"]], [names["weights"]]),
        convolution,
    ]
    return nodes, [numpy_helper.from_array(np.asarray(values), names[name]) for name, values in constants.items()]


def _rounded(weights: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Whole numbers that give nearly the same outputs as these (outputs, inputs) weights do."""
    damped = covariance + np.eye(len(covariance)) * (_DAMPING * covariance.diagonal().mean() + 1e-9)
    spread = np.linalg.cholesky(np.linalg.inv(damped))
    left = weights.T.astype(float)
    for channel, row in enumerate(left):
        whole = np.clip(row.round(), -_LARGEST_WEIGHT, _LARGEST_WEIGHT)
        left[channel:] -= np.outer(spread[channel:, channel], (row - whole) / spread[channel, channel])
    return left.T.round()


def _with_layers(
    model: onnx.ModelProto, layers: dict[str, tuple[list[onnx.NodeProto], list[onnx.TensorProto]]]
) -> onnx.ModelProto:
    """A copy in which the node that makes each of these outputs is replaced."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.node[:]
    for node in model.graph.node:
        nodes, constants = layers.get(node.output[0], ([node], []))
        copy.graph.node.extend(nodes)
        copy.graph.initializer.extend(constants)
    copy.opset_import.append(helper.make_opsetid(_OPENVINO, 1))
    return copy
