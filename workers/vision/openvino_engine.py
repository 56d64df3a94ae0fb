"""The CPU engine."""

import logging
import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import openvino as ov
from openvino.preprocess import PrePostProcessor

from schemas.arrays import Floats, Pixels
from schemas.errors import ModelError
from workers.vision.engine import Feed, Network, Scanner, by_shape
from workers.vision.weights import cached, weights_digest

_OnBatch = Callable[[Pixels], list[Floats]]  # from (batch, height, width, 3)

_BATCH_PIXELS = 8 * 128 * 128  # in one call; more spill out of the processor's cache
# A light embedder is a tenth faster in fixed batches of four, and cheap to compile a second time for the rest.
_LIGHT_BYTES, _LIGHT_BATCH, _FACE_SIDE = 16 << 20, 4, 112
_USUAL_SCAN = 1, 320, 480, 3
_INT8_METHOD = 1  # raise this when int8.py changes its results

logger = logging.getLogger(__name__)


class OpenVinoEngine:
    group_pixels = 4_000_000
    group_photos = 32
    lanes = 1
    dear_calls = False

    def __init__(self, threads: int) -> None:
        self._core = ov.Core()
        self._config = {
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": 1,
            # Pinned, every actor on a machine would choose the same core.
            "ENABLE_CPU_PINNING": False,
        }
        # OpenVINO defaults to bfloat16 where the processor has instructions for it.
        self.half = "bfloat16" if self._core.get_property("CPU", "INFERENCE_PRECISION_HINT") == ov.Type.bf16 else None
        self.tunes = platform.machine() == "x86_64"  # whether it tries other forms of a network

    def fastest(self, onnx: Path, feed: Feed, cache: Path, may_round: bool) -> Path:
        def choose(choice: Path) -> None:
            from workers.vision import kernels

            shape = (_LIGHT_BATCH, feed.side, feed.side, 3) if feed.side else _USUAL_SCAN
            images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
            calls = [partial(self._batched(onnx, feed), images)]  # first, since it gives a clear error for a bad file
            kernels.write_blocked(self._core.read_model(onnx), forms["blocked"])
            calls.append(partial(self._batched(forms["blocked"], feed), images))
            if may_round and not self.half and (rounded := self.in_integers(onnx, feed, cache)) != onnx:
                calls.append(partial(self._batched(rounded, feed), images))
            choice.write_text([*forms, "rounded"][kernels.quickest(calls)])

        if not self.tunes:
            return onnx
        version, bits = ov.get_version().partition("-")[0], 16 if feed.half else 32
        stem = cache / "onnx" / f"{weights_digest(onnx)[:16]}-{version}-{bits}"
        forms = {"plain": onnx, "blocked": Path(f"{stem}-blocked.xml")}
        return forms.get(cached(Path(f"{stem}.fastest"), choose).read_text()) or self.in_integers(onnx, feed, cache)

    def in_integers(self, onnx: Path, feed: Feed, cache: Path) -> Path:
        """An ArcFace-layout embedder partly in 8 bits, or `onnx` if that would change its vectors."""

        def write(target: Path) -> None:
            from workers.vision.int8 import quantise
            from workers.vision.samples import varied_crops

            logger.info("Finding which of this pack's layers can run in 8 bits. That is done once on each machine.")
            quantise(onnx, target, varied_crops(), probe)

        def probe(network: Path, names: Sequence[str], crops: Sequence[Pixels]) -> Iterator[list[Floats]]:
            run = self._compiled(network, replace(feed, batch=1), names)
            return (run(crop[None]) for crop in crops)

        path = cached(cache / "onnx" / f"{weights_digest(onnx)[:16]}-int8-{_INT8_METHOD}.onnx", write)
        return path if path.stat().st_size else onnx

    def load(self, onnx: Path, feed: Feed) -> Network:
        network = self._batched(onnx, feed)
        return lambda images: network(np.stack(images))

    def load_scanner(self, onnx: Path, feed: Feed, stride: int, padded: bool) -> Scanner:
        network = self._batched(onnx, feed)

        def run(images: Sequence[Pixels]) -> Iterator[tuple[list[int], list[Floats]]]:
            for shape, numbers in by_shape(images, stride if padded else 1).items():
                batch = np.zeros((len(numbers), *shape, 3), np.uint8)
                for pixels, number in zip(batch, numbers, strict=True):
                    pixels[: images[number].shape[0], : images[number].shape[1]] = images[number]
                yield numbers, network(batch)

        return run

    def _batched(self, onnx: Path, feed: Feed) -> _OnBatch:
        weights = onnx.with_suffix(".bin") if onnx.suffix == ".xml" else onnx
        light = not feed.batch and (feed.side or 0) >= _FACE_SIDE and weights.stat().st_size < _LIGHT_BYTES
        usual = self._compiled(onnx, replace(feed, batch=1) if light else feed)
        full = cache(lambda: self._compiled(onnx, replace(feed, batch=_LIGHT_BATCH)))

        def run(images: Pixels) -> list[Floats]:
            if light:
                step = 1
                in_full = len(images) - len(images) % _LIGHT_BATCH  # the images that fill whole batches
            else:
                step = feed.batch or max(1, _BATCH_PIXELS // (images.shape[1] * images.shape[2]))
                in_full = 0
            parts = [full()(images[at : at + _LIGHT_BATCH]) for at in range(0, in_full, _LIGHT_BATCH)]
            parts += [usual(images[at : at + step]) for at in range(in_full, len(images), step)]
            return parts[0] if len(parts) == 1 else [np.concatenate(part) for part in zip(*parts, strict=True)]

        return run

    def _compiled(self, onnx: Path, feed: Feed, tensors: Sequence[str] = ()) -> _OnBatch:
        """The network gives its own outputs, or else the tensors with these names."""
        config = self._config | {"INFERENCE_PRECISION_HINT": "bf16" if feed.half else "f32"}
        try:
            model = self._core.read_model(onnx)
            chosen = model.add_outputs(list(tensors))
            model = _with_feed(model, feed)
            request = self._core.compile_model(model, "CPU", config).create_infer_request()
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise ModelError(f"Cannot run {onnx} as this kind of network: {cause}") from None
        outputs = [model.get_result_index(each) for each in chosen] or range(len(model.outputs))

        def run(images: Pixels) -> list[Floats]:
            request.set_input_tensor(ov.Tensor(np.require(images, requirements=["C", "W"]), shared_memory=True))
            request.infer(share_outputs=True)
            return [request.get_output_tensor(index).data.copy() for index in outputs]

        return run


def _with_feed(model: ov.Model, feed: Feed) -> ov.Model:
    """Make the graph take RGB bytes, so that conversion is fused into it."""
    side = feed.side or -1
    model.reshape([feed.batch or -1, 3, side, side])
    wrapper = PrePostProcessor(model)
    wrapper.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
    wrapper.input().model().set_layout(ov.Layout("NCHW"))
    steps = wrapper.input().preprocess().convert_layout(ov.Layout("NCHW")).convert_element_type(ov.Type.f32)
    if feed.spread != 1:
        steps.mean(list(feed.mean)).scale(feed.spread)
    return wrapper.build()
