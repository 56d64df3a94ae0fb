"""Getting every network into ONNX, the form that engines run. Results are cached, so torch loads only once."""

import json
import logging
import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from schemas.errors import ModelError
from workers.vision.weights import cached, in_package, weights_digest

if TYPE_CHECKING:
    from torch.nn import Module

logger = logging.getLogger(__name__)


class GraphFacts(NamedTuple):
    normalises: bool  # the graph shifts and scales raw pixels itself, as SFace does
    batch: int | None  # set if the graph takes only that many images


def mtcnn_onnx(cache: Path) -> list[Path]:
    def network(name: str) -> "Module":
        import facenet_pytorch
        import torch

        # torch reads files of this age only as plain pickles. These come in the package, and are as safe as its code.
        weights = in_package("facenet_pytorch", f"data/{name.lower()}.pt")
        module: Module = getattr(facenet_pytorch, name)(pretrained=False)
        module.load_state_dict(torch.load(weights, weights_only=False))
        return module

    return [
        _exported(cache, "mtcnn-pnet", lambda: network("PNet"), 32, any_size=True),
        _exported(cache, "mtcnn-rnet", lambda: network("RNet"), 24),
        _exported(cache, "mtcnn-onet", lambda: network("ONet"), 48),
    ]


def yunet_onnx(weights: Path, cache: Path, strides: tuple[int, ...]) -> Path:
    def rewrite(target: Path) -> None:
        from workers.vision.yunet_graph import merge_heads

        merge_heads(weights, target, strides)

    return cached(cache / "onnx" / f"yunet-{weights_digest(weights)[:16]}.onnx", rewrite)


def dlib_onnx(weights: Path, cache: Path) -> Path:
    def network() -> "Module":
        from workers.vision.dlib_resnet import DlibResNet

        return DlibResNet(weights.read_bytes())

    return _exported(cache, f"dlib-{weights_digest(weights)[:16]}", network, 150)


def facenet_onnx(weights: Path, cache: Path, is_published: bool) -> Path:
    """The published file is a plain pickle, which could run code. Its checksum has shown that it is that file."""

    def network() -> "Module":
        import torch
        from facenet_pytorch import InceptionResnetV1

        module: Module = InceptionResnetV1()
        try:
            state = torch.load(weights, map_location="cpu", weights_only=not is_published)
            module.load_state_dict({name: value for name, value in state.items() if not name.startswith("logits.")})
        except (RuntimeError, EOFError, pickle.UnpicklingError):
            raise ModelError(f"{weights} is no InceptionResnetV1 state_dict saved by torch 1.6 or later.") from None
        return module

    return _exported(cache, f"facenet-{weights_digest(weights)[:16]}", network, 160)


def graph_facts(network: Path, cache: Path) -> GraphFacts:
    def inspect(target: Path) -> None:
        import onnx

        try:
            graph = onnx.load(network, format="protobuf").graph
            constants = {tensor.name for tensor in graph.initializer}
            (image,) = (value for value in graph.input if value.name not in constants)
            first = next(node for node in graph.node if image.name in node.input)
            batch = image.type.tensor_type.shape.dim[0].dim_value
        except Exception:  # protobuf has its own error types
            raise ModelError(f"{network} is not an ONNX network with one image input.") from None
        facts = GraphFacts(normalises=first.op_type in ("Sub", "Mul", "Div"), batch=batch if batch > 0 else None)
        target.write_text(json.dumps(facts))

    facts_file = cached(cache / "onnx" / f"{weights_digest(network)[:16]}.json", inspect)
    return GraphFacts(*json.loads(facts_file.read_text()))


def export_onnx(network: "Module", side: int, target: Path, any_size: bool = False) -> None:
    import torch

    axes = {0: "batch", 2: "height", 3: "width"} if any_size else {0: "batch"}
    with warnings.catch_warnings(action="ignore"):
        # The tracing exporter needs no further package and takes a fraction of the time.
        example = (torch.zeros(2, 3, side, side),)
        torch.onnx.export(
            network.eval(), example, str(target), input_names=["image"], dynamic_axes={"image": axes}, dynamo=False
        )


def _exported(cache: Path, name: str, make: Callable[[], "Module"], side: int, any_size: bool = False) -> Path:
    def export(target: Path) -> None:
        logger.info("Converting %s to ONNX, once for this machine", name)
        export_onnx(make(), side, target, any_size)

    return cached(cache / "onnx" / f"{name}.onnx", export)
