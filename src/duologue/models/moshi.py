"""The RQ-Transformer (Moshi, §3.4): a temporal transformer over frames, a depth one within each.

A chat model is the case with no audio streams. The LSLM voice is the case whose first stream
holds semantic codes instead of text.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from duologue.layers.linear import Linear, Norm
from duologue.layers.transformer import Transformer, TransformerConfig, TransformerState
from duologue.streams import Stream


@dataclass(frozen=True, kw_only=True)
class RQConfig:
    streams: tuple[Stream, ...]
    temporal: TransformerConfig
    depth: TransformerConfig | None = None  # predicts the `depth.context` streams after the first
    head_bias: bool = False


class Depth(nn.Module):
    def __init__(self, c: RQConfig, depth: TransformerConfig, temporal_norm: Norm) -> None:
        super().__init__()
        self.steps = depth.context
        self.schedule = depth.weight_schedule or tuple(range(self.steps))
        self.project = nn.ModuleList(
            Linear(c.temporal.width, depth.width, norm=temporal_norm)
            for _ in range(max(self.schedule) + 1)
        )
        read, predicted = c.streams[: self.steps], c.streams[1 : self.steps + 1]
        self.embeddings = nn.ModuleList(nn.Embedding(s.size + 1, depth.width) for s in read)
        self.transformer = Transformer(depth)
        self.heads = nn.ModuleList(Linear(depth.width, s.size, bias=c.head_bias) for s in predicted)

    def _input(self, z: Tensor, previous: Tensor, step: int) -> Tensor:
        embedded = self.embeddings[step](previous.clamp(min=0)).float() * (previous >= 0)[..., None]
        return self.project[self.schedule[step]](z, embedded)

    def forward(self, z: Tensor, previous: Tensor) -> list[Tensor]:
        """z [N, width] and the first K streams' tokens [N, K] -> the next K streams' logits."""
        steps = range(previous.shape[1])
        x = torch.cat([self._input(z[:, None], previous[:, k, None], k) for k in steps], 1)
        outputs = self.transformer(x)[0].unbind(1)
        return [self.heads[k](outputs[k][None])[0] for k in steps]

    def generate(
        self, z: Tensor, first: Tensor, choose: Callable[[int, Tensor], Tensor]
    ) -> list[Tensor]:
        """z [B, 1, width] and the first stream's token [B, 1] -> each predicted stream's token."""
        tokens, state = [first], self.transformer.init_state(len(z))
        for step, head in enumerate(self.heads):
            x, state = self.transformer(self._input(z, tokens[-1], step), state, first_step=step)
            tokens.append(choose(step + 1, head(x)))
        return tokens[1:]


class RQTransformer(nn.Module):
    def __init__(self, config: RQConfig) -> None:
        super().__init__()
        self.config = config
        temporal = config.temporal
        norm = Norm(temporal.norm, temporal.width, temporal.norm_eps)
        self.embeddings = nn.ModuleList(
            nn.Embedding(stream.size + 1, temporal.width) for stream in config.streams
        )
        self.temporal = Transformer(temporal)
        self.head = Linear(temporal.width, config.streams[0].size, norm=norm, bias=config.head_bias)
        self.depth = Depth(config, config.depth, norm) if config.depth else None

    def forward(
        self,
        inputs: Tensor,
        state: TransformerState | None = None,
        *,
        added: Tensor | None = None,
        fused: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """Tokens [B, T, S] -> z [B, T, width], which `head` and `depth` read, and the next state.

        `added` joins the embeddings; `fused` joins every block's input.
        """
        tables = zip(self.embeddings, inputs.clamp(min=0).unbind(-1), strict=True)
        embedded = torch.stack([table(tokens) for table, tokens in tables], -2).float()
        x = (embedded * (inputs >= 0)[..., None]).sum(-2)
        return self.temporal(x if added is None else x + added, state, fused=fused)
