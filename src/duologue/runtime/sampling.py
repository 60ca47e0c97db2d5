"""Drawing tokens. Randomness is an input, so a row never takes its neighbours' numbers."""

from dataclasses import dataclass

from torch import Tensor

from duologue.errors import DuologueError
from duologue.layers.linear import argmax


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float  # 0 is greedy
    top_k: int = 250

    def __post_init__(self) -> None:
        if not (self.temperature >= 0 and self.top_k >= 1):
            raise DuologueError(f"Got {self}; temperature must be 0 or more, and top_k 1 or more.")

    def draw(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """Logits [B, 1, size] and a number from [0, 1) for each row, [B, 1, 1] -> tokens [B, 1]"""
        if self.temperature == 0:
            return argmax(logits)
        best, tokens = logits.topk(min(self.top_k, logits.shape[-1]))
        reached = (best / self.temperature).softmax(-1).cumsum(-1)
        return tokens.gather(-1, (reached[..., :-1] < uniform).sum(-1, keepdim=True))[..., 0]
