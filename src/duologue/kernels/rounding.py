"""Choosing the levels of 8-bit and 4-bit weights. A weight is `lowest + level * step`."""

from typing import NamedTuple

import torch
from torch import Tensor

_REFITS = 3
_DAMPING = 0.02  # of the mean input power; it guards against directions that calibration missed


class Rounded(NamedTuple):
    levels: Tensor  # [..., group], uint8
    step: Tensor  # [..., 1], float16
    lowest: Tensor


def _levels(groups: Tensor, step: Tensor, lowest: Tensor, bits: int) -> Tensor:
    return (groups - lowest).div_(step).round_().clamp_(0, 2**bits - 1)


def nearest(groups: Tensor, bits: int, refits: int = _REFITS) -> Rounded:
    """Start from each group's range. At 4 bits, then refit the grid by least squares."""
    lowest, highest = groups.aminmax(dim=-1, keepdim=True)
    step = ((highest - lowest) / (2**bits - 1)).clamp(min=2**-24)
    if bits == 4 and refits:
        mean = groups.mean(-1, keepdim=True)
        lowest, step = lowest + 0.3 * step, 0.96 * step  # the best grid clips a little
        for _ in range(refits):
            levels = _levels(groups, step, lowest, bits)
            middle = levels.mean(-1, keepdim=True)
            levels -= middle
            fitted = torch.linalg.vecdot(levels, groups) / torch.linalg.vecdot(
                levels, levels
            ).clamp(min=1)
            step = fitted[..., None].clamp(min=2**-24)
            lowest = mean - middle * step
    step, lowest = step.half(), lowest.half()
    return Rounded(_levels(groups, step.float(), lowest.float(), bits).byte(), step, lowest)


def compensated(groups: Tensor, moments: Tensor, bits: int) -> Rounded:
    """GPTQ (Frantar et al., 2022): each column's rounding error is made up for in those after it.

    `groups` is [outputs, groups, group]; `moments` is the sum of x xᵀ over calibration inputs.
    """
    size = groups.shape[-1]
    moments = moments / moments.diagonal().mean().clamp(min=1e-30)
    moments.diagonal().add_(_DAMPING)
    spread = torch.linalg.cholesky(
        torch.cholesky_inverse(torch.linalg.cholesky(moments)), upper=True
    )
    spread = (spread / spread.diagonal()[:, None]).contiguous()
    columns, parts = groups.flatten(1).T.contiguous(), []
    for first in range(0, len(columns), size):
        end = first + size
        _, step, lowest = nearest(columns[first:end].T, bits)
        grid = step[:, 0].float(), lowest[:, 0].float()
        levels = torch.empty_like(columns[first:end])
        for i in range(first, end):
            levels[i - first] = _levels(columns[i], *grid, bits)
            columns[i] -= torch.addcmul(grid[1], levels[i - first], grid[0])  # now its error
            columns[i + 1 : end].addr_(spread[i, i + 1 : end], columns[i], alpha=-1)
        columns[end:].addmm_(spread[first:end, end:].T, columns[first:end], alpha=-1)
        parts.append((levels.T.byte(), step, lowest))
    return Rounded(*(torch.stack(part, 1) for part in zip(*parts, strict=True)))
