"""One frame of an RQ-Transformer: delays, both transformers and sampling."""

from typing import NamedTuple

import torch
from torch import Tensor

from duologue.layers.transformer import TransformerState
from duologue.models.moshi import RQTransformer
from duologue.runtime.sampling import Sampling
from duologue.streams import SAMPLE, DelayState, Layout


class GeneratorState(NamedTuple):
    delays: DelayState
    temporal: TransformerState


class Generator:
    def __init__(self, model: RQTransformer, first: Sampling, rest: Sampling) -> None:
        """`first` samples the temporal transformer's stream, and `rest` the depth transformer's."""
        self.model, self._first, self._rest = model, first, rest
        self.layout = Layout(model.config.streams, model.head.weight.device)

    def init_state(self, batch: int) -> GeneratorState:
        return GeneratorState(self.layout.init_state(batch), self.model.temporal.init_state(batch))

    def step(
        self,
        forced: Tensor,
        uniform: Tensor,
        state: GeneratorState,
        *,
        added: Tensor | None = None,
        fused: Tensor | None = None,
    ) -> tuple[Tensor, GeneratorState]:
        """A frame of tokens or SAMPLE, and random numbers, both [B, S] -> the newest whole frame.

        Streams that the model cannot predict, such as the user's, must be forced.
        """
        model = self.model
        inputs, due, delays = self.layout.begin(forced, state.delays)
        z, temporal = model(inputs[:, None], state.temporal, added=added, fused=fused)
        given, free = due.split(1, 1), (due == SAMPLE).split(1, 1)
        numbers = uniform[..., None].split(1, 1)

        def choose(stream: int, logits: Tensor) -> Tensor:
            drawn = (self._rest if stream else self._first).draw(logits, numbers[stream])
            return torch.where(free[stream], drawn, given[stream])

        tokens = [choose(0, model.head(z))]
        if model.depth is not None:
            tokens += model.depth.generate(z, tokens[0], choose)
        frame, delays = self.layout.end(torch.cat([*tokens, due[:, len(tokens) :]], 1), delays)
        return frame, GeneratorState(delays, temporal)
