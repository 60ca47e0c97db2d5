"""One frame of an RQ-Transformer: delays, both transformers, guidance and sampling.

The step is a function of its inputs and its state, with no branch on a tensor's value, so it traces
as one graph.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from duologue.layers.transformer import Memory, TransformerState
from duologue.models.moshi import RQTransformer
from duologue.runtime.sampling import RowSampling, Sampling
from duologue.streams import ABSENT, EPAD, PAD, SAMPLE, DelayState, Layout


class Guidance(NamedTuple):
    """Classifier-free guidance. The transformers then run each row twice: as it is, and as null."""

    audio: float
    text: float


class Step(NamedTuple):
    """`added`, `fused` and `memory` have a row for each that the transformers run."""

    forced: Tensor  # [B, S]: this frame's tokens, or SAMPLE
    uniform: Tensor  # [B, S]: random numbers
    first: Sampling | RowSampling  # for the temporal transformer's stream
    rest: Sampling | RowSampling
    added: Tensor | None = None
    fused: Tensor | None = None
    memory: Memory | None = None
    heard: Tensor | None = None  # [B, S]: tokens that belong to the frame before, or SAMPLE
    pad_bonus: Tensor | None = None  # [B], added to PAD's logit
    instead: Tensor | None = None  # [B, 3]: text to use for a drawn EPAD, PAD or word; or SAMPLE
    hidden: Tensor | None = None  # [B, S]: the inputs that the null row does not see
    first_bias: Tensor | None = None  # added to all of the first stream's logits


class Made(NamedTuple):
    frame: Tensor  # [B, S]: the newest whole frame, ABSENT while the delay fills
    drawn_text: Tensor  # [B]: this position's text token before anything replaced it
    pauses: Tensor | None  # [B, heads]: how likely each pause head finds its pause


class GeneratorState(NamedTuple):
    delays: DelayState
    temporal: TransformerState


class Generator:
    def __init__(
        self, model: RQTransformer, *, steps: int | None = None, guidance: Guidance | None = None
    ) -> None:
        """It predicts the first `steps` audio streams; by default, all that the model can."""
        self.model, self.guidance = model, guidance
        self.steps = (model.depth.steps if model.depth else 0) if steps is None else steps
        self.copies = 1 if guidance is None else 2
        self.layout = Layout(model.config.streams, model.head.weight.device)

    def init_state(self, batch: int, ring_bits: int | None = None) -> GeneratorState:
        temporal = self.model.temporal.init_state(batch * self.copies, ring_bits)
        return GeneratorState(self.layout.init_state(batch), temporal)

    def doubled(self, rows: Tensor) -> Tensor:
        return rows if self.guidance is None else rows.repeat_interleave(2, 0)

    def step(self, step: Step, state: GeneratorState) -> tuple[Made, GeneratorState]:
        model, layout, guidance = self.model, self.layout, self.guidance
        delays = state.delays if step.heard is None else layout.amend(step.heard, state.delays)
        inputs, due, delays = layout.begin(step.forced, delays)
        if guidance is not None:
            null = inputs
            if step.hidden is not None:
                null = inputs.masked_fill(step.hidden & (inputs != layout.initial), ABSENT)
            inputs = torch.stack([inputs, null], 1).flatten(0, 1)
        z, temporal = model(
            inputs[:, None], state.temporal, added=step.added, fused=step.fused, memory=step.memory
        )
        given, free = due.split(1, 1), (due == SAMPLE).split(1, 1)
        numbers = step.uniform[..., None].split(1, 1)

        def settle(stream: int, token: Tensor) -> Tensor:
            return self.doubled(torch.where(free[stream], token, given[stream]))

        def choose(stream: int, logits: Tensor) -> Tensor:
            logits = logits if guidance is None else _guided(logits, guidance.audio)
            return settle(stream, step.rest.draw(logits, numbers[stream]))

        logits = model.head(z) if guidance is None else _guided(model.head(z), guidance.text)
        if step.first_bias is not None:
            logits += step.first_bias
        if step.pad_bonus is not None:
            logits[:, 0, PAD] += step.pad_bonus
        text = drawn = step.first.draw(logits, numbers[0])
        if step.instead is not None:
            other = step.instead.gather(1, (drawn != EPAD) * (1 + (drawn != PAD)))
            text = torch.where(other == SAMPLE, drawn, other)
        tokens = [settle(0, text)]
        if model.depth is not None:
            tokens += model.depth.generate(z, tokens[0], choose, self.steps)
        chosen = torch.cat([torch.cat(tokens, 1)[:: self.copies], due[:, len(tokens) :]], 1)
        frame, delays = layout.end(chosen, delays)
        pauses = [head(z)[:: self.copies].softmax(-1)[..., 0] for head in model.pause_heads]
        made = Made(frame, drawn[:, 0], torch.cat(pauses, 1) if pauses else None)
        return made, GeneratorState(delays, temporal)


def _guided(logits: Tensor, strength: float) -> Tensor:
    conditioned, null = logits[::2], logits[1::2]
    return null + strength * (conditioned - null)
