"""An ONNX face network as a torch module, to run on a GPU or to train further."""

import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import Tensor, nn
from torch.nn import functional as F

from schemas.errors import ModelError

Attributes = dict[str, Any]

# For these operators, the inputs after the first are settings rather than weights, so they stay plain lists.
_WITH_SETTINGS = {
    "Clip",
    "Dropout",
    "Pad",
    "ReduceL2",
    "ReduceMean",
    "Reshape",
    "Resize",
    "Slice",
    "Squeeze",
    "Unsqueeze",
}


class TorchGraph(nn.Module):
    """Takes any number of images, whatever the file says. Batch normalisation keeps its stored statistics."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        graph = onnx.load(path, format="protobuf").graph
        arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self._nodes = []
        for node in graph.node:
            attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            if all(name in arrays for name in node.input):  # it does not depend on the images
                constants = ReferenceEvaluator(node).run(None, {name: arrays[name] for name in node.input})
                arrays.update(zip(node.output, map(np.asarray, constants), strict=True))
            elif node.op_type in _OPERATIONS:
                self._nodes.append((node.op_type, list(node.input), node.output[0], attributes))
            else:
                raise ModelError(
                    f"{path} uses {node.op_type}, which facedex runs only with --device cpu, and cannot train."
                )
        (self._input,) = (value.name for value in graph.input if value.name not in arrays)
        self._outputs = [value.name for value in graph.output]
        self._last_use = {name: step for step, (_, inputs, _, _) in enumerate(self._nodes) for name in inputs}
        self._settings: dict[str, Any] = {"": None}
        self._weights: dict[str, str] = {}
        for kind, inputs, _, _ in self._nodes:
            for position, name in enumerate(inputs):
                if name not in arrays:
                    continue
                if (position and kind in _WITH_SETTINGS) or arrays[name].dtype.kind != "f":
                    self._settings[name] = arrays[name].tolist()
                elif name not in self._weights:
                    self._weights[name] = f"weight_{len(self._weights)}"
                    learnt = kind in ("Conv", "Gemm", "MatMul", "PRelu") or (
                        kind == "BatchNormalization" and position < 3
                    )
                    values = torch.tensor(arrays[name], dtype=torch.float32)
                    self.register_parameter(self._weights[name], nn.Parameter(values, requires_grad=learnt))

    def forward(self, images: Tensor, mask: Tensor | None = None) -> list[Tensor]:
        """`mask` marks the cells that hold tiles, if the image is a sheet.

        Convolutions then see zeros around each tile, as they would see their own padding around the tile alone.
        """
        return self.part(images, range(len(self._nodes)), mask)

    def part(self, given: Tensor, steps: range, mask: Tensor | None = None) -> list[Tensor]:
        """Run some of the steps. Where they start and stop within the graph, a single tensor must carry all."""
        values: dict[str, Any] = {self._nodes[steps.start - 1][2] if steps.start else self._input: given}
        mask_of_size = cache(lambda size: F.interpolate(mask.to(given.dtype), size))  # type: ignore[union-attr]
        for step in steps:
            kind, inputs, output, attributes = self._nodes[step]
            arguments = [self._value(name, values) for name in inputs]
            if mask is not None and kind == "Conv" and any(attributes.get("pads", ())):
                arguments[0] = arguments[0] * mask_of_size(arguments[0].shape[2:])
            values[output] = _OPERATIONS[kind](attributes, *arguments)
            for name in inputs:
                if self._last_use[name] == step and name not in self._outputs:
                    values.pop(name, None)
        return [values[name] for name in (self._outputs if steps.stop == len(self._nodes) else [output])]

    @torch.no_grad()
    def last_stage(self, side: int) -> range:
        """The steps from the last narrow place before the feature maps fall below an eighth of the image's side."""
        tensor, start, needed_until = torch.zeros(1, 3, side, side), 0, self._last_use[self._input]
        chosen, least = 0, math.inf
        for step, (_, _, output, _) in enumerate(self._nodes[:-1]):
            if needed_until <= step:  # no earlier tensor is used again
                (tensor,), start = self.part(tensor, range(start, step + 1)), step + 1
                if tensor.ndim == 4 and 8 * tensor.shape[2] >= side and tensor.numel() <= least:
                    chosen, least = start, tensor.numel()
            needed_until = max(needed_until, self._last_use.get(output, step))
        return range(chosen, len(self._nodes))

    def _value(self, name: str, values: dict[str, Any]) -> Any:
        if name in self._weights:
            return getattr(self, self._weights[name])
        return values[name] if name in values else self._settings[name]


def _padded(a: Attributes, x: Tensor, fill: float = 0) -> tuple[Tensor, list[int]]:
    """torch pads only evenly by itself."""
    if a.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID"):
        raise ModelError("This network uses auto_pad, which facedex runs only with --device cpu.")
    top, left, bottom, right = a.get("pads", [0] * 4)
    if (top, left) == (bottom, right):
        return x, [top, left]
    return F.pad(x, (left, right, top, bottom), value=fill), [0, 0]


def _conv(a: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x, padding = _padded(a, x)
    return F.conv2d(x, weight, bias, a.get("strides", 1), padding, a.get("dilations", 1), a.get("group", 1))


def _max_pool(a: Attributes, x: Tensor) -> Tensor:
    x, padding = _padded(a, x, -torch.inf)
    return F.max_pool2d(x, a["kernel_shape"], a.get("strides", 1), padding, ceil_mode=bool(a.get("ceil_mode")))


def _average_pool(a: Attributes, x: Tensor) -> Tensor:
    x, padding = _padded(a, x)
    flags = bool(a.get("ceil_mode")), bool(a.get("count_include_pad"))
    return F.avg_pool2d(x, a["kernel_shape"], a.get("strides", 1), padding, *flags)


def _gemm(a: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = F.linear(x.T if a.get("transA") else x, weight if a.get("transB") else weight.T) * a.get("alpha", 1)
    result: Tensor = product if bias is None else product + bias * a.get("beta", 1)
    return result


def _reshape(a: Attributes, x: Any, shape: list[int]) -> Tensor:
    x = torch.as_tensor(x)
    sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    if len(sizes) == 2 and sizes[0] == 1 and x.ndim > 1:  # a file that was saved for one image at a time
        sizes[0] = x.shape[0]
    reshaped: Tensor = x.reshape(sizes)
    return reshaped


def _resize(a: Attributes, x: Tensor, *settings: Any) -> Tensor:
    *_, wanted = filter(None, settings)
    size = {"size" if len(settings) == 3 else "scale_factor": wanted[2:]}
    resized: Tensor = F.interpolate(
        x, **size, mode="nearest" if a.get("mode", b"nearest") == b"nearest" else "bilinear"
    )
    return resized


def _slice(a: Attributes, x: Any, starts: list[int], ends: list[int], axes: Any = None, steps: Any = None) -> Any:
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        if isinstance(x, list):
            x = x[start:end:step]
        else:
            picked = range(x.shape[axis])[start:end:step]
            x = x.index_select(axis, torch.arange(picked.start, picked.stop, step, device=x.device))
    return x


def _pad(a: Attributes, x: Tensor, pads: Any = None, fill: float | None = None) -> Tensor:
    pads = pads or a["pads"]
    return F.pad(
        x, [side for axis in reversed(range(x.ndim)) for side in (pads[axis], pads[x.ndim + axis])], value=fill or 0
    )


def _unsqueeze(a: Attributes, x: Any, axes: Any = None) -> Any:
    for axis in sorted(axes or a["axes"]):
        x = x.unsqueeze(axis) if isinstance(x, Tensor) and x.is_floating_point() else [x]
    return x


def _reduced(a: Attributes, axes: Any) -> dict[str, Any]:
    return {"dim": axes or a["axes"], "keepdim": bool(a.get("keepdims", 1))}


# Shapes are Python lists, so that no step has to wait for the GPU.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda a, x, y: x + y,
    "AveragePool": _average_pool,
    "BatchNormalization": lambda a, x, scale, bias, mean, variance: F.batch_norm(
        x, mean, variance, scale, bias, eps=a.get("epsilon", 1e-5)
    ),
    "Clip": lambda a, x, low=None, high=None: x.clamp(a.get("min", low), a.get("max", high)),
    "Concat": lambda a, *xs: torch.cat(xs, a["axis"]) if isinstance(xs[0], Tensor) else [n for x in xs for n in x],
    "Conv": _conv,
    "Div": lambda a, x, y: x / y,
    "Dropout": lambda a, x, *_: x,
    "Expand": lambda a, x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),  # type: ignore[no-untyped-call]
    "Flatten": lambda a, x: x.flatten(a.get("axis", 1)),
    "Gather": lambda a, shape, at: shape[at],
    "Gemm": _gemm,
    "GlobalAveragePool": lambda a, x: x.mean((2, 3), keepdim=True),
    "Identity": lambda a, x: x,
    "LeakyRelu": lambda a, x: F.leaky_relu(x, a.get("alpha", 0.01)),
    "LpNormalization": lambda a, x: F.normalize(x, a.get("p", 2), a.get("axis", -1)),
    "MatMul": lambda a, x, y: x @ y,
    "MaxPool": _max_pool,
    "Mul": lambda a, x, y: x * y,
    "Pad": _pad,
    "PRelu": lambda a, x, slope: F.prelu(x, slope.flatten()),
    "ReduceL2": lambda a, x, axes=None: torch.linalg.vector_norm(x, **_reduced(a, axes)),
    "ReduceMean": lambda a, x, axes=None: x.mean(**_reduced(a, axes)),
    "Relu": lambda a, x: F.relu(x),
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": lambda a, x: list(x.shape),
    "Sigmoid": lambda a, x: x.sigmoid(),
    "Slice": _slice,
    "Softmax": lambda a, x: x.softmax(a.get("axis", -1)),
    "Squeeze": lambda a, x, axes=None: x.squeeze(axes or a.get("axes") or list(range(1, x.ndim))),
    "Sub": lambda a, x, y: x - y,
    "Transpose": lambda a, x: x.permute(a["perm"]),
    "Unsqueeze": _unsqueeze,
}
