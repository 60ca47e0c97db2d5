"""Drawing tokens. Randomness is an input, so a row never takes its neighbours' numbers."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from duologue.errors import DuologueError
from duologue.layers.linear import argmax

MAX_TOP_K = 256


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float  # 0 is greedy
    top_k: int = 250

    def __post_init__(self) -> None:
        if not (self.temperature >= 0 and 1 <= self.top_k <= MAX_TOP_K):
            raise DuologueError(
                f"Got {self}; temperature must be 0 or more, and top_k from 1 to {MAX_TOP_K}."
            )

    def draw(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """Logits [B, 1, size] and a number from [0, 1) for each row, [B, 1, 1] -> tokens [B, 1]"""
        if self.temperature == 0:
            return argmax(logits)
        best, tokens = logits.topk(min(self.top_k, logits.shape[-1]))
        return _pick(best / self.temperature, tokens, uniform)


class RowSampling(NamedTuple):
    """Each row's own settings, [B, 1, 1], in shapes that never change."""

    temperature: Tensor
    top_k: Tensor

    def draw(self, logits: Tensor, uniform: Tensor) -> Tensor:
        best, tokens = logits.topk(min(MAX_TOP_K, logits.shape[-1]))
        ranks = torch.arange(best.shape[-1], device=best.device)
        allowed = torch.where(self.temperature > 0, self.top_k, 1)
        scores = (best / self.temperature.clamp(min=1e-6)).masked_fill(ranks >= allowed, -torch.inf)
        return _pick(scores, tokens, uniform)


def _pick(scores: Tensor, tokens: Tensor, uniform: Tensor) -> Tensor:
    reached = scores.softmax(-1).cumsum(-1)
    passed = reached[..., :-1] < uniform * reached[..., -1:]  # the sum may fall short of 1
    return tokens.gather(-1, passed.sum(-1, keepdim=True))[..., 0]
