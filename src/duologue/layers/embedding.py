"""Token tables, and the conditions that are added to or attended by a temporal transformer."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from duologue.layers.linear import Linear


class Embedding(nn.Embedding):
    """[B, T] -> [B, T, width], through a narrower table if `rank` is given.

    A `paired` id holds two tokens, `(second + 1) * size + main`; a second of -1 is none.
    """

    def __init__(
        self, size: int, width: int, rank: int | None = None, paired: bool = False
    ) -> None:
        super().__init__(size, rank or width)
        self.widen = Linear(rank or width, width, min_bits=8) if rank or paired else None
        self.widen_second = Linear(rank or width, width, min_bits=8) if paired else None

    def forward(self, input: Tensor) -> Tensor:
        look_up = super().forward
        if self.widen is None:
            return look_up(input)
        if self.widen_second is None:
            return self.widen(look_up(input).float())
        second, main = input // self.num_embeddings - 1, input % self.num_embeddings
        added = self.widen_second(look_up(second.clamp(min=0)).float()) * (second >= 0)[..., None]
        return self.widen(look_up(main).float(), added)


@dataclass(frozen=True, kw_only=True)
class Condition:
    name: str
    width: int
    use: Literal["sum", "cross"]
    values: tuple[str, ...] | None = None  # None: it is given as vectors
    bins: int = 0


class Conditioner(nn.Module):
    def __init__(self, condition: Condition, width: int) -> None:
        super().__init__()
        self.condition = condition
        self.table = nn.Embedding(condition.bins + 1, condition.width) if condition.bins else None
        self.project = Linear(condition.width, width, min_bits=32)
        self.padding = nn.Parameter(torch.zeros(width))

    def forward(self, value: str | Tensor | None, length: int = 1) -> Tensor:
        """A listed value, vectors [T, width] or nothing -> [1, length, width], padded."""
        padding = self.padding.expand(1, length, -1)
        if value is None:
            return padding
        if isinstance(value, str):
            assert self.table is not None
            value = self.table.weight[(self.condition.values or ()).index(value)][None]
        projected = self.project(value[None].to(padding))
        return torch.cat([projected, padding[:, len(value) :]], 1)


def sinusoids(length: int, width: int) -> Tensor:
    """[length, width]: cosines, then sines."""
    angles = torch.arange(length)[:, None] / 10_000 ** torch.linspace(0, 1, width // 2)
    return torch.cat([angles.cos(), angles.sin()], 1)
