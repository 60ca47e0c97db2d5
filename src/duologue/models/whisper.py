"""Whisper on Duologue's layers, so that it shares their kernels and their threads."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from duologue.layers.convolution import Conv
from duologue.layers.linear import Linear, Norm
from duologue.layers.transformer import Memory, Transformer, TransformerConfig, TransformerState

RATE_HZ, FFT_SAMPLES, HOP_SAMPLES = 16_000, 400, 160
POSITION_SECONDS = 2 * HOP_SAMPLES / RATE_HZ


@dataclass(frozen=True, kw_only=True)
class WhisperConfig:
    bands: int
    vocabulary: int
    encoder: TransformerConfig
    decoder: TransformerConfig


class Whisper(nn.Module):
    def __init__(self, config: WhisperConfig) -> None:
        super().__init__()
        self.config = c = config
        width = c.encoder.width
        self.mel = Linear(FFT_SAMPLES // 2 + 1, c.bands, min_bits=32)
        self.conv = Conv(c.bands, width, 3, activation="gelu")
        self.downsample = Conv(width, width, 3, stride=2, activation="gelu")
        self.audio_positions = nn.Parameter(torch.zeros(c.encoder.context, width))
        self.encoder = Transformer(replace(c.encoder, causal=False))
        self.encoder_norm = Norm("layer", width)
        self.embedding = nn.Embedding(c.vocabulary, width)
        self.text_positions = nn.Embedding(c.decoder.context, width)
        self.decoder = Transformer(replace(c.decoder, cross_attention=True))
        self.head = Linear(width, c.vocabulary, norm=Norm("layer", width))

    def encode(self, audio: Tensor) -> Tensor:
        """[B, samples] at 16 kHz, whole positions and at most 30 s -> [B, positions, width]"""
        window = torch.hann_window(FFT_SAMPLES, device=audio.device)
        spectra = torch.stft(
            audio, FFT_SAMPLES, HOP_SAMPLES, window=window, return_complex=True
        ).mT[:, :-1]
        levels = self.mel(spectra.real.square() + spectra.imag.square()).clamp(min=1e-10).log10()
        levels = torch.maximum(levels, levels.amax((1, 2), keepdim=True) - 8)
        x = self.conv.centred((levels + 4) / 4)
        x, _ = self.downsample(x, self.downsample.init_state(len(x)))
        return self.encoder_norm(self.encoder(x + self.audio_positions[: x.shape[1]])[0])

    def decode(
        self, tokens: Tensor, state: TransformerState, memory: Memory
    ) -> tuple[Tensor, TransformerState]:
        """[B, T] -> [B, T, width], which `head` reads."""
        positions = state.position[:, None] + torch.arange(tokens.shape[1], device=tokens.device)
        x = self.embedding(tokens).float() + self.text_positions(positions)
        return self.decoder(x, state, memory=memory)
