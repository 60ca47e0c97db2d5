"""Parallel token streams and their delays: the one place where a delay is applied.

Tokens are [B, T, S]: the text stream first, then the audio streams. At position p the model
predicts frame p - delay of each stream, having read its predictions up to position p - 1.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

ABSENT = -1  # embeds to zeros, and has no loss
SAMPLE = -2  # in a frame of forced tokens: the model chooses this one

# Text ids in the Moshi family. EPAD ends padding: a word follows.
EPAD, BOS, EOS, PAD = range(4)


@dataclass(frozen=True, kw_only=True)
class Stream:
    size: int  # tokens that it can hold; the id `size` is its initial token
    delay: int = 0  # frames


class DelayState(NamedTuple):
    position: Tensor  # [B]
    forced: Tensor  # [B, S, longest delay + 1], frames as they came, newest first
    chosen: Tensor  # [B, S, longest delay + 1], each position's tokens, newest first


class Layout:
    def __init__(self, streams: tuple[Stream, ...], device: str | torch.device = "cpu") -> None:
        self.streams = streams
        self.longest_delay = max(stream.delay for stream in streams)
        self._delays = torch.tensor([stream.delay for stream in streams], device=device)
        self.initial = torch.tensor([stream.size for stream in streams], device=device)
        self._each = torch.arange(len(streams), device=device)

    def training_pair(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Frames [B, T, S] -> the model's inputs and targets at positions 0 to T - 1."""
        source = torch.arange(frames.shape[1], device=frames.device)[:, None] - self._delays
        inputs = torch.where(
            source > 0, frames[:, (source - 1).clamp(min=0), self._each], self.initial
        )
        return inputs, torch.where(source >= 0, frames[:, source.clamp(min=0), self._each], ABSENT)

    def init_state(self, batch: int) -> DelayState:
        line = self._delays.new_zeros(batch, len(self.streams), self.longest_delay + 1)
        return DelayState(self._delays.new_zeros(batch), line, line.clone())

    def amend(self, frame: Tensor, state: DelayState) -> DelayState:
        """Force tokens in the frame that was last taken in, wherever `frame` is not SAMPLE.

        A user's frame is known only after the position that lies beside it has run. Amending lets
        the next position read it at once, instead of a frame later.
        """
        forced = _overlaid(state.forced, frame)
        chosen = _overlaid(state.chosen, forced[:, self._each, self._delays])
        return DelayState(state.position, forced, chosen)

    def begin(self, frame: Tensor, state: DelayState) -> tuple[Tensor, Tensor, DelayState]:
        """Take in a frame [B, S] of forced tokens -> this position's inputs and forced tokens."""
        position, forced = state.position[:, None], _pushed(state.forced, frame)
        inputs = torch.where(position > self._delays, state.chosen[..., 0], self.initial)
        due = torch.where(position >= self._delays, forced[:, self._each, self._delays], SAMPLE)
        return inputs, due, state._replace(forced=forced)

    def end(self, tokens: Tensor, state: DelayState) -> tuple[Tensor, DelayState]:
        """Take in this position's tokens -> the newest whole frame, ABSENT until there is one."""
        chosen = _pushed(state.chosen, tokens)
        frame = chosen[:, self._each, self.longest_delay - self._delays]
        frame = torch.where(state.position[:, None] >= self.longest_delay, frame, ABSENT)
        return frame, DelayState(state.position + 1, state.forced, chosen)


def _overlaid(line: Tensor, newest: Tensor) -> Tensor:
    return torch.cat(
        [torch.where(newest == SAMPLE, line[..., 0], newest)[..., None], line[..., 1:]], -1
    )


def _pushed(line: Tensor, newest: Tensor) -> Tensor:
    return torch.cat([newest[..., None], line[..., :-1]], -1)
