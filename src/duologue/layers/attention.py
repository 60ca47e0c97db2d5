"""Windowed attention with grouped queries and rotary positions, in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_SHORT_STEPS = 256


class Ring(NamedTuple):
    """Position p is in slot p % slots. The layout belongs to the attention that made the ring."""

    keys: Tensor
    values: Tensor


class Clock(NamedTuple):
    """Where a chunk lies in its sequence; the same for every layer."""

    position: Tensor  # [B], of the first step
    turns: Tensor | None  # [B, T, head size / 2], complex: the rotation of each adjacent pair
    visible: Tensor | None = None  # [B, T], False on padding; for training without a ring


def rotary_turns(position: Tensor, steps: int, frequencies: Tensor) -> Tensor:
    times = position[:, None] + torch.arange(steps, device=position.device)
    angles = times[..., None] * frequencies
    return torch.polar(angles.new_ones(()), angles)


def _rotate(x: Tensor, turns: Tensor | None) -> Tensor:
    if turns is None:
        return x
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns[:, None]).flatten(-2).to(x.dtype)


class Attention(nn.Module):
    """Takes projected inputs, so it has no weights and `duologue.quantize` can swap it whole."""

    def __init__(
        self, heads: int, kv_heads: int, head_size: int, context: int, causal: bool
    ) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_size = heads, kv_heads, head_size
        self.context, self.causal = context, causal

    def new_ring(self, batch: int, slots: int, device: torch.device) -> Ring:
        shape = (batch, self.kv_heads, slots, self.head_size)
        return Ring(torch.zeros(shape, device=device), torch.zeros(shape, device=device))

    def forward(self, qkv: Tensor, clock: Clock, ring: Ring | None) -> Tensor:
        """[B, T, queries + keys + values] -> [B, T, queries]. Without a ring, T is everything."""
        queries, keys, values = self._heads(qkv).split([self.heads, *[self.kv_heads] * 2], 1)
        queries, keys = _rotate(queries, clock.turns), _rotate(keys, clock.turns)
        steps = torch.arange(qkv.shape[1], device=qkv.device)
        mask: Tensor | None
        if ring is not None:
            slots = ring.keys.shape[2]
            times = clock.position[:, None] + steps  # [B, T]
            index = (times % slots)[:, None, :, None].expand_as(keys)
            keys, values = (
                ring.keys.scatter_(2, index, keys),
                ring.values.scatter_(2, index, values),
            )
            age = (times[..., None] - torch.arange(slots, device=qkv.device)) % slots
            mask = ((age < self.context) & (age <= times[..., None]))[:, None]
        elif self.causal:
            age = steps[:, None] - steps
            mask = (age >= 0) & (age < self.context)
        else:
            mask = None if clock.visible is None else clock.visible[:, None, None]
        return self._mix(queries, Ring(keys, values), mask)

    def remember(self, kv: Tensor) -> Ring:
        """[B, S, keys + values] -> what `recall` attends to."""
        return Ring(*self._heads(kv).chunk(2, 1))

    def recall(self, queries: Tensor, memory: Ring, length: int) -> Tensor:
        """Cross-attention to a memory of `length` steps."""
        return self._mix(self._heads(queries), memory, None)

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_size)).transpose(1, 2)

    def _mix(self, queries: Tensor, ring: Ring, mask: Tensor | None) -> Tensor:
        grouped = self.kv_heads != self.heads
        short = ring.keys.shape[2] <= _SHORT_STEPS
        if queries.requires_grad and queries.is_cpu and short and not grouped:
            # On a CPU the fused kernel's backward pass takes three times as long as this.
            scores = (queries * self.head_size**-0.5) @ ring.keys.mT
            scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
            mixed = scores.softmax(-1) @ ring.values
        else:
            mixed = F.scaled_dot_product_attention(queries, *ring, mask, enable_gqa=grouped)
        return mixed.transpose(1, 2).flatten(2)
