"""Pausing and resetting single rows of a batched state. Both keep every tensor's address."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


def leaves(state: Any) -> Iterator[Tensor]:
    if isinstance(state, Tensor):
        yield state
    elif isinstance(state, list | tuple):
        for part in state:
            yield from leaves(part)


def mapped(change: Callable[[Tensor], Tensor], state: Any) -> Any:
    if isinstance(state, Tensor):
        return change(state)
    if not isinstance(state, list | tuple):
        return state
    parts = [mapped(change, part) for part in state]
    return state._make(parts) if hasattr(state, "_make") else parts


def commit(state: Any, updated: Any, live: Tensor | None = None) -> None:
    """Take `updated` for all rows, or for those that are `live`, [B]."""
    for old, new in zip(leaves(state), leaves(updated), strict=True):
        if new is not old:  # rings are written in place, where a paused row cannot see it
            per_row = (-1, *[1] * (old.ndim - 1))
            old.copy_(new if live is None else torch.where(live.view(per_row), new, old))


def reset(state: Any, row: int | slice) -> None:
    for tensor in leaves(state):
        tensor[row] = 0
