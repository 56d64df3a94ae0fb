"""Rewriting YuNet's graph into one that computes the same numbers in fewer, fuller steps."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from schemas.errors import ModelError

_HEADS = ("cls", "obj", "bbox", "kps")  # 1, 1, 4 and 10 channels


def merge_heads(source: Path, target: Path, strides: tuple[int, ...]) -> None:
    """Take RGB, not BGR. Give each stride one output, (batch, 16, rows, columns), without the sigmoids.

    Each stride has four heads, of a pointwise and a depthwise convolution each. Too narrow to fill a vector
    register, they take a fifth of the time or more. Their reshapes also tie the graph to a batch of one.
    """
    try:
        model = onnx.load(source, format="protobuf")
        graph = model.graph
        makers = {name: node for node in graph.node for name in node.output}
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        first = next(tensor for tensor in graph.initializer if tensor.name == graph.node[0].input[1])
        first.CopyFrom(numpy_helper.from_array(constants[first.name][:, ::-1].copy(), first.name))
        outputs = []
        for stride in strides:
            depthwise = [_convolution_behind(f"{head}_{stride}", makers) for head in _HEADS]
            pointwise = [makers[node.input[0]] for node in depthwise]
            (features,) = {node.input[0] for node in pointwise}
            for part, nodes, groups, pad in (("point", pointwise, 1, 0), ("depth", depthwise, 16, 1)):
                names = [f"{part}_{stride}_{kind}" for kind in ("weights", "bias")]
                for at, name in enumerate(names, 1):
                    joined = np.concatenate([constants[node.input[at]] for node in nodes])
                    graph.initializer.append(numpy_helper.from_array(joined, name))
                graph.node.append(
                    helper.make_node("Conv", [features, *names], [f"{part}_{stride}"], group=groups, pads=[pad] * 4)
                )
                features = f"{part}_{stride}"
            outputs.append(helper.make_tensor_value_info(features, onnx.TensorProto.FLOAT, [None, 16, None, None]))
    except Exception:  # protobuf has its own error types
        raise ModelError(f"{source} is not a YuNet of the 2023 release.") from None
    del graph.output[:], graph.value_info[:]
    graph.output.extend(outputs)
    pruned = onnx.utils.Extractor(model).extract_model([graph.input[0].name], [output.name for output in outputs])
    onnx.save(pruned, target, format="protobuf")


def _convolution_behind(name: str, makers: dict[str, onnx.NodeProto]) -> onnx.NodeProto:
    node = makers[name]
    return node if node.op_type == "Conv" else _convolution_behind(node.input[0], makers)
