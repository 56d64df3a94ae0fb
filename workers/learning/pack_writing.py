"""Writing a trained embedder as a pack folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from index.matching.thresholds import stretch
from schemas.arrays import Floats
from workers.learning.joint_bayes import Head
from workers.vision.packs import Layout

EMBEDDER = "embedder.onnx"


def add_head(network: Path, head: Head, target: Path) -> None:
    model = onnx.load(network, format="protobuf")
    graph = model.graph
    flat, unit, matrix, bias, output = (
        f"head_{len(graph.node)}_{part}" for part in ("flat", "unit", "matrix", "bias", "out")
    )
    for name, values in ((matrix, head.matrix), (bias, -head.mean @ head.matrix)):
        graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    graph.node.append(helper.make_node("Flatten", [graph.output[0].name], [flat]))
    graph.node.append(helper.make_node("LpNormalization", [flat], [unit], axis=1, p=2))
    graph.node.append(helper.make_node("Gemm", [unit, matrix, bias], [output]))
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, [None, head.matrix.shape[1]]))
    onnx.save(model, target, format="protobuf")


def describe(folder: Path, name: str, layout: Layout, yunet: Path | None) -> None:
    """Add `pack.toml` and the detector to a folder that already holds the embedder."""
    detector = 'kind = "mtcnn"'
    if yunet:
        shutil.copyfile(yunet, folder / "yunet.onnx")
        detector = 'kind = "yunet"\nfile = "yunet.onnx"'
    embedder = f'kind = "{layout}"\nfile = "{EMBEDDER}"'
    text = f"name = {json.dumps(name, ensure_ascii=False)}\n\n[detector]\n{detector}\n\n[embedder]\n{embedder}\n"
    (folder / "pack.toml").write_text(text, encoding="utf-8")


def describe_strangers(folder: Path, scores: Floats) -> None:
    """Add the distribution of strangers' scores to `pack.toml`.

    Without it, a gallery that is too small to measure would use the threshold of the untrained pack.
    """
    stretched = stretch(scores)
    with (folder / "pack.toml").open("a", encoding="utf-8") as file:
        file.write(f"\n[strangers]\nmean = {stretched.mean():.4f}\ndeviation = {stretched.std():.4f}\n")
