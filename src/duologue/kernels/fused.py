"""What a matrix kernel, on any device, must know of its layer apart from the weights."""

from typing import NamedTuple

from torch import Tensor


class FusedSteps(NamedTuple):
    inputs: int
    outputs: int  # what comes out: half the rows of a gated matrix
    bits: int
    activation: str | None
    bias: Tensor | None
    scale: Tensor | None
    norm_gain: Tensor | None
    norm_shift: Tensor | None
    norm_eps: float
