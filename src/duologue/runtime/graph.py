"""A whole step as one CUDA graph."""

from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")
_WARM_UP_CALLS = 3


def captured(step: Callable[[], Result]) -> Callable[[], Result]:
    """Compile and record `step`, whose tensors keep their addresses. Recording runs it a few times.

    Each replay overwrites the result of the one before.
    """
    compiled = torch.compile(step, fullgraph=True, dynamic=False)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(_WARM_UP_CALLS):
            compiled()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = compiled()

    def replay() -> Result:
        graph.replay()
        return result

    return replay
