"""The packed weight formats.

Outputs are cut into panels of 64, each stored in the order in which the kernel reads it. At 32
and 16 bits a panel is [inputs, 64] floats; narrow matrices use panels of 16 or 32. At 8 and 4
bits it is one block for each group of 64 inputs: 64 float16 steps, 64 float16 lowest values, then
unsigned levels as [16, 64 outputs, 4 inputs]. At 4 bits the second half of those levels lies in
the high nibbles of the first. A weight is `lowest + level * step`.

Before rounding, each group of weights, and later of inputs, is turned by the same orthogonal
matrix: fixed signs, then a Hadamard transform. Products are unchanged, and an outlier is spread
over its group instead of setting the step for all of it.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional as F

from duologue.kernels.rounding import Rounded, compensated, nearest

PANEL = 64
GROUP = 64
GROUP_HEADER_BYTES = 4 * PANEL
_PIECE_WEIGHTS = 2**19  # rounded at once, so that the passes over them stay in cache
_FLOATS = {32: torch.float32, 16: torch.float16}


SIGNS = [1 - 2 * (0x9E37_79B9_7F4A_7C15 >> bit & 1) for bit in range(GROUP)]  # any mixed pattern


@functools.cache
def rotation(device: str | torch.device = "cpu") -> Tensor:
    """[GROUP, GROUP]; a group `x` becomes `x @ rotation()`."""
    hadamard = [[(-1) ** (i & j).bit_count() for j in range(GROUP)] for i in range(GROUP)]
    return (torch.tensor(SIGNS)[:, None] * torch.tensor(hadamard) / GROUP**0.5).to(device)


def group_bytes(bits: int) -> int:
    return GROUP_HEADER_BYTES + GROUP * PANEL * bits // 8


def panel_width(outputs: int, bits: int) -> int:
    return PANEL if bits < 16 or outputs > 32 else 32 if outputs > 16 else 16


def panel_bytes(outputs: int, inputs: int, bits: int) -> int:
    if bits < 16:
        return -(-inputs // GROUP) * group_bytes(bits)
    return inputs * panel_width(outputs, bits) * bits // 8


def packed_bytes(outputs: int, inputs: int, bits: int) -> int:
    return -(-outputs // panel_width(outputs, bits)) * panel_bytes(outputs, inputs, bits)


def turned(rows: Tensor) -> Tensor:
    """[N, inputs] -> [N, groups, GROUP], padded and rotated."""
    return F.pad(rows.float(), (0, -rows.shape[1] % GROUP)).unflatten(1, (-1, GROUP)) @ rotation()


def pack(weight: Tensor, bits: int, moments: Tensor | None = None) -> Tensor:
    """[outputs, inputs] -> [panels, panel bytes]. `moments` of turned inputs guide rounding."""
    outputs, inputs = weight.shape
    width = panel_width(outputs, bits)
    if bits >= 16:
        padded = F.pad(weight.to(_FLOATS[bits]), (0, 0, 0, -outputs % width))
        return (
            padded.view(-1, width, inputs).transpose(1, 2).flatten(1).contiguous().view(torch.uint8)
        )
    if moments is not None:
        return _lay_out(compensated(turned(weight), moments, bits), bits)
    pieces = weight.split(PANEL * max(1, _PIECE_WEIGHTS // (PANEL * inputs)))
    return torch.cat([_lay_out(nearest(turned(rows), bits), bits) for rows in pieces])


def _lay_out(rounded: Rounded, bits: int) -> Tensor:
    padding = (0, 0, 0, 0, 0, -len(rounded.levels) % PANEL)
    levels, step, lowest = (  # [panels, groups, PANEL, ...]
        F.pad(part, padding).unflatten(0, (-1, PANEL)).transpose(1, 2) for part in rounded
    )
    if bits == 4:
        levels = levels[..., : GROUP // 2] | levels[..., GROUP // 2 :] << 4
    header = torch.cat([step, lowest], 2).flatten(2).contiguous().view(torch.uint8)
    lines = levels.unflatten(-1, (-1, 4)).transpose(2, 3).flatten(2)
    return torch.cat([header, lines], 2).flatten(1)


def unpack(packed: Tensor, outputs: int, inputs: int, bits: int) -> Tensor:
    """The float32 weights that `packed` stands for, on any device."""
    if bits >= 16:
        panels = packed.view(_FLOATS[bits]).unflatten(1, (inputs, -1))
        return panels.transpose(1, 2).flatten(0, 1)[:outputs].float()
    levels, step, lowest = levels_of(packed, bits)
    groups = (lowest.float() + levels * step.float()) @ rotation(packed.device).T
    return groups.flatten(1)[:outputs, :inputs]


def levels_of(packed: Tensor, bits: int) -> Rounded:
    """8-bit or 4-bit panels -> [padded outputs, groups, ...]"""
    blocks = packed.unflatten(1, (-1, group_bytes(bits)))
    step, lowest = blocks[..., :GROUP_HEADER_BYTES].view(torch.float16)[..., None].chunk(2, 2)
    levels = (
        blocks[..., GROUP_HEADER_BYTES:].unflatten(-1, (-1, PANEL, 4)).transpose(2, 3).flatten(3)
    )
    if bits == 4:
        levels = torch.cat([levels & 15, levels >> 4], -1)
    return Rounded(*(part.transpose(1, 2).flatten(0, 1) for part in (levels, step, lowest)))


def gated_order(outputs: int) -> Tensor:
    """An order for a gated matrix's rows that puts 32 gates and their values in each panel.

    Padding rows repeat the last real one; the kernel does not store their results.
    """
    hidden = outputs // 2
    gates = torch.arange(hidden + -hidden % (PANEL // 2)).clamp(max=hidden - 1).view(-1, PANEL // 2)
    return torch.cat([gates, gates + hidden], 1).flatten()
