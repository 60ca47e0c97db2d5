"""LSLM: a token TTS that listens while it speaks, and stops by sampling IRQ."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from duologue.audio import FRAME_SECONDS
from duologue.layers.convolution import Conv
from duologue.layers.linear import Linear, Norm
from duologue.layers.transformer import Transformer, TransformerConfig
from duologue.models.listener import Listener, ListenerConfig
from duologue.models.moshi import RQConfig, RQTransformer
from duologue.streams import Stream

# The text is read at six instants in each frame, and at two in the next.
_READS_PER_FRAME, _READS, _READ_WIDTH = 6, 8, 64
_TAPS = 5
_TYPICAL_SECONDS = 0.06  # of a phoneme


@dataclass(frozen=True, kw_only=True)
class VoiceConfig:
    symbols: str = ""  # the phonemes that it knows
    codebooks: int = 8
    codebook_size: int = 2048
    irq_delay_seconds: float = 0.25  # from the start of an interruption to IRQ, as trained
    text_convolutions: int = 3
    text: TransformerConfig = TransformerConfig(
        width=192, layers=2, heads=3, hidden=384, context=4096, causal=False
    )
    temporal: TransformerConfig = TransformerConfig(
        width=256, layers=4, heads=4, hidden=640, context=16
    )
    depth: TransformerConfig = TransformerConfig(
        width=256, layers=2, heads=4, hidden=512, context=7, rope_period=None, chunk=1
    )
    listener: ListenerConfig = ListenerConfig()

    @property
    def irq(self) -> int:
        """The semantic stream's one token beyond its codebook."""
        return self.codebook_size


class PhonemeEncoder(nn.Module):
    def __init__(self, c: VoiceConfig) -> None:
        super().__init__()
        width = c.text.width
        self.embedding = nn.Embedding(len(c.symbols) + 1, width)  # 0 is padding
        self.convolutions = nn.ModuleList(
            Conv(width, width, _TAPS, activation="gelu") for _ in range(c.text_convolutions)
        )
        self.transformer = Transformer(c.text)
        norm = Norm("rms", width)
        self.features = Linear(width, _READ_WIDTH, norm=norm, min_bits=16)
        self.duration = Linear(width, 1, norm=norm, bias=True, min_bits=16)

    def forward(self, phonemes: Tensor, padded: bool = False) -> tuple[Tensor, Tensor]:
        """[B, P] -> features [B, P, 64], and the logarithm of each phoneme's seconds."""
        real = phonemes > 0
        x = self.embedding(phonemes).float()
        for conv in self.convolutions:
            assert isinstance(conv, Conv)
            x = x + conv.centred(x * real[..., None])
        x, _ = self.transformer(x, visible=real if padded else None)
        log_seconds = self.duration(x)[..., 0].float() + torch.tensor(_TYPICAL_SECONDS).log()
        return self.features(x).float(), log_seconds


class Lslm(nn.Module):
    def __init__(self, config: VoiceConfig) -> None:
        super().__init__()
        self.config = config
        width, size = config.temporal.width, config.codebook_size
        streams = (Stream(size=size + 1), *[Stream(size=size)] * (config.codebooks - 1))
        self.text = PhonemeEncoder(config)
        self.timing = Linear(3, _READ_WIDTH, min_bits=16)
        self.align = Linear(_READS * _READ_WIDTH, width, min_bits=16)
        self.lm = RQTransformer(
            RQConfig(streams=streams, temporal=config.temporal, depth=config.depth, head_bias=True)
        )
        self.use_listener(Listener(config.listener), config.irq_delay_seconds)
        self._ids = {symbol: index for index, symbol in enumerate(config.symbols, 1)}

    def use_listener(self, listener: Listener, irq_delay_seconds: float) -> None:
        """Take on a trained listening encoder."""
        self.config = replace(
            self.config, listener=listener.config, irq_delay_seconds=irq_delay_seconds
        )
        self.listener = listener
        # Middle fusion: what is heard joins every block's input. It starts out as no change.
        self.fusion = Linear(listener.width, self.config.temporal.width, min_bits=16)
        nn.init.zeros_(self.fusion.weight)

    def phoneme_ids(self, phonemes: str) -> list[int]:
        """A symbol that training never met is read as a neutral vowel."""
        return [self._ids.get(symbol) or self._ids.get("ə", 1) for symbol in phonemes]

    def frame_text(self, features: Tensor, seconds: Tensor, frames: int) -> Tensor:
        """Lay phonemes [B, P, 64] of these lengths [B, P] over frames: [B, frames, width]"""
        device = seconds.device
        within = (torch.arange(_READS, device=device) + 0.5) / _READS_PER_FRAME
        times = (torch.arange(frames, device=device)[:, None] + within).flatten() * FRAME_SECONDS
        ends = seconds.cumsum(1)
        times = torch.minimum(times, ends[:, -1:] - 1e-3)
        index = torch.searchsorted(ends, times)
        length, left = seconds.gather(1, index), ends.gather(1, index) - times
        timing = [2 * left / length - 1, left / _TYPICAL_SECONDS, (length / _TYPICAL_SECONDS).log()]
        read = features.gather(1, index[..., None].expand(-1, -1, _READ_WIDTH))
        read = self.timing(torch.stack(timing, -1).clamp(-3, 3), read)
        return self.align(read.unflatten(1, (frames, _READS)).flatten(2))
