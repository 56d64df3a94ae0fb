"""Running torch modules as CUDA graphs, which launch all of a network's kernels in one call."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

Pending = Callable[[], list[Tensor]]  # waits for the outputs, which are then in the host's memory

_MOST_GRAPHS = 32  # of one module; further shapes run kernel by kernel


class _Graph(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]
    graph: torch.cuda.CUDAGraph


class CudaGraphs:
    """Captures a graph for each module and shape of input. It may be called from several threads.

    The graphs of a module work in the same memory. That is safe because they run on one stream, and each graph's
    outputs are copied out before the next graph starts.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._lock = threading.Lock()
        self._graphs: WeakKeyDictionary[nn.Module, dict[torch.Size, _Graph]] = WeakKeyDictionary()

    @torch.inference_mode()
    def start(self, module: nn.Module, inputs: Sequence[Tensor]) -> Pending:
        """Queue the module's work on these inputs, which should be in pinned memory."""
        done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]  # by default, a wait keeps a core busy
        with self._lock, torch.cuda.stream(self._stream):
            outputs = [output.to("cpu", non_blocking=True) for output in self._queue(module, inputs)]
            done.record()

        def wait() -> list[Tensor]:
            done.synchronize()
            return outputs

        return wait

    def release(self) -> None:
        """Give all working memory back to the GPU."""
        with self._lock:
            self._stream.synchronize()
            self._graphs.clear()
            torch.cuda.empty_cache()

    def _queue(self, module: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        graphs, shape = self._graphs.setdefault(module, {}), inputs[0].shape
        if shape not in graphs:
            on_gpu = [each.cuda(non_blocking=True) for each in inputs]
            if len(graphs) >= _MOST_GRAPHS:
                return list(module(*on_gpu))
            graphs[shape] = _captured(module, on_gpu, next(iter(graphs.values()), None))
        captured = graphs[shape]
        for target, source in zip(captured.inputs, inputs, strict=True):
            target.copy_(source, non_blocking=True)
        captured.graph.replay()
        return captured.outputs


def _captured(module: nn.Module, inputs: list[Tensor], sharing: _Graph | None) -> _Graph:
    module(*inputs)  # cuDNN and cuBLAS set themselves up at first use in each thread, which cannot be captured
    torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    # In this mode, other threads may go on waiting for their results.
    graph.capture_begin(sharing.graph.pool() if sharing else None, capture_error_mode="thread_local")
    try:
        outputs = module(*inputs)
    finally:
        graph.capture_end()
    return _Graph(inputs, outputs, graph)
