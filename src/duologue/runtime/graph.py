"""A whole step as one CUDA graph, since launching its kernels takes longer than running them."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from duologue.runtime import rows

_RECORDING = threading.Lock()  # a process can record one graph at a time


def captured[Result](step: Callable[[], Result], device: torch.device) -> Callable[[], Result]:
    """Record `step`, whose tensors keep their addresses. It runs once first, which compiles it.

    Each replay overwrites the result of the one before.
    """
    graph = torch.cuda.CUDAGraph()
    with _RECORDING, torch.cuda.device(device):
        step()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            result = step()

    def replay() -> Result:
        graph.replay()
        return result

    return replay


def graph_rows(count: int) -> int:
    """The next power of two, so that a few graphs serve any number of callers."""
    return 1 << (count - 1).bit_length()


class Replayed:
    """`model(x, state)` for states that lie anywhere: each is copied to a graph's own and back."""

    def __init__(self, model: Callable[[Tensor, Any], tuple[Tensor, Any]]) -> None:
        self._model, self._lock = model, threading.Lock()
        self._graphs: dict[tuple[int, ...], tuple[list[Tensor], Callable[[], Tensor]]] = {}

    def _record(self, size: int, given: Any) -> tuple[list[Tensor], Callable[[], Tensor]]:
        x, state = rows.mapped(lambda t: t.new_zeros(size, *t.shape[1:]), given)

        def step() -> Tensor:
            result, updated = self._model(x, state)
            rows.commit(state, updated)
            return result

        return [x, *rows.leaves(state)], captured(step, x.device)

    def __call__(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        count, theirs = len(x), list(rows.leaves(state))
        shape = (graph_rows(count), *x.shape[1:])
        with self._lock:
            if shape not in self._graphs:
                self._graphs[shape] = self._record(shape[0], (x, state))
            held, replay = self._graphs[shape]
            ours = held if count == shape[0] else [tensor[:count] for tensor in held]
            torch._foreach_copy_(ours, [x, *theirs])
            result = replay()[:count].clone()
            torch._foreach_copy_(theirs, ours[1:])
        return result, state
