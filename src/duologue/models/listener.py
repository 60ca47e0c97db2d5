"""The listening encoder of LSLM, and a head that reads turn-taking from it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from duologue.audio import FRAME_SAMPLES, SAMPLE_RATE_HZ
from duologue.audio.mel import mel_filters
from duologue.layers.convolution import Conv, ConvStack
from duologue.layers.linear import Linear, Norm
from duologue.layers.transformer import Transformer, TransformerConfig, TransformerState

HOP_SAMPLES = FRAME_SAMPLES // 8
_WINDOW_SAMPLES = 512
_TOP_HZ = 7_600  # most recordings end at 8 kHz, so what lies above must not matter

# The head's outputs: the user is speaking; has spoken long enough to take the floor; has finished.
SPEAKING, INTERRUPTING, FINISHED = range(3)


@dataclass(frozen=True, kw_only=True)
class ListenerConfig:
    bands: int = 48
    transformer: TransformerConfig = TransformerConfig(
        width=128, layers=3, heads=4, hidden=256, context=24
    )


class ListenerState(NamedTuple):
    samples: Tensor  # [B, 2, overlap], what the next window shares with the last
    convolutions: list[Tensor]
    transformer: TransformerState | None


class Listener(nn.Module):
    window: Tensor
    filters: Tensor

    def __init__(self, config: ListenerConfig) -> None:
        super().__init__()
        self.config = config
        width = self.width = config.transformer.width
        filters = mel_filters(config.bands, _WINDOW_SAMPLES, SAMPLE_RATE_HZ, _TOP_HZ)
        self.register_buffer("filters", torch.from_numpy(filters).T.contiguous(), persistent=False)
        self.register_buffer(
            "window", torch.hann_window(_WINDOW_SAMPLES, device="cpu"), persistent=False
        )
        self.convolutions = ConvStack([
            Conv(2 * config.bands, width, 4, stride=2, activation="gelu"),
            Conv(width, width, 4, stride=2, activation="gelu"),
            Conv(width, width, 6, stride=2),
        ])  # fmt: skip
        self.transformer = Transformer(config.transformer)
        self.norm = Norm("rms", width)
        self.head = Linear(width, 3, bias=True, min_bits=16)

    def init_state(self, batch: int, *, streaming: bool = True) -> ListenerState:
        return ListenerState(
            self.window.new_zeros(batch, 2, _WINDOW_SAMPLES - HOP_SAMPLES),
            self.convolutions.init_state(batch),
            self.transformer.init_state(batch) if streaming else None,
        )

    def forward(self, audio: Tensor, state: ListenerState) -> tuple[Tensor, ListenerState]:
        """Microphone and playback in whole frames, [B, 2, samples] -> [B, frames, width]"""
        joined = torch.cat([state.samples, audio], -1)
        spectra = torch.fft.rfft(joined.unfold(-1, _WINDOW_SAMPLES, HOP_SAMPLES) * self.window)
        power = torch.addcmul(spectra.real.square(), spectra.imag, spectra.imag)
        levels = (power @ self.filters).float().add(1e-7).log10().add(4).div(2)  # about ±1
        x, convolutions = self.convolutions(levels.transpose(1, 2).flatten(2), state.convolutions)
        x, transformer = self.transformer(x.float(), state.transformer)
        return self.norm(x), ListenerState(
            joined[..., audio.shape[-1] :], convolutions, transformer
        )
